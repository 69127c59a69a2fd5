"""Writes the arrays that quantized.py describes."""

from collections.abc import Callable, Iterator

import numpy as np

from shunter import _native
from shunter._dtypes import FLOAT16, FLOAT32, INT32, Array
from shunter._errors import ArgumentError
from shunter._ops.quantized import PANEL, Format

_BAND_TERMS = 1 << 17  # so that a band's temporaries stay in the cache
_LARGEST = 2.0**126  # with more, a rounded value might not be finite


def write_quantized(matrix: Array, form: Format, values: Array, threads: int) -> Array | None:
    """Fills the values from a matrix of numbers, and gives the scales."""
    scales = np.empty(form.shapes[-1], FLOAT32) if form.bits < 16 else None

    def write(panels: slice) -> None:
        given = matrix[panels.start * PANEL : panels.stop * PANEL]
        with np.errstate(all="ignore"):
            band = _padded(given, form, FLOAT32.type(0))
            if not -_LARGEST <= band.min() <= band.max() <= _LARGEST:
                _check_range(given, form, panels.start * PANEL)
        if scales is None:
            values[panels] = in_panels(_bfloat16(band).view(INT32))
        else:
            _native.quantize(band, values[panels], scales[panels], form.bits, form.group)

    _for_bands(form, threads, write)
    return None if scales is None else narrowest(scales)


def write_terms(terms: Callable[[slice], Array], form: Format, values: Array) -> None:
    """Fills the values from terms that are quantized already, which the function gives as uint8 for some rows."""
    for panels in _bands(form):
        rows = slice(panels.start * PANEL, panels.stop * PANEL)
        band = _padded(terms(rows), form, np.uint8(2 ** (form.bits - 1)))
        values[panels] = in_panels((band[:, ::2] | band[:, 1::2] << 4 if form.bits == 4 else band).view(INT32))


def in_panels(rows: Array) -> Array:
    """A matrix as [panels, its columns, 16]."""
    padded = np.pad(rows, ((0, -len(rows) % PANEL), (0, 0))) if len(rows) % PANEL else rows
    return padded.reshape(len(padded) // PANEL, PANEL, rows.shape[1]).transpose(0, 2, 1)


def with_zeros(scales: Array, zeros: Array) -> Array:
    """Both are in panels, and the zero points count from the middle of the terms' range."""
    return np.stack([scales, zeros], 2).reshape(len(scales), -1, PANEL)


def narrowest(scales: Array) -> Array:
    with np.errstate(all="ignore"):
        halves = scales.astype(FLOAT16)
    return halves if np.array_equal(halves, scales) else scales


def _bands(form: Format) -> Iterator[slice]:
    step = max(1, _BAND_TERMS // (PANEL * form.padded_width or 1))
    return (slice(first, first + step) for first in range(0, form.shapes[0][0] if form.width else 0, step))


def _for_bands(form: Format, threads: int, write: Callable[[slice], None]) -> None:
    from concurrent.futures import ThreadPoolExecutor  # only now, since it is slow to import

    pool = ThreadPoolExecutor(threads)
    try:
        list(pool.map(write, _bands(form)))
    finally:
        pool.shutdown(cancel_futures=True)


def _padded(rows: Array, form: Format, zero: np.generic) -> Array:
    if len(rows) % PANEL == 0 and form.width == form.padded_width:
        return np.require(rows, zero.dtype, ("C", "A"))
    padded = np.full((len(rows) + -len(rows) % PANEL, form.padded_width), zero)
    padded[: len(rows), : form.width] = rows
    return padded


def _check_range(rows: Array, form: Format, first_row: int) -> None:
    is_bad = ~(np.abs(rows.astype(np.float64)) <= _LARGEST)
    if form.bits == 16:  # which holds NaN and infinity, and more than the others
        is_bad &= np.isfinite(rows) & np.isinf((_bfloat16(rows.astype(FLOAT32)).astype(np.uint32) << 16).view(FLOAT32))
    if is_bad.any():
        row, column = np.argwhere(is_bad)[0]
        raise ArgumentError(
            f"quantize: w[{first_row + row}, {column}] is {rows[row, column]}, which {form.bits} bits cannot hold; "
            + ("replace it, or use bits=16" if not np.isfinite(rows[row, column]) else "scale the matrix down")
        )


def _bfloat16(floats: Array) -> Array:
    """The bits of the nearest, with a tie to the even one."""
    bits = floats.view(np.uint32)
    rounded: Array = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    rounded[np.isnan(floats)] = 0x7FC0
    return rounded
