"""Checks, for one call, the sizes that a traced function relied on."""

from collections.abc import Mapping, Sequence

from shunter._errors import ShapeError, ShunterError
from shunter._graph import Graph, Literal, Ref, step_text
from shunter._graph.inference import operand_types, result_types
from shunter._graph.sizes import Size, TensorType, filled_in
from shunter._layout import Layout


def check_assumptions(graph: Graph, layouts: Sequence[Layout], input_sizes: Mapping[Size, int]) -> None:
    """`layouts` are the inputs' and then the refs'. A name that no input has takes the first size that it is given."""
    if not graph.assumptions:
        return
    types, sizes = _types_in_this_call(graph, layouts, input_sizes), dict(input_sizes)
    for tensor, axis, size in graph.assumptions:
        own = types[tensor].shape[axis]
        assert isinstance(own, int)
        wanted = sizes.setdefault(size, own) if isinstance(size, Size) else size
        if own != wanted:
            named = f"{size} = " if size in input_sizes else ""
            raise ShapeError(
                f"axis {axis} of {tensor!r} is {own} in this call, but the function was traced as if it were "
                f"{named}{wanted}; to run such shapes, compile it without inputs, which traces each shape"
            )


def _types_in_this_call(
    graph: Graph, layouts: Sequence[Layout], sizes: Mapping[Size, int]
) -> dict[str | Ref, TensorType]:
    sources: list[str | Ref] = [*graph.inputs, *map(Ref, graph.refs)]
    types = {name: TensorType(x.dtype, x.shape) for name, x in zip(sources, layouts, strict=True)}

    def type_of(x: str | Ref | Literal) -> TensorType:
        return TensorType(x.array.dtype, x.array.shape) if isinstance(x, Literal) else types[x]

    for number, step in graph.live_steps(each.tensor for each in graph.assumptions):
        operands = operand_types(step.op, step.arguments, type_of)
        try:
            results, _ = result_types(step.op, operands, filled_in(step.options, sizes))
        except ShunterError as error:
            raise type(error)(f"{step_text(number, step.op.name, step.out)}: {error}") from None
        types.update(zip(step.out, results, strict=True))
    return types
