"""Sentences for a pipeline's `explain`: which fast paths its plan does not take and why, and what it keeps."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from shunter._backends.cpu.simd import SimdBackend, screening_obstacle
from shunter._execution.plan import PlacedPlan, Sizes
from shunter._execution.planner import Task, steps_text
from shunter._execution.plans import Plans
from shunter._native import Handle, Reuse
from shunter._ops.along_axis import TopKCall
from shunter._ops.elementwise import ElementwiseCall
from shunter._ops.fused import MAP, SearchCall
from shunter._ops.matmul import MATMUL
from shunter._ops.quantized import QUANTIZED_MATMUL
from shunter._scheduling import Node, Schedule
from shunter._scheduling.fusion import LARGEST_K

_MOST_NODES_BETWEEN = 4  # with more, a topk is not taken for a search of the product


def fast_path_notes(plans: Plans, plan: PlacedPlan, tensors: list[Handle], sizes: Sizes = ()) -> list[str]:
    """`plan` is what `plans.find_placed` gives for these tensors and sizes. Each sentence begins with its steps."""
    schedule = plan.schedule
    given = dict(enumerate(tensors)) | dict(zip(schedule.held, plan.held(tensors), strict=True))
    notes = list(_on_derived_values(plans, tensors, sizes or plans.default_sizes))
    for task in plan.arrangement.tasks:
        node = task.node
        if isinstance(node.call, SearchCall):
            if reason := _why_not_screened(plans, task, node.call, given.get(node.inputs[1].buffer)):
                notes.append(f"{steps_text(node)}: the search is not screened, because {reason}")
        elif isinstance(node.call, TopKCall) and (path := _path_from_a_product(schedule, node)):
            reason = _why_not_fused(schedule, path, node.call)
            notes.append(f"{steps_text(node)}: topk is not fused with its product, or screened, because {reason}")
    return notes


def _on_derived_values(plans: Plans, tensors: list[Handle], sizes: Sizes) -> Iterator[str]:
    if derived := plans.derived(tensors, sizes):
        obstacle = derived.obstacle(tensors)
        state = f"but at every run, because {obstacle}" if obstacle else "and kept until they change"
        for steps in dict.fromkeys(steps_text(recipe.nodes[-1]) for recipe in derived.recipes):
            yield f"{steps}: computed from resident tensors alone, {state}"


def _why_not_screened(plans: Plans, task: Task, call: SearchCall, table: Handle | None) -> str | None:
    choice, engine = task.binding.choice, plans.engine
    backend = choice.winner.backend
    if choice.winner.variant.is_screened:
        return None
    if not isinstance(backend, SimdBackend):
        return f"it runs on {backend.name}, and only the CPU's own kernels screen"
    if obstacle := screening_obstacle(call):
        return obstacle
    if engine.options.deterministic:
        return "the runtime is deterministic"
    if table is None:
        return "its table is computed at every run"
    if table._storage.shared:
        return "others can write the table's memory unseen; copy it in with rt.tensor"
    if table._storage.never_packs:
        return "the table is a model's own weights, which are held only once"
    if table._storage.uses < 0:
        return "memory_limit leaves no room for the table's sketch"
    if table._storage.reuse is Reuse.FRESH:
        return "the table has not been searched since it was written; a sketch is made once it is reused"
    rivals = [each.entrant for each in task.binding.field.contenders if each.variant.is_screened]
    trials = [choice.results[entrant] for entrant in rivals if entrant in choice.results]
    if trials and all(trial.rejected for trial in trials):
        return "it gave a wrong answer in a trial"
    evidence = "by its trial" if trials else "by its estimate"
    return f"{evidence} it is no faster than {choice.winner.variant.name}"


def _path_from_a_product(schedule: Schedule, topk: Node) -> list[Node] | None:
    """The nodes that the scores come through, from the product to the topk."""
    producers = {buffer: node for node in schedule.nodes for buffer in node.outputs}
    paths = [[producers[x.buffer], topk] for x in topk.inputs[:1] if x.buffer in producers]
    for _ in range(_MOST_NODES_BETWEEN + 1):
        for path in paths:
            if path[0].call.core.op in (MATMUL, QUANTIZED_MATMUL) and not isinstance(path[0].call, SearchCall):
                return path
        earlier = {
            producers[x.buffer]: path
            for path in paths
            for x in path[0].inputs
            if x.buffer in producers and x.layout.size >= path[0].call.outputs[0].size
        }
        paths = [[node, *path] for node, path in earlier.items()]
    return None


def _why_not_fused(schedule: Schedule, path: Sequence[Node], call: TopKCall) -> str:
    product, *between, _ = path
    computed_in, result = product.call.computed_in, product.call.outputs[0]
    if product.call.core.op is not MATMUL:
        return "the table is quantized"
    for node in between:
        if node.call.op is not MAP and not isinstance(node.call, ElementwiseCall):
            return f"{node.call.label} ({steps_text(node)}) stands between them, and is not elementwise"
    for node, following in pairwise(path):
        if any(x.buffer in node.outputs for x in schedule.outputs):
            return f"the scores of {steps_text(node)} are an output too"
        for reader in schedule.nodes:
            if reader is not following and any(x.buffer in node.outputs for x in reader.operands):
                return f"{reader.call.label} ({steps_text(reader)}) reads the scores too"
    if result.dtype != computed_in:
        return f"the product is rounded to {result.dtype}; give matmul dtype={computed_in}"
    if (dtype := call.inputs[0].dtype) != computed_in:
        return f"the scores become {dtype} after a product in {computed_in}; convert the other operands with astype"
    if call.k > LARGEST_K:
        return f"k is above {LARGEST_K:,}"
    if len({node.backend for node in path}) > 1:
        return "their steps name different backends"
    for node, following in pairwise(path):
        if any(x.buffer in node.outputs and x != node.results[0] for x in following.inputs):
            return f"{following.call.label} ({steps_text(following)}) reads a slice or another view of the scores"
    if call.inputs[0].size != result.size:
        return "the scores are broadcast to a larger shape"
    if not between and call.axes != (result.rank - 1,):
        return "it is not along the last axis of a batch of products"
    if any(node.target for node in schedule.nodes):
        return "the pipeline writes to a tensor that they may read"
    if not between:
        return "there is nothing to search"
    return "the ops between them read a second product or over 4 other results, or are too many for one kernel"
