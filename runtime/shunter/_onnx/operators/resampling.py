"""Resize and GridSample: values between an image's places."""

import itertools
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT32, INT64
from shunter._errors import ContentError
from shunter._onnx.operators.indexing import along
from shunter._onnx.operators.table import Ints, X, chosen, operator
from shunter._onnx.steps import Steps
from shunter._sizes import Size

_MOST_TAPS_WRITTEN_OUT = 4
_FINEST_EXACT_SCALE = 1024  # a denominator


def _linear(ops: Steps, distance: X) -> Any:
    return ops.relu(1 - ops.abs(distance))


def _cubic(a: float, ops: Steps, distance: X) -> Any:
    x = ops.abs(distance)
    near, far = ((x * (a + 2) - (a + 3)) * x * x + 1), (((x - 5) * x + 8) * x - 4) * a
    return ops.where(x <= 1, near, ops.where(x < 2, far, 0))


def _scaled_length(ops: Steps, length: int, scale: X) -> int:
    if (number := ops.numbers(scale)) and (ratio := number[0].as_integer_ratio())[1] <= _FINEST_EXACT_SCALE:
        return length * int(ratio[0]) // int(ratio[1])
    return ops.sizes(ops.floor(ops.vector(length).astype(FLOAT32) * scale))[0]


def _sources(ops: Steps, mode: str, length: int, count: int, scale: X, region: tuple[X, X] | None) -> Any:
    """Where each of the `count` places of a resized axis lies on the original one."""
    places, old, new = ops.arange(count, dtype=FLOAT32), *(ops.vector(x).astype(FLOAT32) for x in (length, count))

    def half_pixel() -> Any:
        return (places + 0.5) / scale - 0.5

    def cropped() -> Any:
        if not region:
            raise ContentError("tf_crop_and_resize needs the input roi")
        start, end = region
        spread = places * (end - start) * (old - 1) / (new - 1) + start * (old - 1)
        return ops.where(new > 1, spread, (start + end) * (old - 1) / 2)

    modes: dict[str, Callable[[], Any]] = {
        "half_pixel": half_pixel,
        "half_pixel_symmetric": lambda: half_pixel() + (old - new / scale) / 2,
        "pytorch_half_pixel": lambda: ops.where(new > 1, half_pixel(), 0),
        "align_corners": lambda: places * (old - 1) / ops.maximum(new - 1, 1),
        "asymmetric": lambda: places / scale,
        "tf_half_pixel_for_nn": lambda: (places + 0.5) / scale,
        "tf_crop_and_resize": cropped,
    }
    return chosen("coordinate_transformation_mode", mode, modes)()


def _nearest(ops: Steps, sources: X, mode: str) -> Any:
    modes = {
        "floor": (ops.floor, 0),
        "ceil": (ops.ceil, 0),
        "round_prefer_floor": (ops.ceil, -0.5),
        "round_prefer_ceil": (ops.floor, 0.5),
    }
    whole, shift = chosen("nearest_mode", mode, modes)
    return whole(sources + shift).astype(INT64)


def _interpolated(
    ops: Steps, x: X, axis: int, sources: X, kernel: Callable[..., Any], reach: int, shrink: X | None, only_inside: bool
) -> Any:
    """With `shrink`, the kernel is widened by its inverse, against aliasing."""
    if shrink:
        (reach,) = ops.sizes(ops.ceil(reach / shrink))
    taps = ops.floor(sources)[:, None] + (ops.arange(2 * reach, dtype=FLOAT32) - (reach - 1))
    weights = kernel(ops, (taps - sources[:, None]) * shrink if shrink else taps - sources[:, None])
    if only_inside:
        weights = ops.where((taps >= 0) & (taps < x.shape[axis]), weights, 0)
    if shrink or only_inside:
        weights = weights / ops.sum(weights, 1, True)
    places, weights = ops.clip(taps.astype(INT64), 0, x.shape[axis] - 1), weights.astype(x.dtype)
    if isinstance(reach, Size) or 2 * reach > _MOST_TAPS_WRITTEN_OUT:
        return ops.sum(ops.take(x, places, axis) * weights[(..., *[None] * (x.ndim - 1 - axis))], axis + 1)
    return reduce(
        ops.add, (ops.take(x, places[:, at], axis) * along(weights[:, at], axis, x.ndim) for at in range(2 * reach))
    )


@operator("Resize")
def resize(
    ops: Steps,
    x: X,
    roi: X | None = None,
    scales: X | None = None,
    sizes: X | None = None,
    *,
    mode: str = "nearest",
    axes: Ints | None = None,
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    if ops.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = roi, "asymmetric", "floor"
    axes, dtype = [x.axis(axis) for axis in (range(x.ndim) if axes is None else axes)], x.dtype
    lengths = [x.shape[axis] for axis in axes]
    if scales and scales.size != 0:
        factors = [scales[at] for at in range(len(axes))]
        counts = list(map(partial(_scaled_length, ops), lengths, factors))
    elif sizes:
        counts = ops.sizes(sizes)
        factors = [
            ops.vector(a).astype(FLOAT32) / ops.vector(b).astype(FLOAT32) for a, b in zip(counts, lengths, strict=True)
        ]
        policies = {"stretch": None, "not_larger": ops.minimum, "not_smaller": ops.maximum}
        if policy := chosen("keep_aspect_ratio_policy", keep_aspect_ratio_policy, policies):
            factors = [reduce(policy, factors)] * len(axes)
            counts = ops.sizes(ops.floor(ops.vector(lengths).astype(FLOAT32) * factors[0] + 0.5))
    else:
        raise ContentError("it needs scales or sizes")
    kernel = chosen("mode", mode, {"nearest": None, "linear": _linear, "cubic": partial(_cubic, cubic_coeff_a)})
    x, crops = (
        x.astype(np.promote_types(dtype, FLOAT32)) if kernel else x,
        coordinate_transformation_mode == "tf_crop_and_resize",
    )
    outside = []
    for at, (axis, length, count, scale) in enumerate(zip(axes, lengths, counts, factors, strict=True)):
        if count == length and not crops and (ops.numbers(scale) == [1] or not scales or scales.size == 0):
            continue
        region = (roi[at].astype(FLOAT32), roi[len(axes) + at].astype(FLOAT32)) if crops and roi else None
        sources = _sources(ops, coordinate_transformation_mode, length, count, scale, region)
        if crops:
            outside.append(along((sources < 0) | (sources > length - 1), axis, x.ndim))
        if kernel:
            shrink = ops.minimum(scale, 1) if antialias else None
            x = _interpolated(
                ops, x, axis, sources, kernel, 1 if mode == "linear" else 2, shrink, bool(exclude_outside)
            )
        else:
            x = ops.take(x, ops.clip(_nearest(ops, sources, nearest_mode), 0, length - 1), axis)
    x = ops.where(reduce(ops.bitwise_or, outside), extrapolation_value, x) if outside else x
    if dtype.kind in "iu" and x.dtype != dtype:
        x = ops.clip(ops.round(x), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype)


@operator("Upsample")
def upsample(ops: Steps, x: X, scales: X | tuple[float, ...], *, mode: str = "nearest") -> Any:
    factors = scales if isinstance(scales, X) else ops.constant(scales, FLOAT32)
    return resize(
        ops, x, factors, factors, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _reflected(ops: Steps, places: X, length: int, align_corners: int) -> Any:
    """Mirrored at the outermost places, or else at the image's edges."""
    low, span = (0.0, ops.maximum(ops.vector(length - 1), 1)) if align_corners else (-0.5, ops.vector(length))
    span = span.astype(places.dtype)
    return ops.clip(span - ops.abs((places - low) % (2 * span) - span) + low, low, None)


@operator("GridSample")
def grid_sample(
    ops: Steps, x: X, grid: X, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Any:
    mode = chosen("mode", mode.removeprefix("bi"), {each: each for each in ("nearest", "linear", "cubic")})
    chosen("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    (count, channels, *image), dtype = x.shape, np.promote_types(x.dtype, FLOAT32)
    points = ops.reshape(grid, (count, math.prod(grid.shape[1:-1]), len(image))).astype(dtype)
    taps = []  # for each axis, some places with their weights
    for axis, length in enumerate(image):
        half = (points[..., len(image) - 1 - axis] + 1) / 2
        sources = half * (length - 1) if align_corners else half * length - 0.5
        own = [(ops.round(sources), ops.constant(1, dtype))]
        if mode != "nearest":
            kernel, shifts = (_linear, range(2)) if mode == "linear" else (partial(_cubic, -0.75), range(-1, 3))
            own = [(place := ops.floor(sources) + shift, kernel(ops, place - sources)) for shift in shifts]
        if padding_mode == "zeros":
            own = [(place, ops.where((place >= 0) & (place < length), weight, 0)) for place, weight in own]
        elif padding_mode == "reflection":
            own = [(_reflected(ops, place, length, align_corners), weight) for place, weight in own]
        # Clipped as integers too, for what NaN becomes.
        taps.append(
            [(ops.clip(ops.clip(place, -1, length).astype(INT64), 0, length - 1), weight) for place, weight in own]
        )
    rows, terms = ops.reshape(x, (count, channels, math.prod(image))).astype(dtype), []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        flat = reduce(ops.add, (place * math.prod(image[axis + 1 :]) for axis, place in enumerate(places)))
        weight = ops.broadcast_to(reduce(ops.multiply, weights), flat.shape)
        terms.append(ops.take_along_axis(rows, flat[:, None]) * weight[:, None])
    return ops.reshape(reduce(ops.add, terms), (count, channels, *grid.shape[1:-1])).astype(x.dtype)
