"""Plans for attention: what tiles, and whether the keys are split to fill the device."""

import math
from dataclasses import asdict, dataclass

from shunter._backends.gpu.device import GpuInfo
from shunter._backends.gpu.elementwise import computed_bits, copy, dense_copy, fill
from shunter._backends.gpu.matmul import wanted_groups
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.interface import Variant
from shunter._backends.planning import Operand, attention_operands, divide_up, merged_attention_sizes, round_up
from shunter._dtypes import DTYPES, DType, Shape
from shunter._ops.base import scalar_array
from shunter._ops.layers import AttentionCall, AttentionSizes
from shunter._sizes.recording import least, most

_MOST_VALUE_COLUMNS = 256  # whose sums a group keeps; wider values take the scores again
_MOST_TILES_IN_A_LAUNCH = 64  # of keys, which bounds the rounding error of a running sum
_MOST_PARTS, _SHORTEST_PART = 64, 256  # of split keys
_NO_DIAGONAL = 2**30
_QUAD = 4  # the keys or columns of a tile that a thread has, and the elements of a vector load


@dataclass(frozen=True, slots=True)
class Tiling:
    """The constants of attention.kernel: m counts queries, and n keys or columns of the values."""

    tile_m: int
    tile_n: int
    thread_m: int
    tile_k: int = 16

    @property
    def group_size(self) -> int:
        return self.tile_m // self.thread_m * (self.tile_n // _QUAD)

    @property
    def constants(self) -> dict[str, int]:
        return {"GROUP": self.group_size} | {name.upper(): value for name, value in asdict(self).items()}

    def shared_bytes(self, dtype: DType) -> int:
        m, n, k = self.tile_m, self.tile_n, self.tile_k
        return ((m + n) * (k + _QUAD) + m * (n + _QUAD) + m * n // _QUAD) * dtype.itemsize

    def longest_launch(self, info: GpuInfo, sizes: AttentionSizes) -> int:
        """In keys; 0 if not even one tile of them is within the device's loop limit, with nothing unrolled."""
        value_tiles = divide_up(min(sizes.value_width, _MOST_VALUE_COLUMNS) or 1, self.tile_n)
        slices = divide_up(sizes.width or 1, self.tile_k) + value_tiles * self.tile_n // self.tile_k
        fetches = divide_up((self.tile_m + self.tile_n) * self.tile_k // _QUAD, self.group_size)
        # The products with their loads, the values that are not finite, the sums, and the softmax.
        iterations = (slices + 2) * (self.tile_k * (2 * self.thread_m + 2) + 32 * fetches)
        iterations += self.tile_n * (value_tiles * _QUAD * (self.thread_m + 2) + 2)
        iterations += self.thread_m * (2 * _QUAD * value_tiles * (value_tiles + 1) + self.tile_n // _QUAD + 32)
        return max(0, min(_MOST_TILES_IN_A_LAUNCH, info.longest_loop // iterations - 1)) * self.tile_n


# Each with a guess at its share of the device's float32 peak.
TILINGS = {Tiling(64, 64, 4): 0.3, Tiling(32, 32, 4): 0.2, Tiling(4, 64, 1, tile_k=32): 0.05}
_BY_METHOD = {f"{tiling.tile_m}x{tiling.tile_n}": tiling for tiling in TILINGS}


def attention_variants(info: GpuInfo, call: AttentionCall) -> list[Variant]:
    sizes = merged_attention_sizes(call)
    fitting = [
        (method, tiling)
        for method, tiling in _BY_METHOD.items()
        if tiling.group_size <= info.max_workgroup
        and tiling.shared_bytes(call.computed_in) <= info.local_memory_bytes
        and tiling.longest_launch(info, sizes)
    ]
    # Tiles far taller than the queries cannot win, nor can those far shorter where a taller one fits.
    filled = [(method, tiling) for method, tiling in fitting if tiling.tile_m // 2 < sizes.queries] or fitting[-1:]
    suited = [(method, tiling) for method, tiling in filled if sizes.queries <= tiling.tile_m**2] or filled[:1]
    return [
        Variant(method, (("split_keys", split),))
        for method, tiling in suited
        for split in range(1 + (_most_parts(info, call, sizes, tiling) > 1))
    ]


def _most_parts(info: GpuInfo, call: AttentionCall, sizes: AttentionSizes, tiling: Tiling) -> int:
    if call.hides_later_keys:  # a few such queries see only a few keys
        return 1
    groups = most(1, math.prod(sizes.batch) * divide_up(sizes.queries, tiling.tile_m))
    bindable = info.max_binding_bytes // 2 // (_row_length(sizes) * call.computed_in.itemsize)
    return most(1, least(wanted_groups(info) // groups, sizes.keys // _SHORTEST_PART, bindable, _MOST_PARTS))


def _row_length(sizes: AttentionSizes) -> int:
    return round_up(sizes.width + min(sizes.value_width, _MOST_VALUE_COLUMNS) + 2, _QUAD)


def attention_work(info: GpuInfo, call: AttentionCall, variant: Variant) -> tuple[float, int]:
    """Flops at the device's peak, counting the padding of tiles and the compute units left idle; and launches."""
    sizes, tiling = merged_attention_sizes(call), _BY_METHOD[variant.method]
    parts = _most_parts(info, call, sizes, tiling) if variant["split_keys"] else 1
    count, slices = math.prod(sizes.batch), divide_up(sizes.value_width, _MOST_VALUE_COLUMNS)
    padded = AttentionSizes((), round_up(sizes.queries, tiling.tile_m), round_up(sizes.keys, tiling.tile_n), 0, 0)
    depth = slices * round_up(sizes.width, tiling.tile_k) + round_up(sizes.value_width, tiling.tile_n)
    idle = max(1.0, wanted_groups(info) / 2 / max(1, count * parts * divide_up(sizes.queries, tiling.tile_m)))
    launches = 1 + slices * (1 + divide_up(sizes.keys, parts * _MOST_TILES_IN_A_LAUNCH * tiling.tile_n))
    return 2 * count * padded.pairs(call.hides_later_keys and call.causal) * depth * idle / TILINGS[tiling], launches


def plan_attention(plan: Plan, call: AttentionCall, variant: Variant) -> None:
    most_parts = _most_parts(plan.info, call, merged_attention_sizes(call), _BY_METHOD[variant.method])
    plan_in_parts(plan, call, variant.method, most_parts if variant["split_keys"] else 1)


def plan_in_parts(plan: Plan, call: AttentionCall, method: str, parts: int) -> None:
    """With the keys in at most so many parts."""
    q, k, v, *masks, out = plan.operands
    sizes, dtype, tiling = merged_attention_sizes(call), call.computed_in, _BY_METHOD[method]
    if not out.size or not sizes.keys:
        fill(plan, out.dtype.type(0), out)
        return
    if not sizes.width:  # strides would reach past a buffer that holds nothing
        k = k.seen_as(k.shape, (0,) * len(k.shape))
    k, v = (_with_contiguous_rows(plan, x) for x in (k, v))
    masks = [_no_wider_than(plan, dtype, mask) for mask in masks]
    q, k, v, *masks, out = attention_operands(call, [q, k, v, *masks, out])

    keys = least(sizes.keys, call.diagonal + sizes.queries) if call.hides_later_keys else sizes.keys
    part_keys = keys if parts == 1 else round_up(divide_up(keys, parts), tiling.tile_n)
    whole, rest = divmod(keys, part_keys)
    rows = plan.temporary(dtype, (*q.shape[:-1], whole + bool(rest), _row_length(sizes)))
    copy(plan, _with_new_axis(q, -1), rows.part(-1, 0, sizes.width))

    # All over the axes of the scores. Each place begins a row of k, of v or of `rows`.
    scores = (*q.shape[:-1], keys)
    for column in (n * _MOST_VALUE_COLUMNS for n in range(divide_up(sizes.value_width, _MOST_VALUE_COLUMNS))):
        columns = min(_MOST_VALUE_COLUMNS, sizes.value_width - column)
        inputs = [x.seen_as(scores, (*x.strides[:-2], 0, x.strides[-2])) for x in (k, v.part(-1, column, 1))]
        inputs += [mask.part(-1, 0, keys) for mask in masks]
        for first, count, length in ((0, whole, part_keys), (whole, 1, rest)):
            if count and length:
                pieces = [_in_parts(x.part(-1, first * part_keys, count * length), count) for x in inputs]
                batch, (query_stride, part_stride, _) = rows.strides[:-3], rows.strides[-3:]
                target = rows.part(-2, first, count).seen_as(pieces[0].shape, (*batch, part_stride, query_stride, 0))
                _attend(plan, call, tiling, pieces, target, columns)
        _finish(plan, call, rows.part(-1, sizes.width, columns + 2), out.part(-1, column, columns))


def _with_contiguous_rows(plan: Plan, x: Operand) -> Operand:
    return x if x.shape[-1] < 2 or x.strides[-1] == x.dtype.itemsize else dense_copy(plan, x, x.dtype)


def _no_wider_than(plan: Plan, dtype: DType, mask: Operand) -> Operand:
    """A float32 kernel cannot read float64. What the mask repeats is converted once, to keep memory linear."""
    if mask.dtype.itemsize <= dtype.itemsize:
        return mask
    distinct = (size if stride else 1 for size, stride in zip(mask.shape, mask.strides, strict=True))
    return dense_copy(plan, mask.seen_as(distinct, mask.strides), dtype)


def _with_new_axis(x: Operand, before: int) -> Operand:
    return x.seen_as((*x.shape[:before], 1, *x.shape[before:]), (*x.strides[:before], 0, *x.strides[before:]))


def _in_parts(x: Operand, count: int) -> Operand:
    """The parts of the keys become one more axis of the batch."""
    (*batch, queries, keys), (*batch_strides, query_stride, key_stride) = x.shape, x.strides
    length = keys // count
    return x.seen_as((*batch, count, queries, length), (*batch_strides, length * key_stride, query_stride, key_stride))


def _attend(
    plan: Plan, call: AttentionCall, tiling: Tiling, inputs: list[Operand], rows: Operand, columns: int
) -> None:
    sizes: AttentionSizes = call.sizes
    k, v, *masks = inputs
    scale = two_words(computed_bits(scalar_array("attention", call.scale, rows.dtype).flat[0]))
    value_tiles = next(count for count in (1, 2, 4, 8) if columns <= count * tiling.tile_n)
    known = {"VALUE_TILES": value_tiles, "KNOWN_KEYS": DTYPES.index(k.dtype), "KNOWN_VALUES": DTYPES.index(v.dtype)}

    def arguments(starts: Shape) -> tuple[int, ...]:
        diagonal = call.diagonal + starts[2] - starts[3] if call.hides_later_keys else _NO_DIAGONAL
        return sizes.width, columns, *scale, diagonal, int(starts[3] > 0)

    plan.add(
        Task(
            "attention",
            rows.dtype,
            [k, v, masks[0] if masks else None, rows],
            groups=lambda shape: shape[0] * shape[1] * divide_up(shape[2], tiling.tile_m),
            arguments=arguments,
            opcode=len(masks),
            own_axes=2,
            longest_last_axis=tiling.longest_launch(plan.info, sizes),
            constants=tiling.constants | known,
            row_lengths=(sizes.width, columns, 1, sizes.width + columns + 2),
            call=call,
        )
    )


def _finish(plan: Plan, call: AttentionCall, results: Operand, out: Operand) -> None:
    """`results` has the sums, the largest score and the total, for each query and part."""
    columns = out.shape[-1]
    shape = (*out.shape, results.shape[-2])
    inputs = [results.part(-1, *span) for span in ((0, columns), (columns, 1), (columns + 1, 1))]
    plan.add(
        Task(
            "attention_finish",
            results.dtype,
            [
                *(x.with_axis_last(len(shape) - 2).broadcast_to(shape) for x in inputs),
                out.seen_as(shape, (*out.strides, 0)),
            ],
            groups=lambda shape: divide_up(math.prod(shape[:3]), plan.group_size),
            own_axes=1,
            uncut_axes=1,
            leader=3,
            call=call,
        )
    )
