"""shunter run."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from shunter.serving import (
    OPS,
    ArgumentError,
    CsvOptions,
    FormatError,
    JsonValue,
    Op,
    Operand,
    Runtime,
    Tensor,
    TextTensor,
    find_op,
    memory_limit,
    named_arrays,
    operand_names,
    parse_arguments,
    parse_input_dtype,
    prepare,
)
from shunter_service.cli.files import check_output, read_file, write_results
from shunter_service.cli.flags import OP_FLAGS, READING_FLAGS, flags_of, spelling, with_flags, with_runtime_flags
from shunter_service.cli.output import note


@with_runtime_flags
@with_flags("reading", READING_FLAGS)
@with_flags("op_options", OP_FLAGS)
def run(
    *,
    what: Annotated[
        str,
        typer.Argument(
            metavar="OP|PIPELINE", help="One of the ops below, an ONNX model, or a pipeline's JSON or saved file."
        ),
    ],
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILE...",
            help="An op's tensors, in order; a pipeline's inputs and refs, as NAME=FILE. - is standard input.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="Where to save the result; the extension gives the format.")
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Say where the work runs and why, on stderr.")] = False,
    size: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="Sets a size that the pipeline declares; it may repeat.")
    ] = None,
    op_options: dict[str, Any],
    reading: dict[str, Any],
    runtime_options: dict[str, Any],
) -> None:
    """Run an op or a pipeline on files, and print the result as CSV or save it."""
    op = None if _is_path(what) else find_op(what)
    _check_options(what, op, op_options)
    sizes = {name: value for name, _, value in (word.partition("=") for word in size or ())}
    if size and (op or len(sizes) < len(size)):
        raise ArgumentError("--size is for a pipeline, and sets each of its sizes once")
    input_dtype = parse_input_dtype(reading.pop("input_dtype", None))
    csv = CsvOptions.parse(**reading)
    with Runtime(**runtime_options) as runtime:
        if op:
            check_output(op.name, op.results, output)
            tensors = _run_op(runtime, op, op_options, files or [], explain, csv, input_dtype)
        else:
            from shunter_service.cli.run_pipeline import run_pipeline  # An op need not wait for the planner's imports.

            tensors = run_pipeline(runtime, what, files or [], output, explain, csv, input_dtype, sizes)
        results = {name: tensor.numpy() for name, tensor in tensors.items()}
    write_results(results, output)


def _is_path(word: str) -> bool:
    return word not in OPS and (word == "-" or "." in word or "/" in word or os.path.lexists(word))


def _check_options(what: str, op: Op | None, options: Mapping[str, Any]) -> None:
    own = flags_of(op) if op else []
    for name in options:
        if name not in own:
            takes = ", ".join(map(spelling, own)) or ("no options" if op else "no options, but --size NAME=N")
            raise ArgumentError(f"{what}: {spelling(name)} is not one of its options; it takes {takes}")


def _run_op(
    runtime: Runtime,
    op: Op,
    options: Mapping[str, Any],
    files: list[str],
    explain: bool,
    csv: CsvOptions,
    input_dtype: object,
) -> dict[str, Tensor]:
    given = dict(options)
    given |= {name: _number(name, text) for name, text in options.items() if name in operand_names(op)}
    free = [name for name in operand_names(op) if name not in given]
    for name, operand in _read_operands(op, free, files, csv, memory_limit(runtime)):
        if op.variadic and name in op.operands:
            given.setdefault(name, []).append(operand)
        elif given.setdefault(name, operand) is not operand:
            raise ArgumentError(f"{op.name}: {name} is given twice")
    arguments = parse_arguments(runtime, op, given, input_dtype)
    call = prepare(runtime, op, arguments)
    if explain:
        note(str(runtime.explain(op.name, **arguments)))
    return call.run().results


def _number(name: str, text: str) -> TextTensor:
    try:
        return JsonValue.parse(text.encode(errors="replace")).to_tensor()
    except FormatError:
        raise ArgumentError(f"{spelling(name)} must be a number as JSON writes it, not {text!r:.80}") from None


def _read_operands(
    op: Op, free: list[str], files: list[str], csv: CsvOptions, max_bytes: int
) -> Iterator[tuple[str, Operand]]:
    """Each file is the next `free` operand, except that a file of several arrays gives them by name."""
    for path in files:
        value = read_file(path, csv, max_bytes)
        if isinstance(value, dict) and len(value) != 1:
            yield from named_arrays(op, value)
            free = [name for name in free if op.variadic or name not in value]
        elif free:
            name = free[0] if op.variadic else free.pop(0)
            yield name, next(iter(value.values())) if isinstance(value, dict) else value
        else:
            takes = ", ".join(operand_names(op)) or "no tensors"
            raise ArgumentError(f"{op.name}: takes {takes}, so {path} is one file too many")
