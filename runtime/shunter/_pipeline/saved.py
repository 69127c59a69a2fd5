"""A pipeline's two stored forms: JSON, and a safetensors file that has its weights too."""

from collections.abc import Iterator, Mapping

from shunter._dtypes import Array
from shunter._errors import FormatError
from shunter._formats import Document, JsonValue, write
from shunter._formats.arrays import Bytes
from shunter._graph import LARGEST_INLINE_BYTES, Graph, Literal, with_nested
from shunter._graph.json_form import write_graph

GRAPH_KEY = "shunter.pipeline"


def saved_pieces(graph: Graph, refs: Mapping[str, Array]) -> Iterator[Bytes]:
    weights = dict(refs)
    # Large constants go with the weights, since metadata is text and is limited in size.
    stored: dict[Literal, str] = {}
    for x in (x for step in with_nested(graph.steps) for x in step.arguments if isinstance(x, Literal)):
        if x.array.nbytes > LARGEST_INLINE_BYTES:
            name = f"constant.{len(stored)}"
            while name in weights:
                name += "_"
            stored[x], weights[name] = name, x.array
    return iter(write(weights, "safetensors", metadata={GRAPH_KEY: write_graph(graph, {}, stored)}))


def split_saved(document: Document) -> tuple[JsonValue, dict[str, Array]]:
    """The graph's JSON, and the weights that came with it."""
    if isinstance(document.value, JsonValue):
        return document.value, {}
    if isinstance(document.value, dict) and GRAPH_KEY in document.metadata:
        return JsonValue.parse(document.metadata[GRAPH_KEY].encode()), document.value
    raise FormatError("this is not a pipeline, which is a JSON object or a safetensors file that a pipeline saved")
