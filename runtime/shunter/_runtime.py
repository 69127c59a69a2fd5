"""The runtime that users make, and the default one."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, cast, overload

import numpy as np

from shunter._dispatch.decision import Decision
from shunter._dtypes import (
    FLOAT32,
    FLOAT64,
    Array,
    DType,
    Shape,
    is_widened,
    parse_dtype,
    supported_dtype,
    widened_dtype,
)
from shunter._errors import ArgumentError, DTypeError, LimitError
from shunter._execution.operands import as_lent, shared_with, to_operands
from shunter._execution.python_data import is_lender, to_array, values_of
from shunter._execution.quantized import on_parts
from shunter._execution.recording import recorder, register
from shunter._execution.tensors import copy_in, new_tensor
from shunter._layout import Layout, dense
from shunter._native import set_default_finder
from shunter._ops import OPS, find_op
from shunter._ops.composite import Composite
from shunter._ops.composites.creation import arange, range_options, range_terms
from shunter._ops.movement import FULL
from shunter._ops.views import View
from shunter._options import Options
from shunter._pipeline import Pipeline
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from shunter._execution.limits import LimitProbe
    from shunter._pipeline.chain import Chain

FilePath = str | os.PathLike[str]
_Parameters = ParamSpec("_Parameters")


def _refusing_separate_sizes(randn: Callable[_Parameters, Tensor]) -> Callable[_Parameters, Tensor]:
    """Only the place of an argument tells `randn(2, 3)`, as NumPy's is called, from `randn(2, seed=3)`."""

    @wraps(randn)
    def checked(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> Tensor:
        if len(args) > 2 and all(isinstance(n, int | np.integer) for n in args[1:3]):
            raise ArgumentError(
                f"randn: takes its sizes as one tuple, as in randn({args[1:]}); "
                f"for a seed, write randn({args[1]}, seed={args[2]})"
            )
        return randn(*args, **keywords)

    return checked


def _noted_in_a_trace(make: Callable[_Parameters, Tensor]) -> Callable[_Parameters, Tensor]:
    """For what makes a real tensor even while a function is traced."""

    @wraps(make)
    def noted(*args: _Parameters.args, **keywords: _Parameters.kwargs) -> Tensor:
        tensor = make(*args, **keywords)
        if (trace := recorder.get()) and not trace.stands_in(tensor):
            trace.writes.note_new(tensor)
        return tensor

    return noted


class Runtime:
    """Runs ops on whichever backend is fastest for them. An option that is None comes from SHUNTER_<NAME>."""

    def __init__(
        self,
        *,
        backend: str | None = None,
        threads: int | None = None,
        simd_width: int | None = None,
        tuning: str | None = None,
        prefer_gpu: bool | None = None,
        gpu_threshold: int | None = None,
        deterministic: bool | None = None,
        profiling: bool | None = None,
        cache_dir: FilePath | None = None,
        memory_limit: int | str | None = None,
        device_memory_limit: int | str | None = None,
    ) -> None:
        options = Options.resolve(
            backend=backend,
            threads=threads,
            simd_width=simd_width,
            tuning=tuning,
            prefer_gpu=prefer_gpu,
            gpu_threshold=gpu_threshold,
            deterministic=deterministic,
            profiling=profiling,
            cache_dir=cache_dir,
            memory_limit=memory_limit,
            device_memory_limit=device_memory_limit,
        )
        # The backends, the tuner and the profiler load with the first runtime, which keeps `import shunter` quick.
        from shunter._execution.engine import Engine

        self._engine = Engine(Tensor, options)
        register(self._engine)

    @_noted_in_a_trace
    def tensor(self, data: Any, dtype: Any = None, copy: bool = True) -> Tensor:
        """Python floats become float32. With `copy=False`, an array is shared.

        Arrays keep their dtype, except that int16 and unsigned integers are widened unless `dtype` names them.
        """
        self._engine.check_open()
        dtype = None if dtype is None else parse_dtype(dtype)
        if (trace := recorder.get()) and trace.stands_in(data):
            return cast(Tensor, trace.tensor_from(data, dtype, copy))
        if trace and trace.is_a_size(data):
            return self.full((), data, dtype)
        if dtype is None and isinstance(data, Tensor):
            dtype = data.dtype
        if not copy and (is_lender(data) or isinstance(data, Tensor)):
            lent = cast(Tensor, shared_with(self._engine, data))
            if lent.dtype != (widened_dtype(lent.dtype) if dtype is None else dtype):
                raise _not_shared(lent.dtype, "converted")
            return lent
        if copy or not isinstance(data, np.ndarray):
            array = self._engine.memory.read(as_lent(self._engine, data)) if is_lender(data) else to_array(data, dtype)
            tensor = cast(Tensor, copy_in(self._engine, array, supported_dtype(array) if dtype is None else dtype))
            if trace and (isinstance(data, np.ndarray) or is_lender(data)):
                trace.follow(data, tensor)
            return tensor
        is_named = dtype is not None
        shared = self._engine.share(to_array(data), is_named) if not is_named or dtype == data.dtype else None
        if shared is None:
            raise _not_shared(data.dtype, "converted or aligned")
        return cast(Tensor, shared)

    @_noted_in_a_trace
    def from_dlpack(self, x: Any) -> Tensor:
        """Shares the memory of another library's array, on the CPU or a CUDA card. It is read afresh for every op."""
        from shunter._execution.exchange import from_dlpack

        return cast(Tensor, from_dlpack(self._engine, x))

    def full(self, shape: Any, value: Any, dtype: Any = None) -> Tensor:
        if trace := recorder.get():
            return cast(Tensor, trace.apply(FULL, (), (shape, value, dtype)))
        call = FULL.describe((), FULL.settle((shape, value, dtype)))
        tensor, values = self._new(call.outputs[0])
        values.fill(call.value)
        return tensor

    def zeros(self, shape: Any, dtype: Any = None) -> Tensor:
        return self.full(shape, 0.0, dtype)

    def ones(self, shape: Any, dtype: Any = None) -> Tensor:
        return self.full(shape, 1.0, dtype)

    def arange(
        self, start: float | None = None, stop: float | None = None, step: float = 1, *, dtype: Any = None
    ) -> Tensor:
        """start, start + step, ... up to but not including stop. One number is the stop. Integers give int64."""
        options = range_options(start, stop, step, dtype)
        if trace := recorder.get():
            return cast(Tensor, trace.apply(arange, (), options))
        first, step, terms_dtype, length, dtype = range_terms(*arange.settle(options))
        tensor, values = self._new(dense(dtype, (length,)))
        with np.errstate(all="ignore"):
            for done, block in _blocks(values):
                block[:] = np.arange(done, done + block.size, dtype=terms_dtype) * step + first
        return tensor

    @_refusing_separate_sizes
    @_noted_in_a_trace
    def randn(self, shape: Any, seed: int | None = None, dtype: Any = None) -> Tensor:
        """Standard normal values: those of NumPy's `default_rng(seed)`."""
        if recorder.get() and not isinstance(seed, int | np.integer | list | tuple):
            raise ArgumentError(
                "randn: a compiled function would give the same values at every call; "
                "draw them outside it and pass them in, or give an integer seed"
            )
        if (trace := recorder.get()) and trace.stands_in(shape):
            shape = list(shape)
        if trace and any(map(trace.is_a_size, shape if isinstance(shape, list | tuple) else [shape])):
            raise ArgumentError("randn: its values are drawn while tracing, so no size can be named; use random_bits")
        layout = FULL.describe((), FULL.settle((shape, 0.0, dtype))).outputs[0]
        if layout.dtype.kind != "f":
            raise DTypeError(f"randn: makes floats, not {layout.dtype}")
        try:
            generator = np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise ArgumentError(f"randn: seed must be a whole number that is not negative, not {seed!r}") from None
        tensor, values = self._new(layout)
        drawn: DType = FLOAT64 if layout.dtype == FLOAT64 else FLOAT32
        for _, block in _blocks(values):
            block[:] = generator.standard_normal(block.size, drawn)
        return tensor

    def _new(self, layout: Layout) -> tuple[Tensor, Array]:
        return cast(tuple[Tensor, Array], new_tensor(self._engine, layout))

    def load(
        self,
        path: FilePath,
        *,
        header: bool | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        index: bool | int | None = None,
        input_dtype: Any = None,
    ) -> Any:
        """A tensor from npy, csv, tsv or json; a dict of them from npz or safetensors. What is skipped is logged."""
        import logging

        from shunter._formats import load_path

        filled: dict[int, Tensor] = {}  # by the id of the array through which the file is read into it

        def new_array(shape: Shape, dtype: DType) -> Array:
            if is_widened(dtype):
                return np.empty(shape, dtype)
            made, array = new_tensor(self._engine, dense(dtype, shape), recycle=False)
            filled[id(array)] = cast(Tensor, made)
            return array

        limit = self._engine.hardware.host.pool.limit
        loaded = load_path(
            path,
            max_bytes=limit,
            header=header,
            delimiter=delimiter,
            decimal=decimal,
            index=index,
            input_dtype=input_dtype,
            new_array=new_array,
        )
        for note in loaded.notes:
            logging.getLogger("shunter").warning("%s: %s", path, note)

        @_noted_in_a_trace
        def tensor(array: Array) -> Tensor:
            if id(array) in filled:
                return filled[id(array)]
            try:
                # Loaded weights are often converted and dropped, and the pool would keep their memory for nothing.
                return cast(Tensor, copy_in(self._engine, array, supported_dtype(array, loaded.named), recycle=False))
            except (DTypeError, LimitError) as error:
                raise type(error)(f"{path}: {error}") from None

        if isinstance(loaded.value, dict):
            return {name: tensor(array) for name, array in loaded.value.items()}
        return tensor(loaded.value)

    @contextmanager
    def use(self, selector: str) -> Iterator[Self]:
        """Pins this thread's or task's ops to a backend or a device, or gives them back to `auto`."""
        if not isinstance(selector, str):
            raise ArgumentError(f"use: needs a selector such as auto or cpu/avx2, not {selector!r}")
        self._engine.dispatcher.select(selector)
        if trace := recorder.get():
            with trace.pinning(selector):
                yield self
            return
        token = self._engine.selector.set(sys.intern(str(selector)))
        try:
            yield self
        finally:
            self._engine.selector.reset(token)

    def explain(self, op: str, /, *args: Any, **options: Any) -> Decision:
        """Where `op` would run on these arguments, and why. Nothing is run."""
        definition = find_op(op)
        arguments, values = definition.bind(args, options)
        definition, values = definition.narrowed(values)
        definition, arguments, values = on_parts(self._engine, definition, arguments, values)
        operands = to_operands(self._engine, definition, arguments, values)
        if isinstance(definition, Composite):
            from shunter._execution.composite_report import explain_composite

            return explain_composite(self._engine, definition, operands, values)
        if isinstance(definition, View):
            # A view needs no kernel, so this tells what would copy it.
            definition.view(operands[0]._layout, definition.settle(values))
            definition, values = OPS["astype"], (operands[0]._layout.dtype,)
        return self._engine.explain(definition, operands, values)

    def compile(self, fn: Callable[..., Any], inputs: Any = None, outputs: Any = None, sizes: Any = None) -> Pipeline:
        """`fn` as a pipeline. Without `inputs`, such as {"q": {"shape": [-1, 384]}}, each new shape is traced.

        `sizes`, such as {"k": 10}, are keywords of `fn` that each call may set without a new trace.
        """
        from shunter._pipeline.compiled import CompiledPipeline

        return CompiledPipeline(self._engine, fn, inputs, outputs, sizes)

    def pipeline(self) -> "Chain":
        """An empty chain, as in `rt.pipeline().matmul(a, b).relu().execute()`."""
        from shunter._pipeline.chain import Chain

        return Chain(self._engine)

    def load_pipeline(self, json_or_path: Any, tensors: Mapping[str, Any] | None = None) -> Pipeline:
        """From an ONNX model, a saved file, or JSON as text, a dict or a file. `tensors` has one for each ref."""
        from shunter._pipeline.loaded import LoadedPipeline

        return LoadedPipeline(self._engine, json_or_path, tensors or {})

    def devices(self) -> dict[str, Any]:
        """What was found, and what was not and why. It waits for drivers to open."""
        hardware = self._engine.hardware
        hardware.drivers.open_all()
        return {
            "devices": [
                {"id": device.id, "kind": device.kind}
                | device.describe()
                | {"memory_limit_bytes": hardware.memory_limit_on(device)}
                | {"backends": [backend.name for backend in device.backends]}
                for device in hardware.devices
            ],
            "unavailable": [asdict(entry) for entry in hardware.unavailable],
        }

    def backends(self) -> list[str]:
        """The backends that can run here. It waits for drivers to open."""
        hardware = self._engine.hardware
        hardware.drivers.open_all()
        working = [hardware.host, *(device for device in hardware.others if not device.failure)]
        return [backend.name for device in working for backend in device.backends]

    @property
    def profiling(self) -> bool:
        return self._engine.profiling

    @profiling.setter
    def profiling(self, enabled: bool) -> None:
        self._engine.profiling = bool(enabled)

    @overload
    def profile(self, format: Literal["text"], *, all_rows: bool = False) -> str: ...

    @overload
    def profile(self, format: Literal["json", "trace"] = "json") -> dict[str, Any]: ...

    def profile(self, format: str = "json", *, all_rows: bool = False) -> dict[str, Any] | str:
        """Time, rate and reason for each kernel, and cycles and percentiles for each of its sets of shapes.

        The format "text" gives one screen of it, or with `all_rows` everything, and calls `measure_limits` first.
        With "trace", the latest kernels and transfers instead; saved as JSON, that opens in Perfetto.
        """
        if format not in ("json", "text", "trace"):
            raise ArgumentError(f"profile: format must be json, text or trace, not {format!r:.80}")
        self._engine.in_flight.collect()
        if format == "trace":
            return self._engine.profiler.trace()
        if format == "json":
            return self._engine.profiler.report(self._limits.known) | {"profiling": self._engine.profiling}
        from shunter._profiling.text import profile_text

        self.measure_limits()
        return profile_text(self.profile(), all_rows)

    def print_profile(self, *, all_rows: bool = False) -> None:
        print(self.profile("text", all_rows=all_rows))

    def measure_limits(self) -> None:
        """Measures the FMA peak and memory bandwidth of the devices in the profile, which then gives shares of them.

        It takes about 0.1 s, or no time if they were measured lately.
        """
        self._engine.in_flight.collect()
        if not self._engine._closed:
            self._limits.measure(self._engine.profiler.kinds_in_use())

    @cached_property
    def _limits(self) -> "LimitProbe":
        from shunter._execution.limits import LimitProbe

        return LimitProbe(self._engine.options, self._engine.hardware)

    def reset_profile(self) -> None:
        self._engine.reset_profile()

    def _tuning_report(self) -> dict[str, Any]:
        return self._engine.sites.tuning_report() | self._engine.profiler.tuning_totals()

    def synchronize(self) -> None:
        """Waits for queued device work, after which the profile is complete, and for weights that are being packed."""
        self._engine.packer.finish()
        self._engine.in_flight.collect(wait=True)

    def close(self) -> None:
        """Stops tuning and frees pools and packed forms. Tensors can still be read, and are freed when dropped."""
        global _default
        self._engine.close()
        if _default is self:
            _default = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _not_shared(dtype: DType, change: str) -> DTypeError:
    way_out = f"; with dtype={dtype.name!r} it is not widened" if is_widened(dtype) else ""
    return DTypeError(f"this array of {dtype} has to be {change}, so copy=False cannot share it{way_out}")


def _blocks(values: Array, length: int = 1 << 16) -> Iterator[tuple[int, Array]]:
    """Pieces to fill one at a time, so that no temporary is as large as the tensor."""
    flat = values.reshape(-1)
    return ((start, flat[start : start + length]) for start in range(0, flat.size, length))


_default: Runtime | None = None
_default_lock = threading.Lock()
os.register_at_fork(
    before=_default_lock.acquire, after_in_parent=_default_lock.release, after_in_child=_default_lock.release
)


def default_runtime() -> Runtime:
    """The runtime of ops that are given no tensor. It is made on first use, from SHUNTER_<NAME>."""
    global _default
    if runtime := _default:
        return runtime
    with _default_lock:
        runtime = _default = _default or Runtime()
        return runtime


set_default_finder(lambda: _default._engine if _default else None)


def save(path: FilePath, tensor_or_dict: Any) -> None:
    """Writes a tensor as npy, csv, tsv or json, or a dict of them as npz or safetensors. The name says which."""
    from shunter._formats import save_path

    if isinstance(tensor_or_dict, Mapping):
        save_path(path, {name: values_of(value) for name, value in tensor_or_dict.items()})
    else:
        save_path(path, values_of(tensor_or_dict))
