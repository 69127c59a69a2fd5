"""The dtypes and shapes of a graph's tensors, and the values that a call gives to their named sizes."""

import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shunter._dtypes import MAX_RANK, DType, Shape, parse_dtype
from shunter._errors import ArgumentError, DTypeError, ShapeError, suggest
from shunter._graph.control import size_name
from shunter._ops.base import parse_integers
from shunter._options import parse_integer
from shunter._sizes import Size, named

_SIZE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,159}")
_FIELDS = ("dtype", "shape")


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape_in_json()))}]"

    @property
    def fixed_shape(self) -> list[int]:
        """With -1 for each size that changes from call to call."""
        return [-1 if isinstance(size, Size) else size for size in self.shape]

    def shape_in_json(self, used: Container[str] = ()) -> list[int | str]:
        """A size that was given as -1 stays so, unless its made-up name is `used`."""

        def plain(size: Size) -> int | str:
            return -1 if size.atom and size.atom.function == "unnamed" and str(size) not in used else str(size)

        return [plain(size) if isinstance(size, Size) else size for size in self.shape]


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


def _parse_size(name: str, axis: int, size: Any) -> int:
    if isinstance(size, Size):  # of a graph that is being built again
        return size
    if isinstance(size, str) and _SIZE_NAME.fullmatch(size):
        return named(size)
    is_whole = size.is_integer() if isinstance(size, float) else isinstance(size, int | np.integer)
    if is_whole and not isinstance(size, bool) and size >= -1:
        return named(size_name(name, axis), is_unnamed=True) if size == -1 else int(size)
    raise ShapeError(f'input {name!r}: a size is a whole number, -1 or a name such as "length", not {size!r:.80}')


def parse_declared_size(name: object, value: object) -> int:
    """The default of a size that no input gives, or the value that a call sets."""
    if not (isinstance(name, str) and _SIZE_NAME.fullmatch(name)):
        raise ArgumentError(f"{name!r:.80} cannot name a size; use a letter or _, and then digits, . and - too")
    try:
        return parse_integer(value, 0, 2**62)
    except ValueError as error:
        raise ArgumentError(f"the size {name} {error}, not {value!r:.80}") from None


def sizes_from_shapes(inputs: Mapping[str, TensorType], shapes: Mapping[str, object]) -> dict[str, int]:
    """The names that the shapes of some inputs fix. A shape may be text, such as "1,384"."""
    given = {}
    for name, shape in shapes.items():
        if name not in inputs:
            hint = suggest(str(name), inputs) if inputs else "it has none"
            raise ArgumentError(f"the pipeline has no input {name!r:.80}; {hint:.300}")
        try:
            given[name] = parse_integers(shape)
        except ValueError as error:
            raise ArgumentError(f"the shape of {name!r} {error}, not {shape!r:.80}") from None
        if min(given[name], default=0) < 0:
            raise ArgumentError(f"the shape of {name!r} has a negative size")
    return find_sizes({name: inputs[name] for name in given}, list(given.values()))


def find_sizes(inputs: Mapping[str, TensorType], shapes: Sequence[Shape]) -> dict[str, int]:
    """What each name stands for in one call, whose shapes are checked."""
    sizes: dict[str, int] = {}
    first_seen: dict[str, str] = {}
    for (name, wanted), shape in zip(inputs.items(), shapes, strict=True):
        if len(shape) != len(wanted.shape) or any(
            size != own for size, own in zip(wanted.shape, shape, strict=True) if not isinstance(size, Size)
        ):
            raise ShapeError(f"input {name!r} has the shape {list(shape)}, but the pipeline takes {wanted}")
        for size, own in zip(wanted.shape, shape, strict=True):
            if isinstance(size, Size) and sizes.setdefault(str(size), own) != own:
                raise ShapeError(
                    f"{size} is {sizes[str(size)]} in input {first_seen[str(size)]!r}, but {own} in input {name!r}"
                )
            if isinstance(size, Size):
                first_seen.setdefault(str(size), name)
    return sizes
