"""Sizes that change from call to call."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shunter._dtypes import MAX_RANK, DType, Shape, parse_dtype
from shunter._errors import ArgumentError, DTypeError, ShapeError, suggest

_SIZE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,159}")
_FIELDS = ("dtype", "shape")


class Size(str):
    """A size by its name."""

    __slots__ = ()


class Unnamed(Size):
    """An input's size that was given as -1."""

    __slots__ = ()


class Derived(Size):
    """A size that follows from the inputs', and is none of them. No step can be given it."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: tuple[int | Size, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('-1' if isinstance(size, Unnamed) else str(size) for size in self.shape)}]"


def parse_type(name: str, fields: object) -> TensorType:
    """An input's {"dtype", "shape"}; the dtype is float32 by default."""
    what = f"input {name!r}"
    if not isinstance(fields, Mapping) or "shape" not in fields:
        raise ArgumentError(f'{what} must be like {{"dtype": "float32", "shape": [-1, 384]}}, not {fields!r:.80}')
    for field in fields:
        if field not in _FIELDS:
            raise ArgumentError(f"{what} has the unknown field {field!r:.80}; {suggest(str(field), _FIELDS)}")
    shape = fields["shape"]
    if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
        raise ShapeError(f"{what}: its shape must be a list of at most {MAX_RANK} sizes, not {shape!r:.80}")
    try:
        dtype = parse_dtype(fields.get("dtype", "float32"))
    except DTypeError as error:
        raise DTypeError(f"{what}: {error}") from None
    return TensorType(dtype, tuple(_parse_size(name, axis, size) for axis, size in enumerate(shape)))


def _parse_size(name: str, axis: int, size: Any) -> int | Size:
    if isinstance(size, str) and _SIZE_NAME.fullmatch(size):
        return Size(size)
    is_whole = size.is_integer() if isinstance(size, float) else isinstance(size, int | np.integer)
    if is_whole and not isinstance(size, bool) and size >= -1:
        return Unnamed(f"_{name}_{axis}") if size == -1 else int(size)
    raise ShapeError(f'input {name!r}: a size is a whole number, -1 or a name such as "length", not {size!r:.80}')


def sizes_in(value: Any) -> Iterator[Size]:
    if isinstance(value, Size):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from sizes_in(item)


def filled_in(value: Any, sizes: Mapping[Size, int]) -> Any:
    """Options or a shape with numbers in place of the names."""
    if isinstance(value, tuple):
        return tuple(filled_in(item, sizes) for item in value)
    return sizes[value] if isinstance(value, Size) else value


def find_sizes(inputs: Mapping[str, TensorType], shapes: Sequence[Shape]) -> dict[Size, int]:
    """What each name stands for in one call, whose shapes are checked."""
    sizes: dict[Size, int] = {}
    first_seen: dict[Size, str] = {}
    for (name, wanted), shape in zip(inputs.items(), shapes, strict=True):
        if len(shape) != len(wanted.shape) or any(
            size != own for size, own in zip(wanted.shape, shape, strict=True) if not isinstance(size, Size)
        ):
            raise ShapeError(f"input {name!r} has the shape {list(shape)}, but the pipeline takes {wanted}")
        for size, own in zip(wanted.shape, shape, strict=True):
            if isinstance(size, Size) and sizes.setdefault(size, own) != own:
                raise ShapeError(f"{size} is {sizes[size]} in input {first_seen[size]!r}, but {own} in input {name!r}")
            if isinstance(size, Size):
                first_seen.setdefault(size, name)
    return sizes
