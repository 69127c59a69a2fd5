"""One op on arguments that came from files or a request, for the service and the command line alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from shunter import Runtime, Tensor
from shunter._backends.interface import Device
from shunter._dtypes import Array, DType
from shunter._execution.apply import apply_on
from shunter._execution.binding import Binding
from shunter._execution.composites import as_run, check, simplified
from shunter._execution.copying import dense_copy
from shunter._execution.operands import to_operands
from shunter._execution.plan import Forecast
from shunter._execution.tensors import as_it_is, from_array
from shunter._formats import TextTensor
from shunter._formats.text_tensor import parse_input_dtype
from shunter._layout import Layout, dense
from shunter._ops.along_axis import AlongAxis
from shunter._ops.base import Op
from shunter._ops.composite import Composite, Cutting
from shunter._ops.matmul import MATMUL
from shunter._ops.text_operands import parse_text_operands
from shunter._ops.views import View

Operand: TypeAlias = Tensor | Array | TextTensor

# In flops and bytes. Less than this is over too soon to be worth asking the dispatcher about.
_ESTIMATED_FROM_WORK = 2e5
_COPIED_BYTES_A_SECOND = 1e10
SECONDS_AFTER_A_CUT = 0.002  # Only the run will tell, so it must not be taken for a quick one.
BLAS = "cpu/blas"


@dataclass(frozen=True, slots=True)
class ResidentRef:
    """Stands for a resident tensor until the call runs."""

    name: str
    dtype: DType


def memory_limit(runtime: Runtime) -> int:
    return runtime._engine.hardware.host.pool.limit


def operand_names(op: Op) -> tuple[str, ...]:
    return op.operands + op.optional_operands


def ops_text(ops: Sequence[Op], most: int) -> str:
    names = [op.name for op in ops]
    return ", ".join(names if len(names) <= most + 1 else [*names[:most], f"and {len(names) - most} more"])


def named_arrays(op: Op, arrays: Mapping[str, Array]) -> Iterable[tuple[str, Array]]:
    """The arguments in an npz or safetensors file. Where the op takes a list, the arrays are its members."""
    options = [option.name for option in op.options]
    by_position = {f"arr_{position}": name for position, name in enumerate(operand_names(op))}  # as savez names them
    for name, array in arrays.items():
        yield op.operands[0] if op.variadic and name not in options else by_position.get(name, name), array


@dataclass(frozen=True, slots=True)
class Outcome:
    results: dict[str, Tensor]
    backend: str
    cycles: int
    seconds: float


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """A checked call that has not run yet."""

    runtime: Runtime
    op: Op
    keywords: Mapping[str, Any]
    operands: tuple[Any, ...]
    options: tuple[Any, ...]
    outputs: tuple[Layout, ...]
    work: float

    @property
    def peak_bytes(self) -> int:
        """Its results, with a composite op's values between steps or the scratch of a sort or fold."""
        size = sum([x.nbytes for x in self.outputs])
        if self.work < _ESTIMATED_FROM_WORK:
            return size
        if isinstance(self.op, Composite):
            return max(size, self._forecast().host_bytes)
        if isinstance(self.op, AlongAxis) and (on_host := self._bindings().get(self.runtime._engine.hardware.host)):
            return size + on_host.kernel.scratch_bytes
        return size

    @property
    def seconds(self) -> float:
        """As the dispatcher expects it, under the selector in use."""
        if self.work < _ESTIMATED_FROM_WORK or isinstance(self.op, View):
            return self.work / _COPIED_BYTES_A_SECOND
        if isinstance(self.op, Composite):
            return max(self._forecast().seconds, SECONDS_AFTER_A_CUT if isinstance(self.op, Cutting) else 0)
        clock = self.runtime._engine.clock
        return min(binding.expected_seconds(clock) for binding in self._bindings().values())

    @property
    def may_use_blas(self) -> bool:
        if self.op is not MATMUL or self.work < _ESTIMATED_FROM_WORK:
            return False
        clock = self.runtime._engine.clock
        best = min(self._bindings().values(), key=lambda binding: binding.expected_seconds(clock))
        return best.choice.winner.backend.name == BLAS

    def _forecast(self) -> Forecast:
        """Of what can be planned before anything has run."""
        assert isinstance(self.op, Composite)
        plans, tensors, sizes = as_run(self.runtime._engine, self.op, self.operands, self.options)
        if not (first := plans.first_part(tensors, sizes)):
            return Forecast((), 0, 0.0, {})
        return first[0].find(*first[1:]).forecast(*first[1:])

    def _bindings(self) -> Mapping[Device, Binding]:
        engine, settled = self.runtime._engine, self.op.settle(self.options)
        site = engine.sites.find(self.op, self.operands, settled, engine.selector.get(), engine.busy_ticks)
        return site.bindings

    def explain(self) -> dict[str, Any]:
        return asdict(self.runtime.explain(self.op.name, **self.keywords))

    def run(self) -> Outcome:
        results = run_op(self.runtime, self.op, self.operands, self.options)
        first, named = results[0], dict(zip(self.op.results, results, strict=True))
        return Outcome(named, str(first.backend), first._ticks, self.runtime._engine.clock.seconds(first._ticks))


def run_op(runtime: Runtime, op: Op, operands: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """The results, once they have been timed."""
    engine = runtime._engine
    engine.times_every_op = True  # An answer gives its own time.
    result = apply_on(engine, op, operands, options)
    if isinstance(op, View):
        result = dense_copy(engine, result)  # A view has no backend, and would keep all of its source alive.
    results = result if isinstance(result, tuple) else (result,)
    if not results[0]._ticks:
        engine.in_flight.collect(wait=True)
        engine.memory.raise_faults(results)
    return results


def parse_arguments(runtime: Runtime, op: Op, given: Mapping[str, Any], input_dtype: object) -> dict[str, Any]:
    """The arguments with tensors in place of text and arrays. What stands for a tensor stays."""
    engine = runtime._engine
    widened = _as_tensors(op, given, partial(from_array, engine, named=parse_input_dtype(input_dtype)))
    parsed = parse_text_operands(op, widened, attrgetter("dtype"), input_dtype, memory_limit(runtime))
    return _as_tensors(op, parsed, partial(as_it_is, engine))


def _as_tensors(op: Op, arguments: Mapping[str, Any], convert: Callable[[Array], object]) -> dict[str, Any]:
    def converted(x: Any) -> Any:
        return list(map(converted, x)) if isinstance(x, list) else convert(x) if isinstance(x, np.ndarray) else x

    names = operand_names(op)
    return {name: converted(x) if name in names else x for name, x in arguments.items()}


def prepare(runtime: Runtime, op: Op, keywords: Mapping[str, Any]) -> PreparedCall:
    arguments, options = op.bind((), keywords)
    op, options = op.narrowed(options)
    op, operands, options = simplified(op, to_operands(runtime._engine, op, arguments, options), options)
    if isinstance(op, Cutting):  # The sizes of its results are not known yet.
        check(op, operands, options)
        types = as_run(runtime._engine, op, operands, options).plans.graph.outputs.values()
        outputs, work = tuple(dense(x.dtype, (0,) * len(x.shape)) for x in types), _ESTIMATED_FROM_WORK
    else:
        outputs, work = _describe(op, tuple(operand._layout for operand in operands), op.settle(options))
    return PreparedCall(runtime, op, keywords, operands, options, outputs, work)


@lru_cache(maxsize=1024)
def _describe(op: Op, inputs: tuple[Layout, ...], settled: tuple[Any, ...]) -> tuple[tuple[Layout, ...], float]:
    if isinstance(op, View):
        seen = op.view(inputs[0], settled)
        output = seen[0] if seen else inputs[0]
        return (output,), 2 * output.nbytes
    call = op.describe(inputs, settled)
    return call.outputs, call.flops + call.bytes
