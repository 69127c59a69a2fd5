"""Users' data as NumPy arrays. Python's own floats have no dtype, so each use decides what they become."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shunter._dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    UINT64,
    Array,
    DType,
    is_integer,
    is_wide_integer,
    is_widened,
    parse_dtype,
    to_supported,
)
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.elementwise import Astype, Comparison
from shunter._ops.gathering import SCATTER
from shunter._ops.layers import Norm
from shunter._ops.numbers import NUMBERS, is_bitwise

PYTHON_DATA = (*NUMBERS, list, tuple, range)
_NO_LENDERS = (Handle, np.ndarray, np.generic, int, float, list, tuple, dict)
# These operands pick values, so their dtype does not reach the result.
_SELECTING = ("indices", "mask", "condition")


def is_lender(data: object) -> bool:
    """Whether it is another library's array, such as PyTorch's or CuPy's."""
    if isinstance(data, _NO_LENDERS):
        return False
    return hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__")


def detached(lender: Any) -> Any:
    """PyTorch lends nothing that has a gradient."""
    return lender.detach() if getattr(lender, "requires_grad", False) else lender


def is_negated(lender: Any) -> bool:
    """PyTorch may keep a minus sign beside the memory, as for `z.conj().imag`, and DLPack drops it."""
    return hasattr(lender, "is_neg") and bool(lender.is_neg())


def _on_the_host(lender: Any) -> Array:
    lender = detached(lender.resolve_neg() if is_negated(lender) else lender)
    try:
        if hasattr(lender, "cpu"):  # PyTorch's, whose bfloat16 NumPy lacks
            return np.asarray((lender.float() if "bfloat16" in str(lender.dtype) else lender).cpu())
        return np.asarray(lender) if hasattr(lender, "__array_interface__") else np.from_dlpack(lender, device="cpu")
    except (BufferError, RuntimeError, TypeError, AttributeError) as error:
        raise DTypeError(f"the {type(lender).__name__} cannot be read as an array: {error}") from None


def is_masked_array(data: object) -> bool:
    # NumPy loads that module on demand, and until then there can be none.
    return "numpy.ma" in sys.modules and isinstance(data, np.ma.MaskedArray)


def refuse_masked(data: object) -> None:
    """NumPy's conversions drop a mask, and would let the hidden values count."""
    if isinstance(data, list | tuple):
        if data and type(data[0]) not in NUMBERS:
            for item in data:
                refuse_masked(item)
    elif is_masked_array(data) and np.ma.is_masked(data):
        raise ArgumentError(
            "a tensor has no mask, so masked values would count; give x.filled(value) or x.compressed()"
        )


def is_python_data(data: object) -> bool:
    """Whether it is a Python number, or lists of them, which unlike arrays have no dtype."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, PYTHON_DATA) and not isinstance(data, np.generic)


def is_python_floats(data: object) -> bool:
    return is_python_data(data) and to_array(data, floats=FLOAT64).dtype == FLOAT64


def are_python_integers(data: object) -> bool:
    """Empty lists count, since they have no floats."""
    return all(map(are_python_integers, data)) if isinstance(data, list | tuple) else isinstance(data, int | range)


def to_array(data: Any, dtype: DType | None = None, floats: DType = FLOAT32) -> Array:
    """Arrays keep their dtype. Python numbers take `dtype`, or else `floats`, int64 or bool."""
    if type(data) is np.ndarray:
        return data
    if is_lender(data):
        return _on_the_host(data)
    refuse_masked(data)
    if isinstance(data, np.generic) or not isinstance(data, PYTHON_DATA):
        return np.asarray(data)
    try:
        array = np.asarray(data)
    except ArgumentError as error:
        raise ArgumentError(f"a list cannot hold this, so join its items with concat: {error}") from None
    except ValueError as error:
        raise ShapeError(f"the lists are ragged, or nested too deeply: {error}") from None
    if array.dtype.kind not in "biuf" and not (array.dtype.kind == "O" and all(type(x) in NUMBERS for x in array.flat)):
        raise DTypeError(f"only numbers can go into a tensor, not {data!r:.80}")
    if dtype is None and (array.dtype.kind in "biu" or not is_python_data(data)):
        return array
    dtype = dtype or (floats if array.dtype.kind == "f" else INT64)
    if array.dtype == dtype:
        return array
    if is_widened(dtype) and is_integer(array.dtype):  # NumPy would let its own scalars and arrays among them wrap
        _converted([int(array.min(initial=0)), int(array.max(initial=0))], dtype, data)
    return _converted(array if dtype.kind == "f" else data, dtype, data)


def with_all_digits(data: Any) -> Array:
    """Python's numbers as bool, int64, uint64 or float64. NumPy makes floats of small integers beside huge ones."""
    array = to_array(data, floats=FLOAT64)
    may_be_rounded = array.dtype == FLOAT64 and array.size and array.max() >= 2**63 and array.min() >= 0
    return to_array(data, UINT64) if may_be_rounded and are_python_integers(data) else array


def values_of(data: Any) -> Array:
    """What a tensor made from `data` would hold: a tensor keeps its dtype, and arrays are widened."""
    return to_array(data) if isinstance(data, Handle) else to_supported(to_array(data))


def _converted(values: Any, dtype: DType, given: Any) -> Array:
    try:
        with np.errstate(over="raise"):
            return np.asarray(values, dtype)
    except (OverflowError, FloatingPointError, ValueError):
        raise DTypeError(f"a number in {given!r:.80} does not fit {dtype}; give a wider dtype") from None


def with_lists_read(op: Op, operands: Sequence[Any], options: tuple[Any, ...], out: Any = None) -> list[Any]:
    """An op's operands, with arrays in place of lists and NumPy's scalars. No array that it gives is to be widened.

    The others must be tensors, arrays or numbers, and stay. Floats become float32, unless they are on their way to
    something wider.
    """
    read, floats = list(operands), []
    for position, x in enumerate(operands):
        if isinstance(x, np.generic):
            read[position] = values_of(x)
        elif op is SCATTER and position == 2 and 0 not in floats and _takes_dtype_of(read[0], x):
            read[position] = to_array(x, read[0].dtype)
        elif isinstance(x, PYTHON_DATA) and type(x) not in NUMBERS:
            read[position] = _list_read(op, x, _meets_uint64(op, read, options))
            if read[position].dtype == FLOAT64 and is_python_data(x):
                floats.append(position)
    if isinstance(op, Norm) and "weight" in op.operand_names(len(read), options):
        refuse_a_shape_as_weight(getattr(read[0], "shape", ()), operands[1])
    dtypes = [None if type(x) in NUMBERS or at in floats else x.dtype for at, x in enumerate(read)]
    if not keeps_digits(op, dtypes, options, out):
        names = op.operand_names(len(read), options)
        for position in floats:
            if names[position] != "condition" and op.numbers_in is not BOOL:  # where a tiny value must stay true
                read[position] = _converted(read[position], FLOAT32, operands[position])
    elif not any(dtype is not None and dtype.kind == "f" for dtype in _giving(op, dtypes, options)):
        read = [np.array(x) if type(x) is float else x for x in read]
    return read


def tensor_dtypes(arguments: Sequence[Any]) -> list[DType | None]:
    return [x._layout.dtype if isinstance(x, Handle) else None for x in arguments]


def dtypes_named(op: Op, of_tensors: Sequence[DType | None], options: tuple[Any, ...]) -> list[DType]:
    """Those that no array would have, such as uint8. Operands that are no tensors are None."""
    dtypes = [dtype if dtype is not None and is_widened(dtype) else None for dtype in of_tensors]
    return _giving(op, dtypes, options) if any(dtype is not None for dtype in dtypes) else []


def escapes_widening(kind: type, named: Sequence[DType]) -> bool:
    """Or `u8 += np.uint8(1)` would not fit, and an unsigned array would take uint64 to float64."""
    return bool(named) if issubclass(kind, np.generic) else issubclass(kind, np.ndarray) and UINT64 in named


def _list_read(op: Op, data: Any, meets_uint64: bool) -> Array:
    if not (meets_uint64 and is_python_data(data)):
        return to_supported(to_array(data, floats=FLOAT64))
    array = with_all_digits(data)
    # int64 and uint64 have only float64 in common.
    return to_array(data, UINT64) if is_bitwise(op) and array.dtype == INT64 else array


def _meets_uint64(op: Op, operands: Sequence[Any], options: tuple[Any, ...]) -> bool:
    return any(getattr(x, "dtype", None) == UINT64 for x in operands) or _dtype_option(op, options) == UINT64


def _takes_dtype_of(x: Any, values: Any) -> bool:
    """A list of values to scatter has to fit x, as a number does. It does not make integers of floats."""
    if type(x) in NUMBERS or type(values) in NUMBERS or not is_python_data(values):
        return False
    return bool(x.dtype.kind == "f" or (is_integer(x.dtype) and are_python_integers(values)))


def refuse_a_shape_as_weight(shape: tuple[Any, ...], weight: Any) -> None:
    """PyTorch's norms take the last sizes of x where ours take the weight."""
    if not isinstance(weight, list | tuple) or not all(isinstance(n, int | np.integer) for n in weight):
        return
    last_sizes = shape[-len(weight) :]
    # While tracing, a size may be a name, which could stand for any number.
    could_be_them = len(last_sizes) == len(weight) and all(
        type(size) is not int or size == n for size, n in zip(last_sizes, weight, strict=True)
    )
    if could_be_them and any(n != 1 for n in weight):
        raise ArgumentError(
            f"{weight!r:.80} looks like PyTorch's normalized_shape, but the second argument is the weight; "
            "leave it out to normalize the last axis, or write the weight as floats"
        )


def keeps_digits(op: Op, dtypes: Sequence[DType | None], options: tuple[Any, ...], out: Any = None) -> bool:
    """Whether the op's Python floats must be read as float64. Operands that have no dtype are None."""
    known = [dtype for dtype in dtypes if dtype is not None]
    if isinstance(op, Comparison):
        return FLOAT32 not in known
    if FLOAT64 in known or op.numbers_in is FLOAT64 or any(map(is_wide_integer, _giving(op, dtypes, options))):
        return True
    wanted = _dtype_option(op, options)
    if wanted is not None and (wanted == FLOAT64 or (isinstance(op, Astype) and wanted != FLOAT32)):
        return True
    target = out[0] if isinstance(out, tuple) and out else out
    return str(getattr(target, "dtype", "")).endswith("float64")  # as text, since PyTorch's dtypes are its own


def _dtype_option(op: Op, options: tuple[Any, ...]) -> DType | None:
    for option, value in zip(op.options, options, strict=False):
        with suppress(DTypeError):  # which the op itself reports
            if option.kind == "dtype" and value is not None:
                return parse_dtype(value)
    return None


def _giving(op: Op, dtypes: Sequence[DType | None], options: tuple[Any, ...]) -> list[DType]:
    """The dtypes that the result's follows from."""
    names = op.operand_names(len(dtypes), options)
    apart = _SELECTING + op.integer_operands
    return [dtype for name, dtype in zip(names, dtypes, strict=True) if dtype is not None and name not in apart]
