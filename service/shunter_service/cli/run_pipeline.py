"""shunter run, given a pipeline."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from shunter.serving import (
    ArgumentError,
    Array,
    CsvOptions,
    Graph,
    Linked,
    Operand,
    PlanText,
    PreparedRun,
    Runtime,
    Tensor,
    duration_text,
    is_name,
    link_file,
    memory_limit,
    named_inputs,
    parse_inputs,
    suggest,
)
from shunter_service.cli.files import check_output, read_bytes, read_file
from shunter_service.cli.output import note, showing_progress


def run_pipeline(
    runtime: Runtime,
    path: str,
    words: list[str],
    output: Path | None,
    explain: bool,
    csv: CsvOptions,
    input_dtype: object,
    sizes: Mapping[str, str],
) -> dict[str, Tensor]:
    linked, files = read_pipeline(runtime, path, words, csv, input_dtype)
    graph = linked.plans.graph
    check_output(path, list(graph.outputs), output)
    run = PreparedRun(
        runtime, linked.with_sizes(sizes), parse_inputs(runtime, graph, files.inputs_of(graph), input_dtype)
    )
    if explain:
        note(PlanText.of(run.explain()))
    outcome = run.run()
    if explain:
        note(f"this run took {duration_text(outcome.seconds)}")
    return outcome.results


def read_pipeline(
    runtime: Runtime, path: str, words: list[str], csv: CsvOptions, input_dtype: object
) -> tuple[Linked, "_Files"]:
    limit, files = memory_limit(runtime), _Files(words, csv, memory_limit(runtime))
    with showing_progress():
        tensors = {**files.archived, **files.named}
        return link_file(runtime, path, partial(read_bytes, path, limit), tensors, input_dtype), files


class _Files:
    """The tensors of the words NAME=FILE, of npz and safetensors files, and of other files, which have no name."""

    def __init__(self, words: list[str], csv: CsvOptions, max_bytes: int) -> None:
        self.named: dict[str, Operand] = {}
        self.archived: dict[str, Array] = {}
        self._unnamed: list[tuple[str, Operand]] = []
        for word in words:
            name, equals, path = word.partition("=")
            if not equals or not is_name(name) or os.path.lexists(word):
                name, path = "", word
            elif not path:
                raise ArgumentError(f"{word} names no file; write {name}=FILE")
            value = read_file(path, csv, max_bytes)
            if name:
                self._check_new(name, self.named)
                self.named[name] = _only_tensor(name, path, value)
            elif isinstance(value, dict):
                for name in value:
                    self._check_new(name, self.archived)
                self.archived |= value
            else:
                self._unnamed.append((path, value))

    @staticmethod
    def _check_new(name: str, given: Mapping[str, object]) -> None:
        if name in given:
            raise ArgumentError(f"{name!r:.80} is given twice")

    def inputs_of(self, graph: Graph) -> dict[str, Operand]:
        known = {*graph.inputs, *graph.refs}
        for name in self.named.keys() - known:
            hint = suggest(name, known) if known else "it has none"
            raise ArgumentError(f"the pipeline has no input or ref {name!r}; {hint:.300}")
        given = {**dict(named_inputs(graph, self.archived)), **self.named}
        if unused := sorted(given.keys() - known):
            note(f"skipped what the pipeline does not use: {unused!r:.300}")
        free = [name for name in graph.inputs if name not in given]
        if len(self._unnamed) > len(free):
            takes = ", ".join(graph.inputs) or "no inputs"
            raise ArgumentError(f"the pipeline takes {takes}, so {self._unnamed[len(free)][0]} is one file too many")
        given |= zip(free, (value for _, value in self._unnamed), strict=False)
        return {name: given[name] for name in graph.inputs if name in given}


def _only_tensor(name: str, path: str, value: Operand | dict[str, Array]) -> Operand:
    if not isinstance(value, dict):
        return value
    if name not in value and len(value) != 1:
        raise ArgumentError(f"{path} holds {len(value)} tensors, and none is named {name!r}")
    return value[name] if name in value else next(iter(value.values()))
