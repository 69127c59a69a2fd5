"""Plans for matmul: which kernel, what tiles, and whether k is split to fill the device."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from shunter._backends.gpu.chain import Chain, map_chain
from shunter._backends.gpu.device import GpuInfo
from shunter._backends.gpu.elementwise import copy, fill
from shunter._backends.gpu.folds import fold_last_axis
from shunter._backends.gpu.plan import Plan, Task
from shunter._backends.interface import Variant
from shunter._backends.planning import MatmulOperands, Operand, divide_up, round_up
from shunter._dtypes import DTYPES, FLOAT16, FLOAT32, INT8, DType
from shunter._ops.base import Call
from shunter._ops.folds import Fold
from shunter._ops.fused import GroupCall, last_two_swapped
from shunter._ops.matmul import MatmulCall
from shunter._sizes.recording import least, most

_FEW = 8
_SHORTEST_PART = 256  # of a split k
_GROUPS_FOR_EACH_UNIT = 4  # what it takes to hide a compute unit's latencies
_USUAL_UNITS = 32
_TAKEN_IN_RUNS = ({FLOAT32}, {FLOAT16}, {FLOAT16, FLOAT32}, {INT8})  # by matvec, in builds for those very dtypes
_LOOP_ITERATIONS_FOR_EACH_K = 128  # at most, if nothing is unrolled

# Plans a product. A chain, whose first operand is the product in the group's shape, is then applied in place.
Multiplier = Callable[[Plan, MatmulOperands, Chain | None], None]


@dataclass(frozen=True, slots=True)
class Tiling:
    """A kernel with the interface of shaders/common/product.h, whose groups each make a tile of the result."""

    kernel: str
    constants: tuple[tuple[str, int], ...]  # with GROUP, TILE_M and TILE_N
    shared_bytes: int
    efficiency: float  # a guess at its share of the device's float32 peak

    def fits(self, info: GpuInfo) -> bool:
        return dict(self.constants)["GROUP"] <= info.max_workgroup and self.shared_bytes <= info.local_memory_bytes


def portable_tilings(dtype: DType) -> Iterator[Tiling]:
    for tile, depth, thread, efficiency in ((128, 8, 8, 0.5), (64, 16, 4, 0.35), (32, 16, 4, 0.2)):
        constants = {"GROUP": (tile // thread) ** 2, "TILE_M": tile, "TILE_N": tile, "TILE_K": depth}
        constants |= {"THREAD_M": thread, "THREAD_N": thread}
        yield Tiling("matmul", tuple(constants.items()), 2 * depth * (tile + 1) * dtype.itemsize, efficiency)


def _matvec_tiling(group_size: int, problem: MatmulOperands, call: MatmulCall) -> Tiling:
    """shaders/common/matvec.kernel says what the constants mean."""
    a, b, m = problem.a, problem.b, problem.sizes[1]
    rows = 1 if m <= 1 else 2 if m <= 2 else 4 if m <= 4 else _FEW
    along_k, itemsize = bool(b.strides[-2] == b.dtype.itemsize), call.computed_in.itemsize
    if {a.dtype, b.dtype} not in _TAKEN_IN_RUNS or itemsize > 4:
        run, thread_n = 1, 1
    elif along_k:  # The more rows, the more columns should share each load of them.
        run, thread_n = 4 if b.dtype == FLOAT32 else 8, 2 if rows <= 2 else 4
    else:  # Eight rows of eight sums would leave room for few threads.
        run = thread_n = 4 if b.dtype == FLOAT32 or rows == _FEW else 8
    columns = min(8 * thread_n if along_k or run > 1 else 32, group_size)
    constants = {"GROUP": group_size, "TILE_M": rows, "TILE_N": columns, "THREAD_N": thread_n}
    constants |= {"ALONG_K": int(along_k), "RUN": run}
    return Tiling("matvec", tuple(constants.items()), thread_n * group_size * itemsize, 0.2)


def matmul_variants(
    info: GpuInfo, group_size: int, call: MatmulCall, tilings: Iterable[Tiling]
) -> Iterator[tuple[Variant, float]]:
    """Each with its efficiency. `tilings` are for matrices; a few rows or columns get matvec as well."""
    problem = MatmulOperands.of(call)
    count, m, n, k = problem.sizes
    offered = [(tiling, False) for tiling in tilings]
    if min(m, n) <= _FEW:
        offered.append((_matvec_tiling(group_size, problem if m <= n else problem.transposed(), call), m > n))
    for tiling, transposed in offered:
        if tiling.fits(info):
            method, settings = (
                tiling.kernel + "-transposed" * transposed,
                tuple((name.lower(), v) for name, v in tiling.constants),
            )
            whole, split = (Variant(method, (*settings, ("split_k", split))) for split in (0, 1))
            yield whole, tiling.efficiency
            if count == 1 and _parts(info, split, (n, m, k) if transposed else (m, n, k)) > 1:
                yield split, tiling.efficiency


def _tiles(variant: Variant, m: int, n: int) -> int:
    return divide_up(m, variant["tile_m"]) * divide_up(n, variant["tile_n"])


def wanted_groups(info: GpuInfo) -> int:
    return (info.compute_units or _USUAL_UNITS) * _GROUPS_FOR_EACH_UNIT


def _parts(info: GpuInfo, variant: Variant, sizes: tuple[int, int, int]) -> int:
    m, n, k = sizes
    return most(
        1, least(wanted_groups(info) // most(1, _tiles(variant, m, n)), k // _SHORTEST_PART) * variant["split_k"]
    )


def matmul_work(info: GpuInfo, call: MatmulCall, variant: Variant) -> tuple[float, int]:
    """Flops, counting the padding of tiles and the compute units left idle; and launches."""
    count, m, n, k = MatmulOperands.of(call).sizes
    if variant.method.endswith("-transposed"):
        m, n = n, m
    tiles, parts = max(1, count * _tiles(variant, m, n)), _parts(info, variant, (m, n, k))
    idle = max(1.0, wanted_groups(info) / 2 / (tiles * parts))
    return 2 * tiles * variant["tile_m"] * variant["tile_n"] * k * idle, 1 + (parts > 1)


def has_epilogue(variant: Variant) -> bool:
    """Whether its kernel writes the whole product, and can then run a program on it."""
    return variant.method.partition("-")[0] in ("matmul", "matvec", "sgemm") and not variant["split_k"]


def plan_matmul(plan: Plan, call: Call, multiply: Multiplier) -> None:
    """Of a matmul alone, or with elementwise ops."""
    _, _, *extras, out = plan.operands
    if call.core.flops:
        multiply(
            plan,
            MatmulOperands.of(call.core, out),
            Chain.of(call, [out, *extras]) if isinstance(call, GroupCall) else None,
        )
    else:
        fill(plan, out.dtype.type(0), out)


def multiply_in_tiles(variant: Variant, dtype: DType, plan: Plan, problem: MatmulOperands, chain: Chain | None) -> None:
    kernel, _, transposed = variant.method.partition("-")
    chain = chain if chain and chain.program else None
    epilogue = _as_epilogue(chain, problem.c) if chain and has_epilogue(variant) else None
    if transposed:
        swap = last_two_swapped(range(len(problem.c.shape)))
        problem, epilogue = problem.transposed(), epilogue and epilogue.viewed(lambda x: x.permuted(swap))
    count, m, n, k = problem.sizes
    if count == 1 and (parts := _parts(plan.info, variant, (m, n, k))) > 1:
        _multiply_in_parts(plan, kernel, variant, problem, dtype, parts)
    else:
        c = problem.c if problem.c.dtype == dtype else plan.temporary(dtype, problem.c.shape)
        multiply_once(plan, kernel, _constants(variant), problem.a, problem.b, c, epilogue)
        if c is not problem.c:
            copy(plan, c, problem.c)
    if chain and not epilogue:
        map_chain(plan, chain, chain.operands[0])


def _as_epilogue(chain: Chain, c: Operand) -> Chain | None:
    """The chain over c's axes, if one kernel of c's dtype can run it."""
    operands = tuple(filter(None, (x.reshaped(c.shape) for x in chain.operands)))
    possible = chain.fits and len(operands) == len(chain.operands) and chain.computed_in(c.dtype) == c.dtype
    return Chain(operands, chain.program) if possible else None


def _multiply_in_parts(
    plan: Plan, kernel: str, variant: Variant, problem: MatmulOperands, dtype: DType, parts: int
) -> None:
    a, b, out, (_, m, n, k) = problem.a, problem.b, problem.c, problem.sizes
    # The parts of k are a batch, whose results are then summed.
    depth = round_up(divide_up(k, parts), 64)
    whole, rest = divmod(k, depth)
    partials = plan.temporary(dtype, (whole + bool(rest), m, n))
    for first, size, length in ((0, whole, depth), (whole, 1, rest)):
        if size and length:
            a_parts = a.part(1, first * depth, length).seen_as((size, m, length), (depth * a.strides[1], *a.strides))
            b_parts = b.part(0, first * depth, length).seen_as((size, length, n), (depth * b.strides[0], *b.strides))
            multiply_once(plan, kernel, _constants(variant), a_parts, b_parts, partials.part(0, first, size))
    fold_last_axis(plan, Fold.SUM, partials.with_axis_last(0), dtype, out.seen_as((m, n, 1), (*out.strides, 0)))


def _constants(variant: Variant) -> dict[str, int]:
    return {name.upper(): value for name, value in variant.settings if name != "split_k"}


def multiply_once(
    plan: Plan,
    kernel: str,
    constants: Mapping[str, int],
    a: Operand,
    b: Operand,
    c: Operand,
    epilogue: Chain | None = None,
) -> None:
    """c has the dtype that the product is computed in."""
    shape, tile_m, tile_n = (*c.shape, a.shape[-1]), constants["TILE_M"], constants["TILE_N"]
    epilogue = epilogue and epilogue.viewed(lambda x: x.seen_as(shape, (*x.strides, 0)))
    if constants.get("RUN", 1) > 1:
        constants = {**constants, "KNOWN_A": DTYPES.index(a.dtype), "KNOWN_B": DTYPES.index(b.dtype)}
    operands = [
        a.seen_as(shape, (*a.strides[:-1], 0, a.strides[-1])),
        b.seen_as(shape, (*b.strides[:-2], 0, b.strides[-1], b.strides[-2])),
        epilogue.status(plan, shape) if epilogue else None,
        c.seen_as(shape, (*c.strides, 0)),
    ]
    plan.add(
        Task(
            kernel,
            c.dtype,
            operands,
            groups=lambda piece: piece[0] * divide_up(piece[1], tile_m) * divide_up(piece[2], tile_n),
            arguments=lambda starts: (int(starts[3] > 0), least(shape[-1] - starts[3], 2**31 - 1)),
            own_axes=3,
            longest_last_axis=plan.info.longest_loop // _LOOP_ITERATIONS_FOR_EACH_K + 1,
            constants=constants,
            fusion=epilogue.fusion(c.dtype) if epilogue else None,
        )
    )
