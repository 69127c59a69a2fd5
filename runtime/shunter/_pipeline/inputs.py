"""A call's arguments as a graph's declared inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._dtypes import DType, is_integer, own_dtype, supported_dtype, widened_dtype
from shunter._errors import ArgumentError, DTypeError, ShunterError, suggest
from shunter._execution.operands import as_lent, from_lender
from shunter._execution.python_data import are_python_integers, is_lender, to_array
from shunter._execution.tensors import adopted, as_it_is, copy_in, from_array
from shunter._native import Handle
from shunter._pipeline import Linked

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


def in_order(
    names: Collection[str], args: tuple[Any, ...], keywords: Mapping[str, Any], sizes: Collection[str] = ()
) -> tuple[Any, ...]:
    if len(args) == len(names) and not keywords:
        return args
    takes = f"the pipeline takes {', '.join(names) or 'no inputs'}"
    if sizes:
        takes += f", and {', '.join(sizes)} by keyword"
    if len(args) > len(names):
        raise ArgumentError(f"{takes}, but is given {len(args)}")
    given = dict(zip(names, args, strict=False))
    for name in keywords:
        if name not in names:
            raise ArgumentError(
                f"there is no input {name!r:.80}; {suggest(name, [*names, *sizes]) if names else takes}"
            )
        if name in given:
            raise ArgumentError(f"the input {name!r} is given twice")
    given |= keywords
    if missing := [name for name in names if name not in given]:
        raise ArgumentError(f"{takes}; {' and '.join(missing)} must be given")
    return tuple(given[name] for name in names)


def declared_inputs(engine: Engine, linked: Linked, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[Handle]:
    tensors, inputs = [], linked.plans.graph.inputs
    given = in_order(inputs, args, keywords, linked.plans.graph.sizes)
    for (name, declared), x in zip(inputs.items(), given, strict=True):
        try:
            tensors.append(as_tensor(engine, x, declared.dtype))
        except ShunterError as error:
            raise type(error)(f"input {name!r}: {error}") from None
    if linked.plans.written:
        linked.check_written(given, tensors)
    return tensors


def as_tensor(engine: Engine, x: Any, dtype: DType | None = None) -> Handle:
    """Tensors and arrays are read in place. They are widened to `dtype` if need be, but never narrowed."""
    if isinstance(x, Handle) and (dtype is None or x._layout.dtype == dtype):
        return adopted(engine, x)
    if dtype is None:
        return from_lender(engine, x) if is_lender(x) else from_array(engine, to_array(x))
    if is_lender(x):
        lent = as_lent(engine, x)
        return lent if lent._layout.dtype == dtype else as_tensor(engine, engine.memory.read(lent), dtype)
    array = to_array(x, dtype if dtype.kind == "f" else None)
    if array.dtype == dtype:
        return as_it_is(engine, array)
    is_listed = isinstance(x, int | list | tuple | range)
    if is_listed and is_integer(dtype) and (array.dtype.kind == "i" or are_python_integers(x)):
        return copy_in(engine, to_array(x, dtype))
    # An array may also be widened as it is anywhere else, which makes int64 of uint64 if the values fit.
    is_usual = not isinstance(x, Handle) and widened_dtype(array.dtype) == dtype
    require_widening(supported_dtype(array) if is_usual else own_dtype(array.dtype), dtype)
    return copy_in(engine, array, dtype)


def require_widening(own: DType, wanted: DType) -> None:
    if not np.can_cast(own, wanted):
        raise DTypeError(f"it is {own}, and the pipeline takes {wanted}; convert it with astype")
