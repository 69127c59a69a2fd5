"""The steps that make a spread result, as the pipeline that one shard runs."""

from collections.abc import Mapping
from dataclasses import replace

from shunter._graph import Argument, Graph, Ref, Step
from shunter._graph.axes import Key, keywords_for_part
from shunter._graph.json_form import write_graph
from shunter._graph.types import TensorType
from shunter._layout import Layout
from shunter.serving.sharding import OnShards, PartOperand, ShardStep

_SHARD = Ref("shard")


def sent_operands(stage: OnShards) -> list[PartOperand]:
    """The pipeline's inputs."""
    operands = (x for each in stage.spread.steps for x in each.operands)
    return list(dict.fromkeys(x for x in operands if isinstance(x, PartOperand) and not x.is_spread))


def shard_graph(stage: OnShards, layouts: Mapping[Key, Layout], rows: int) -> str:
    inputs: dict[str, TensorType] = {}
    names: dict[PartOperand | Key, str] = {}
    for x in sent_operands(stage):
        shape = tuple(rows if axis == x.axis else size for axis, size in enumerate(layouts[x.key].shape))
        names[x] = f"input{len(names)}"
        inputs[names[x]] = TensorType(layouts[x.key].dtype, shape)
    for name in (name for each in stage.spread.steps for name in each.step.out):
        names[name] = f"result{len(names)}"

    steps = [_for_a_shard(each, names, rows) for each in stage.spread.steps]
    if stage.merge == "topk":
        steps[-1] = replace(steps[-1], keywords={**steps[-1].keywords, "k": min(rows, steps[-1].keywords["k"])})
    # The JSON has only the outputs' names.
    outputs = {names[name]: TensorType(layouts[name].dtype, ()) for name in stage.out}
    return write_graph(Graph(inputs, (_SHARD.name,), tuple(steps), outputs), {})


def _for_a_shard(each: ShardStep, names: Mapping[PartOperand | Key, str], rows: int) -> Step:
    def argument(x: PartOperand | bool | int | float) -> Argument:
        if not isinstance(x, PartOperand):
            return x
        return names.get(x.key, _SHARD) if x.is_spread else names[x]

    step = each.step
    operand_names = step.op.operand_names(len(each.operands), step.options)
    keywords = keywords_for_part(step, each.cut, rows)
    keywords.update(zip(operand_names, map(argument, each.operands), strict=True))
    return replace(step, keywords=keywords, out=tuple(names[name] for name in step.out))
