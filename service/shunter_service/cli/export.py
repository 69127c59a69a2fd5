"""shunter export."""

import os
from typing import Annotated, Any

import typer

from shunter.serving import ArgumentError, CsvOptions, Runtime, export_linked, parse_input_dtype
from shunter_service.cli.flags import READING_FLAGS, named_values, with_flags, with_runtime_flags


@with_runtime_flags
@with_flags("reading", READING_FLAGS)
def export(
    *,
    pipeline: Annotated[
        str, typer.Argument(metavar="PIPELINE", help="An ONNX model, or a pipeline's JSON or saved file.")
    ],
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME=FILE...", help="Its refs. A file for an input gives that input's shape."),
    ] = None,
    target: Annotated[str, typer.Option(help="c, openmp, rust, shared, elf, pe, macho or raw.")],
    output: Annotated[str, typer.Option("-o", "--output", metavar="FILE", help="The file to write.")],
    shape: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SIZES", help="Fixes an input's shape, as in x=1,384.")
    ] = None,
    arch: Annotated[str | None, typer.Option(help="x86_64 or aarch64; by default this machine's.")] = None,
    isa: Annotated[
        str | None, typer.Option(help="Only this instruction set: sse2, avx2, avx512, neon or, for source, portable.")
    ] = None,
    mode: Annotated[str, typer.Option(help="pure; or runtime or hybrid, which link Shunter's kernels in.")] = "pure",
    reading: dict[str, Any],
    runtime_options: dict[str, Any],
) -> None:
    """Write a pipeline, weights included, as source or as a program that runs without Python."""
    from shunter_service.cli.run_pipeline import read_pipeline

    for source in (pipeline, *(each for word in files or () for each in (word, word.partition("=")[2]))):
        if os.path.exists(source) and os.path.exists(output) and os.path.samefile(source, output):
            raise ArgumentError(f"-o would replace {source}, which it is made from; name another file")
    shapes: dict[str, Any] = named_values("--shape", shape, "x=1,384")
    input_dtype = parse_input_dtype(reading.pop("input_dtype", None))
    with Runtime(**runtime_options) as runtime:
        linked, given = read_pipeline(runtime, pipeline, files or [], CsvOptions.parse(**reading), input_dtype)
        samples = given.inputs_of(linked.plans.graph)
        export_linked(runtime, linked, samples, input_dtype, shapes, output, target, arch, isa, mode)
