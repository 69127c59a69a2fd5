"""The plan for a matmul and topk together, in which the scores exist only a block at a time.

Besides matmul's paths there is `screened`: a first pass over an int8 sketch of the weights, which native/steps/screen.h
explains, and then `dots` for the few columns that it leaves.
"""

from collections.abc import Iterator

from shunter._backends.cpu.along_axis import ranking
from shunter._backends.cpu.elementwise import reshape_or_copy
from shunter._backends.cpu.matmul import byte_tile_cost, columns_in_l2, matmul_variants, multiplier, task_blocks
from shunter._backends.cpu.panels import SKETCHED, PanelForm
from shunter._backends.cpu.steps import PlanWriter, StepKind
from shunter._backends.cpu.target import Target
from shunter._backends.interface import Variant
from shunter._backends.planning import MatmulOperands, divide_up, round_up
from shunter._dtypes import FLOAT32, INT8
from shunter._layout import Layout, dense
from shunter._ops.base import Call
from shunter._ops.fused import last_two_swapped

SCREENED = "screened"
_FEWEST_ROWS, _MOST_ROWS = 4, 192  # of a task
_MOST_SCORES = 1 << 16
_LONGEST_BLOCK = 1920  # whole tiles of several panels, on every instruction set
_TASKS_FOR_EACH_THREAD = 4
_FEWEST_COLUMNS_FOR_EACH_KEPT, _AMPLE_COLUMNS_FOR_EACH_KEPT = 64, 1024
_SCREENED_DEPTHS = range(16, 4097)
_PASSING_FOR_EACH_KEPT = 4  # on normally distributed data
_OPS_FOR_ONE_THAT_PASSES = 1000  # besides its terms


def search_variants(target: Target, call: Call, reused: bool) -> Iterator[Variant]:
    """Without a thread count."""
    yield from (each for each in matmul_variants(target, call.core, reused) if not each.method.endswith("-transposed"))
    problem = MatmulOperands.of(call.core)
    count, m, n, depth = problem.sizes
    is_table = count == 1 and problem.b.strides[-2] == problem.b.dtype.itemsize and depth in _SCREENED_DEPTHS
    ranks_products = call.computed_in == FLOAT32 and not call.details["program"]
    if reused and is_table and ranks_products and m and 0 < _FEWEST_COLUMNS_FOR_EACH_KEPT * _kept(call) <= n:
        yield Variant(SCREENED, packs=True, has_core=False)


def screened_work(target: Target, call: Call) -> tuple[float, float]:
    """Vector operations and bytes moved."""
    _, m, n, depth = MatmulOperands.of(call.core).sizes
    lanes = target.isa.lanes(FLOAT32)
    first_pass = ((m + 0.5) * depth * byte_tile_cost(target, SKETCHED) + 3 * m) * divide_up(n, lanes)
    passing = m * _PASSING_FOR_EACH_KEPT * _kept(call) * _division(target.threads, call)[1]
    ops = first_pass + passing * (_OPS_FOR_ONE_THAT_PASSES + 2 * depth / lanes)
    return ops, _sketch_form(target, call).size + min(n, passing) * depth * call.inputs[1].dtype.itemsize


def _kept(call: Call) -> int:
    return int(call.details["topk"].details["k"])


def _division(threads: int, call: Call) -> tuple[int, int]:
    """How many parts of the rows, and of the columns. Each of the latter starts its shortlists afresh."""
    count, m, n, _ = MatmulOperands.of(call.core).sizes
    down, repaying = divide_up(m, _MOST_ROWS), n // (_AMPLE_COLUMNS_FOR_EACH_KEPT * _kept(call))
    if threads == 1:
        return down, 1
    if count == 1 and (down > 1 or repaying < threads) and m >= _FEWEST_ROWS * threads:
        down = round_up(down, threads)
    needed = divide_up(threads, count * down)
    across = min(_TASKS_FOR_EACH_THREAD * needed, round_up(max(1, repaying), needed))
    return down, max(1, min(across, n // (_FEWEST_COLUMNS_FOR_EACH_KEPT * _kept(call))))


def _sketch_form(target: Target, call: Call) -> PanelForm:
    b, width = MatmulOperands.of(call.core).b, target.isa.panel_width(FLOAT32)
    depth = round_up(b.shape[-2], SKETCHED.terms)
    return PanelForm(b.dtype, b.shape[-2:], b.strides[-2:], SKETCHED, width, depth, is_sketch=True)


def sketch_layout(target: Target, call: Call) -> Layout:
    return dense(INT8, (_sketch_form(target, call).size,))


def plan_sketching(target: Target, call: Call) -> tuple[PlanWriter, PanelForm]:
    """The plan that sketches b, and the form that it makes."""
    form, plan = (
        _sketch_form(target, call),
        PlanWriter(target, target.threads, (call.inputs[1], sketch_layout(target, call))),
    )
    (depth, n), (b, sketch) = form.shape, plan.operands
    b = b.seen_as(form.shape, form.strides)
    plan.add(StepKind.SKETCH, plan.threads_for(sketch.size // 16), n, form.room, depth, b, sketch)
    return plan, form


def plan_search(plan: PlanWriter, call: Call, variant: Variant) -> None:
    topk, (_, _, *extras, values, indices) = call.details["topk"], plan.operands
    problem, k = MatmulOperands.of(call.core), _kept(call)
    _, m, n, terms = problem.sizes
    is_screened, screens = variant.method == SCREENED, []
    if is_screened:
        variant = Variant("dots")
        screens.append((problem.a, problem.b, extras.pop(), _sketch_form(plan.target, call).room))
    masks = [
        reshape_or_copy(plan, extras.pop().broadcast_to(call.details["shape"]), problem.c.shape)
        for _ in topk.inputs[1:]
    ]

    _, columns, depth = task_blocks(PlanWriter(plan.target, 1, ()), call.core, problem, variant)
    down, parts = _division(plan.threads, call)
    rows = divide_up(m, down)
    width = plan.target.isa.panel_width(call.computed_in)
    if is_screened:  # one tile's rows read each block only once
        columns = columns_in_l2(plan.target, 2 * terms, width) if rows > plan.target.isa.tile_rows else _LONGEST_BLOCK
    columns = min(columns, min(_LONGEST_BLOCK, _MOST_SCORES // rows) // width * width)
    part_columns = round_up(divide_up(n, parts), width)
    fields = multiplier(plan, call, variant, problem, (rows, min(columns, part_columns), depth), extras)

    shape = (*problem.c.shape[:-1], k)
    if call.details["transposed"]:
        swap = last_two_swapped(range(len(shape)))
        values, indices = (x.densely(last_two_swapped(shape)).permuted(swap) for x in (values, indices))
    else:
        values, indices = values.densely(shape), indices.densely(shape)
    order = ranking(topk, [topk.details["largest"]] * 2, n, k)
    plan.add(StepKind.SEARCH, plan.threads, fields, order, part_columns, indices, values, masks, screens)
