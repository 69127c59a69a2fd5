"""New tensors: on the host, or as views."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from shunter._dtypes import Array, DType, Shape, own_dtype, shape_text, supported_dtype
from shunter._errors import LimitError
from shunter._layout import Layout, dense
from shunter._memory import as_array, storage_on
from shunter._native import Handle

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


def new_tensor(engine: Engine, layout: Layout, recycle: bool = True) -> tuple[Handle, Array]:
    """A tensor in the pool, and an array through which to fill it before anyone else sees it."""
    engine.check_open()
    host = engine.hardware.host
    try:
        buffer = host.allocate(layout.nbytes, recycle)
    except LimitError as error:
        raise LimitError(f"a tensor of {layout.dtype} that is {shape_text(layout.shape)} {error}") from None
    return engine.wrap(storage_on(host, buffer, layout.nbytes), layout, 0), as_array(buffer, layout)


def copy_in(engine: Engine, array: Array, dtype: DType | None = None, recycle: bool = True) -> Handle:
    """A copy in `dtype`, or else in the array's own."""
    own = own_dtype(array.dtype)
    tensor, values = new_tensor(engine, dense(own if dtype is None else dtype, array.shape), recycle)
    with np.errstate(all="ignore"):
        np.copyto(values, array, casting="unsafe")
    return tensor


def new_weights(engine: Engine, dtype: DType, shape: Shape) -> tuple[Handle, Array]:
    """As new_tensor, for one that only a pipeline holds, and that its packed form may replace."""
    tensor, values = new_tensor(engine, dense(dtype, shape), recycle=False)
    tensor._storage.is_owned = True
    return tensor, values


def own_weights(engine: Engine, array: Array) -> Handle:
    tensor, values = new_weights(engine, own_dtype(array.dtype), array.shape)
    np.copyto(values, array)
    return tensor


def from_array(engine: Engine, array: Array, named: DType | None = None) -> Handle:
    """A user's array, widened unless its dtype is the one `named`. It is read in place if kernels can."""
    tensor = engine.share(array, named is not None and array.dtype == named)
    return copy_in(engine, array, supported_dtype(array, named)) if tensor is None else tensor


def as_it_is(engine: Engine, array: Array) -> Handle:
    """For values whose dtype is settled, such as a tensor's or a constant's."""
    return from_array(engine, array, own_dtype(array.dtype))


def adopted(engine: Engine, tensor: Handle) -> Handle:
    """A view of this engine's over a tensor of any."""
    return tensor if tensor._engine is engine else engine.wrap(tensor._storage, tensor._layout, tensor._offset)


def view_of(x: Handle, layout: Layout, offset: int) -> Handle:
    view = x._engine.wrap(x._storage, layout, x._offset + offset)
    view._backend, view._role = x._backend, "array"  # type: ignore[attr-defined]
    return view
