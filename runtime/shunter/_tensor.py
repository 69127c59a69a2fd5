"""The tensor that users hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from shunter import _native
from shunter._backends.interface import HOST
from shunter._dtypes import Array, DType, Shape, is_integer, parse_dtype, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._execution.apply import Role, apply_on, is_scalar, with_role, write_out
from shunter._execution.indexing import get_item, set_item
from shunter._execution.python_data import is_lender
from shunter._execution.recording import recorder, refuse_while_tracing
from shunter._execution.tensors import copy_in
from shunter._native import Handle, replay
from shunter._ops import OPS
from shunter._ops.views import INDEX

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_OPERAND_TYPES = (Handle, np.ndarray, np.generic, int, float, list, tuple)
_UFUNC_OPS = {
    getattr(np, name): OPS[name]
    for name in "matmul add subtract multiply divide pow equal not_equal less less_equal greater greater_equal".split()  # noqa: SIM905
}


def _operator(name: str, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    op = OPS[name]
    options = tuple(option.default for option in op.options)

    def in_python(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERAND_TYPES) and not is_lender(other) and not _is_a_traced_size(other):
            return NotImplemented
        return apply_on(self._engine, op, (other, self) if reflected else (self, other), options)

    return _native.make_operator(op, options, reflected, in_python)


def _is_a_traced_size(x: object) -> bool:
    trace = recorder.get()
    return trace is not None and trace.is_a_size(x)


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    plain = _operator(name)

    def in_place(self: Tensor, other: Any) -> Any:
        """A scalar does not change, so its name passes to the result."""
        result = plain(self, other)
        return result if result is NotImplemented or is_scalar(self) else write_out(OPS[name], result, self)

    return plain, _operator(name, reflected=True), in_place


def _reduction(name: str) -> Callable[..., Tensor]:
    op = OPS[name]

    def method(self: Tensor, axis: Any = None, keepdims: bool = False, *, dtype: Any = None, out: Any = None) -> Any:
        if dtype is None and out is None and (result := replay(op, (self,), (axis, keepdims), 0)) is not None:
            return result
        # np.sum(t) and its kind come here, and pass dtype and out.
        result = (self if dtype is None else self.astype(dtype))._apply(name, axis, keepdims)
        if dtype is not None and not name.startswith("arg") and result.dtype != parse_dtype(dtype):
            result = result.astype(dtype)
        return result if out is None else write_out(op, result, out)

    method.__name__, method.__doc__ = name, op.summary
    return method


class Tensor(Handle):
    """An array whose values may be on any device. A runtime makes them, and ops return them."""

    __slots__ = ("_role",)
    _engine: Engine
    _role: Role  # may be unset; see role_of

    def __init__(self, *args: object, **keywords: object) -> None:
        raise ArgumentError("make a tensor with a runtime: shunter.default_runtime().tensor(data)")

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return self._layout.rank

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def backend(self) -> str | None:
        """What computed it, or None."""
        return self._backend

    @property
    def location(self) -> set[str]:
        """The devices whose copy is current."""
        return self._engine.memory.location(self._storage)

    def to(self, device: str) -> Self:
        """Makes that device's copy current, and returns this tensor."""
        if not isinstance(device, str) or device == "auto":
            raise ArgumentError(f"to: needs a device such as cpu or gpu, not {device!r}")
        self._engine.move(self, device)
        return self

    def to_cpu(self) -> Self:
        return self.to(HOST)

    def to_gpu(self) -> Self:
        return self.to("gpu")

    def numpy(self) -> Array:
        """A read-only array that later writes do not change. It is a copy only if others can write the memory."""
        refuse_while_tracing("read")
        array = self._engine.memory.read(self)
        if self._storage.shared:
            array = array.copy()
            array.flags.writeable = False
        return array

    def item(self) -> Any:
        """In a trace, an integer's is a named size, and the plan is cut there."""
        if (trace := recorder.get()) and is_integer(self._layout.dtype):
            return trace.item(self)
        return self._number()

    def _number(self) -> Any:
        refuse_while_tracing("read")
        if self.size != 1:
            raise ShapeError(
                f"the tensor is {shape_text(self.shape)}; only one of a single element is a number or a truth value"
            )
        return self._engine.memory.read(self).item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False and self._storage.shared:
            raise ArgumentError(
                "others can write this tensor's memory, so a snapshot of it takes a copy; "
                "np.from_dlpack(t) shares the memory itself"
            )
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """`array @ tensor` and the other operators run here; NumPy's other functions get snapshots."""
        if method == "__call__" and ufunc in _UFUNC_OPS and not keywords:
            op = _UFUNC_OPS[ufunc]
            return apply_on(self._engine, op, *op.bind(inputs, {}))
        if any(isinstance(x, Tensor) for x in (*keywords.get("out", ()), *inputs[: method == "at"])):
            raise ArgumentError(f"np.{ufunc.__name__} cannot write to a tensor; use shunter's ops with out=")
        keywords = {name: _snapshot(value) for name, value in keywords.items()}
        return getattr(ufunc, method)(*map(_snapshot, inputs), **keywords)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """From then on others can write the memory, so it is read afresh for every op, and never packed or moved."""
        from shunter._execution.exchange import to_dlpack

        return to_dlpack(self._engine, self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        from shunter._execution.exchange import dlpack_device

        return dlpack_device(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        from shunter._execution.exchange import cuda_interface

        return cuda_interface(self._engine, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.numpy(),)

    def __copy__(self) -> Tensor:
        copy = cast(Tensor, copy_in(self._engine, self.numpy()))
        copy._role = "result" if is_scalar(self) else "array"
        return copy

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._number(), digits)

    def __index__(self) -> int:
        if self.shape or not is_integer(self.dtype):
            raise DTypeError(f"only an integer scalar is an index, not {shape_text(self.shape)} of {self.dtype}")
        return int(self)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return value in self.numpy()

    def __repr__(self) -> str:
        values = np.array2string(self._engine.memory.read(self), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, shape={self.shape}, dtype={self.dtype})"

    def __getitem__(self, index: Any) -> Tensor:
        if (result := _native.get_item(INDEX, self, index)) is not None:
            return result  # type: ignore[no-any-return]
        trace = recorder.get()
        return cast(Tensor, trace.index(self, index) if trace else get_item(self._engine, self, index))

    def __setitem__(self, index: Any, value: Any) -> None:
        if not _native.set_item(INDEX, self, index, value):
            set_item(self._engine, self, index, value)

    def _apply(self, name: str, *options: Any) -> Tensor:
        op = OPS[name]
        result: Tensor | None = replay(op, (self,), options, op.size_options)
        return apply_on(self._engine, op, (self,), options) if result is None else result

    @property
    def T(self) -> Tensor:
        return self._apply("transpose", None)

    def transpose(self, *axes: Any) -> Tensor:
        return self._apply("transpose", axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any) -> Tensor:
        return self._apply("reshape", shape[0] if len(shape) == 1 else shape)

    def astype(self, dtype: Any) -> Tensor:
        return with_role(OPS["astype"], (self,), self._apply("astype", dtype))

    def __neg__(self) -> Tensor:
        return self._apply("negative")

    def __pos__(self) -> Tensor:
        result = self._apply("astype", self.dtype)
        result._role = "array" if self.ndim else "result"
        return result

    def __abs__(self) -> Tensor:
        return self._apply("abs")

    def __invert__(self) -> Tensor:
        return self == False if self._layout.dtype.kind == "b" else self._apply("bitwise_invert")  # noqa: E712

    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __hash__ = None  # type: ignore[assignment]

    sum = _reduction("sum")
    prod = _reduction("prod")
    mean = _reduction("mean")
    max = _reduction("max")
    min = _reduction("min")
    argmax = _reduction("argmax")
    argmin = _reduction("argmin")
    norm = _reduction("norm")


def _unpickled(values: Array) -> Tensor:
    """Pickles name this function, so it keeps its name and place."""
    import shunter

    return shunter.default_runtime().tensor(values, values.dtype)


def _snapshot(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value
