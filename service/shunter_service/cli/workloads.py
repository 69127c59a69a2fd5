"""The ops and sizes that `tune` and `bench` run."""

from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import typer

from shunter.serving import ArgumentError, Array, DType, DTypeError, Op, Runtime, find_op, parse_dtype, sample_arguments

OpNames = Annotated[list[str] | None, typer.Option("--op", help="An op to measure; may be repeated.")]
Sizes = Annotated[
    list[int] | None, typer.Option("--size", min=1, help="The side of the square operands; may be repeated.")
]
DTypeName = Annotated[str, typer.Option("--dtype", help="The operands' dtype.")]

_SIZES = (16, 64, 128, 256, 512, 1024, 2048)


def choose(names: list[str] | None, default_names: tuple[str, ...], sizes: list[int] | None) -> list[tuple[Op, int]]:
    """Each op with each size, from the smallest up."""
    return [
        (find_op(name), size) for name in dict.fromkeys(names or default_names) for size in sorted({*(sizes or _SIZES)})
    ]


def dtype_flag(name: str) -> DType:
    try:
        return parse_dtype(name)
    except DTypeError as error:
        raise ArgumentError(f"--dtype: {error}") from None


def resident_arguments(runtime: Runtime, op: Op, size: int, dtype: DType) -> dict[str, Any]:
    """Sample arguments as the runtime's own tensors, which it may pack and keep on a device."""
    generator = np.random.default_rng(0)

    def matrix() -> Array:
        # Through the runtime first, so that a size past the memory limit is refused before NumPy takes any.
        ones = runtime.ones((size, size), dtype).numpy()
        return (ones + generator.random((size, size), np.float32)).astype(dtype)

    def own(value: Any) -> Any:
        if isinstance(value, list):
            return [own(item) for item in value]
        return runtime.tensor(value, value.dtype) if isinstance(value, np.ndarray) else value

    return {name: own(value) for name, value in sample_arguments(op, size, matrix).items()}


@dataclass(frozen=True, slots=True)
class Timing:
    op: str
    size: int
    backend: str
    seconds: float
    gflops: float
    host_seconds: float | None  # with operands and result on the host; timed only where there are other devices

    @property
    def device(self) -> str:
        return self.backend.partition("/")[0]
