"""The tensor that users hold."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType
from typing import Any, Self, cast

import numpy as np

from shunter import _native
from shunter._backends.interface import HOST
from shunter._dtypes import Array, DType, Shape, is_integer, shape_text
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._execution.apply import Role, apply_on, is_scalar, write_out
from shunter._execution.indexing import get_item, set_item
from shunter._execution.placing import AUTO, on_device, unplaced
from shunter._execution.python_data import is_lender
from shunter._execution.recording import recorder, refuse_while_tracing
from shunter._execution.replayed_indexing import replay_fill, replay_pick
from shunter._execution.tensors import copy_in
from shunter._native import Handle
from shunter._ops import OPS
from shunter._ops.views import INDEX
from shunter._ops.writes import ASSIGN
from shunter._tensor.methods import Methods
from shunter._tensor.numpy_protocols import call_function, call_ufunc

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_OPERAND_TYPES = (Handle, np.ndarray, np.generic, int, float, list, tuple)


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

    options = tuple(option.default for option in OPS[name].options)
    return plain, _operator(name, reflected=True), _native.make_operator_in_place(OPS[name], options, in_place)


class Tensor(Methods):
    """An array whose values may be on any device. A runtime makes them, and ops return them."""

    __slots__ = ("_role",)
    _role: Role  # may be unset; see role_of

    def __init__(self, *args: object, **keywords: object) -> None:
        raise ArgumentError(
            "make a tensor with a runtime: shunter.default_runtime().tensor(data), or with shunter.asarray"
        )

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
    def itemsize(self) -> int:
        return self._layout.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        """Where its ops run: "auto", unless it or what it was computed from was put on a device."""
        return self._device or AUTO

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """A copy whose ops run on that device, or the tensor itself if they do already."""
        if stream is not None:
            raise ArgumentError("to_device: takes no stream, since the runtime orders its own work")
        return cast(Tensor, self.__array_namespace__().asarray(self, device=device))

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
        if recorder.get() is None and (array := _native.snapshot(self)) is not None:
            return array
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
        if recorder.get() is None and (array := _native.snapshot(self)) is not None and array.size == 1:
            return array.item()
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
        return call_ufunc(self, ufunc, method, inputs, keywords)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> Any:
        return call_function(function, types, args, keywords)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ArgumentError(f"api_version must be one of {', '.join(API_VERSIONS)}, not {api_version!r:.40}")
        return sys.modules["shunter"]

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
        copy._role, copy._device = "result" if is_scalar(self) else "array", self._device
        return copy

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __format__(self, spec: str) -> str:
        return format(self.numpy(), spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self._number())

    def __float__(self) -> float:
        return float(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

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
        if trace := recorder.get():
            return cast(Tensor, trace.index(self, index))
        if (result := replay_pick(self, index)) is not None:
            return result  # type: ignore[no-any-return]
        return cast(
            Tensor, on_device(self._engine, self._device, lambda: get_item(self._engine, unplaced(self), index))
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        if _native.set_item(INDEX, ASSIGN, self, index, value):
            return
        if recorder.get() or not replay_fill(self, index, value):
            set_item(self._engine, self, index, value)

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

    def __divmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Tensor, Tensor]:
        return other // self, other % self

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


def _unpickled(values: Array) -> Tensor:
    """Pickles name this function, so it keeps its name and place."""
    import shunter

    return shunter.default_runtime().tensor(values, values.dtype)
