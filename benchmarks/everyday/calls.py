"""The calls, as users write them. `xp` is the library, and the other names are in operands.py."""

from typing import NamedTuple


class Forms(NamedTuple):
    """One call. A peer has its own form only where it spells the call otherwise, or has a quicker way."""

    shunter: str
    numpy: str = ""
    torch: str = ""


def _cast(name: str, dtype: str) -> Forms:
    return Forms(f"{name}.astype(xp.{dtype})", torch=f"{name}.to(xp.{dtype})")


def _reduce(name: str, function: str, axis: int, torch: str = "") -> Forms:
    return Forms(f"xp.{function}({name}, axis={axis})", torch=f"xp.{torch or function}({name}, {axis})")


def _copy(view: str, torch: str = "") -> Forms:
    dense = "clone(memory_format=xp.contiguous_format)"
    return Forms(f"{view}.copy()", torch=f"{torch or view}.{dense}")


def _top(name: str, k: str) -> Forms:
    return Forms(
        f"xp.topk({name}, {k})[0]",
        f"xp.sort(xp.partition({name}, -({k}))[..., -({k}):])[..., ::-1]",
        f"xp.topk({name}, {k})[0]",
    )


def _sort(name: str) -> Forms:
    return Forms(f"xp.sort({name})", torch=f"xp.sort({name}).values")


_RELU = Forms("xp.relu(x)", "xp.maximum(x, 0)")
_SIGMOID = Forms("xp.sigmoid(x)", "1 / (1 + xp.exp(-x))")
_SOFTMAX = Forms("xp.softmax(x, -1)", "special.softmax(x, -1)")
_LAYER_NORM = Forms(
    "xp.layer_norm(x)",
    "(x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5)",
    "xp.layer_norm(x, (n,))",
)
_ROW_NORMS = Forms("xp.linalg.norm(x, axis=1)", "xp.sqrt(xp.vecdot(x, x))", "xp.linalg.vector_norm(x, dim=1)")
_GATHER = Forms("xp.take_along_axis(x, places, 1)", torch="xp.gather(x, 1, places)")
_ROWS = Forms("x[picks]", "xp.take(x, picks, 0)", "xp.index_select(x, 0, picks)")
_PAD = Forms("xp.pad(x, 2)", torch="functional.pad(x, (2, 2, 2, 2))")

LARGE: dict[str, list[str | Forms]] = {
    "Arithmetic": [
        *("x + y", "x * y", "x / p", "x * 2.0", "1.0 - x", "-x", "abs(x)", "x**2", "xp.maximum(x, y)"),
        *("xp.clip(x, -1, 1)", _RELU, "x + row", "x * column", "column * row", "x + y.T", "points - point"),
        *("x[::2, ::2] + 1.0", "x % p", "x64 + y64", "x64 * 2.0", "x + x64", "x16 + y16", "x16 * 2.0"),
        *("i32 + j32", "i32 * 3", "i32 // 7", "i64 + j64", "i64 % 7", "i8 + j8", "i32 & j32", "i32 >> 2"),
    ],
    "Functions": [
        *("xp.exp(x)", "xp.log(p)", "xp.sqrt(p)", "xp.sin(x)", "xp.tan(p)", "xp.tanh(x)", _SIGMOID, "p**1.5", "p**x"),
        *("xp.log1p(p)", "xp.atan2(x, y)", "xp.hypot(x, y)", "xp.floor(x)", "xp.round(x)", "xp.sign(x)"),
        Forms("xp.erf(x)", "special.erf(x)"),
        Forms("xp.gelu(x)", "x * special.ndtr(x)", "functional.gelu(x)"),
        Forms("xp.rsqrt(p)", "1 / xp.sqrt(p)"),
        *("xp.exp(x64)", "xp.log(p64)", "xp.sqrt(p64)", "xp.cos(x64)", "xp.tanh(x64)", "xp.exp(x16)"),
    ],
    "Masks": [
        *("x > y", "x > 0", "x64 < y64", "i32 == j32", "i64 == 5", "xp.isnan(x)", "xp.isfinite(x)", "~mask"),
        *("mask & other_mask", "xp.where(mask, x, y)", "xp.where(mask, x64, 0.0)", "x * mask"),
    ],
    "Reductions": [
        *("x.sum()", "x.sum(0)", "x.sum(1)", "x.mean()", "x.mean(0)", "x.mean(1)", "x.max()", "x.argmax()"),
        *(_reduce("x", "max", 0, "amax"), _reduce("x", "min", 1, "amin"), "x.argmax(0)", "x.argmin(1)", "p.prod(1)"),
        *("xp.var(x, correction=0)", "xp.var(x, axis=1, correction=0)", "xp.std(x, axis=0, correction=0)"),
        *("xp.linalg.norm(x)", _ROW_NORMS, Forms("xp.logsumexp(x, 1)", "special.logsumexp(x, 1)")),
        *(
            "quads.sum(1)",
            "quads.argmax(1)",
            "points.mean(0)",
            "cube.sum(1)",
            "x64.sum()",
            "x64.mean(0)",
            "x64.argmax()",
        ),
        *("x16.sum(1)", "i32.sum()", "i64.max()", "u8.max()", "mask.sum()", "mask.any(1)", "xp.count_nonzero(mask)"),
    ],
    "Layers": [
        _SOFTMAX,
        Forms("xp.softmax(x, 0)", "special.softmax(x, 0)"),
        Forms("xp.log_softmax(x, -1)", "special.log_softmax(x, -1)"),
        _LAYER_NORM,
    ],
    "Scans": ["x.cumsum(0)", "x.cumsum(1)", "v.cumsum(0)", "i64.cumsum(1)", "xp.diff(x)"],
    "Sorting": [
        *(_sort("x"), _sort("v"), _sort("v64"), _sort("i32"), "xp.argsort(x)", "xp.argsort(v)"),
        *(_top("x", "5"), _top("x", "n // 10"), _top("v", "100"), _top("v", "n * n // 10")),
        Forms("xp.searchsorted(edges, v)"),
        Forms("xp.unique_values(labels)", "xp.unique(labels)", "xp.unique(labels)"),
        "xp.bincount(labels)",
        "xp.isin(labels, picks)",
    ],
    "Gathers": [
        *("x[mask]", _ROWS, Forms("x[:, picks]", "xp.take(x, picks, 1)", "xp.index_select(x, 1, picks)"), _GATHER),
        Forms("v[flat_picks]", "xp.take(v, flat_picks)", "xp.take(v, flat_picks)"),
        Forms("embeddings[tokens]", "xp.take(embeddings, tokens, 0)", "functional.embedding(tokens, embeddings)"),
        Forms("xp.nonzero(mask)[1]", torch="xp.nonzero(mask, as_tuple=True)[1]"),
    ],
    "Writes": [
        *("x += y", "x *= 1.0", "x[...] = 0.0", "x[...] = y", "x[:, : n // 2] = y[:, n // 2 :]"),
        Forms("x[mask] = 0.0", "xp.putmask(x, mask, 0.0)", "x.masked_fill_(mask, 0.0)"),
        Forms("x[picks] = 1.0", torch="x.index_fill_(0, picks, 1.0)"),
        Forms(
            "xp.scatter(v, flat_picks, w, combine='add')",
            "added_at(v, flat_picks, w)",
            "v.scatter_add(0, flat_picks, w)",
        ),
    ],
    "Casts": [
        *(_cast("x", "float64"), _cast("x64", "float32"), _cast("x", "float16"), _cast("x16", "float32")),
        *(_cast("x", "int32"), _cast("x", "int8"), _cast("u8", "float32"), _cast("i64", "float32")),
        *(_cast("i32", "int64"), _cast("mask", "float32")),
    ],
    "Copies": [
        *(_copy("x"), _copy("x.T"), _copy("x64.T"), _copy("u8.T"), _copy("x[:, ::2]")),
        _copy("cube.transpose(2, 0, 1)", "cube.permute(2, 0, 1)"),
        _copy("cube.transpose(1, 0, 2)", "cube.permute(1, 0, 2)"),
        _copy("image.transpose(2, 0, 1)", "image.permute(2, 0, 1)"),
        Forms("x[:, ::-1].copy()", torch="x.flip(1)"),
        *("xp.concat([x, y])", "xp.concat([x, y], axis=1)", "xp.stack([v, w], axis=1)", "xp.roll(x, 3, 1)"),
        *("xp.tile(row, (n, 1))", Forms("xp.repeat(v, 2)", torch="v.repeat_interleave(2)"), "xp.tril(x)", _PAD),
    ],
    "New tensors": [
        *("xp.ones((n, n), dtype=xp.float32)", "xp.full_like(x, 2.5)", "xp.arange(n * n)"),
        "xp.linspace(0, 1, n * n, dtype=xp.float32)",
    ],
}

SMALL: dict[str, list[str | Forms]] = {
    "Elementwise": [
        *("x + y", "x * 2.0", "1.0 - x", "x / p", "-x", "x**2", "x + row", "x * column", "x + y.T", "x64 + y64"),
        *("i64 + 1", "x > 0", "mask & other_mask", "~mask", "xp.where(mask, x, y)", "xp.maximum(x, y)"),
        *("xp.clip(x, -1, 1)", "xp.exp(x)", "xp.sqrt(p)", "xp.sin(x)", "xp.tanh(x)", "xp.isnan(x)", _RELU, _SIGMOID),
        _cast("x", "float64"),
    ],
    "Reductions": [
        *("x.sum()", "x.sum(0)", "x.mean(1)", "x.max()", "x.argmax()", "x.argmin(1)", "mask.any()", "x.cumsum(1)"),
        *("xp.std(x, correction=0)", "xp.linalg.norm(x)", _SOFTMAX, _LAYER_NORM),
    ],
    "Products": ["x @ y", "x @ row", "v @ w", "x @ y.T", "xp.outer(row, row)", "xp.einsum('ij,jk->ik', x, y)"],
    "Sorting": [_sort("v"), "xp.argsort(v)", _top("v", "5")],
    "Views": [
        *("x.T", "x[3]", "x[2:5]", "x[:, 3]", "x[1:, ::2]", "x[None]", "x[3, 5]", "x.reshape(-1)", "x.reshape(2, -1)"),
        *("x.flatten()", "column.squeeze()", "x.swapaxes(0, 1)", "xp.broadcast_to(row, (n, n))"),
        Forms("cube.transpose(2, 0, 1)", torch="cube.permute(2, 0, 1)"),
        Forms("xp.expand_dims(x, 0)", torch="x.unsqueeze(0)"),
    ],
    "Gathers": ["x[picks]", "x[mask]", _GATHER],
    "Writes": ["x += y", "x[3] = 1.0", "x[3, 5] = 1.0", "x[:, 3] = row", "x[mask] = 0.0"],
    "Copies": [
        *(Forms("x.copy()", torch="x.clone()"), "xp.concat([x, y])", "xp.stack([x, y])", "xp.concat(hundred)", _PAD),
    ],
    "In and out": [
        *("xp.zeros((n, n), dtype=xp.float32)", "xp.zeros_like(x)", "xp.arange(n)", "x[3, 5].item()", "x.tolist()"),
        *(Forms("x.numpy()", "xp.asarray(x)"), "xp.asarray(array, copy=True)"),
    ],
}
