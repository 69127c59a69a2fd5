"""Tensors from the files that a command is given, and its results to a file or stdout."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from shunter.serving import (
    MEDIA_TYPES,
    ArgumentError,
    Array,
    CsvOptions,
    FormatError,
    JsonValue,
    Operand,
    format_named,
    naming,
    read,
    read_path,
    save_path,
    write,
)
from shunter_service.cli.output import note

_BY_NAME = ("npz", "safetensors")


def read_bytes(path: str, max_bytes: int) -> memoryview:
    return read_path("/dev/stdin" if path == "-" else path, max_bytes=max_bytes)


def read_file(path: str, csv: CsvOptions, max_bytes: int) -> Operand | dict[str, Array]:
    data = read_bytes(path, max_bytes)
    with naming(path):
        document = read(data, max_bytes=max_bytes, hint=path, csv=csv)
        value = document.value.to_tensor() if isinstance(document.value, JsonValue) else document.value
    for text in document.notes:
        note(f"{path}: {text}")
    return value


def check_output(source: str, results: Sequence[str], output: Path | None) -> None:
    formats = _BY_NAME if len(results) > 1 else tuple(MEDIA_TYPES)
    if output is not None and format_named(output.name) not in formats:
        extensions = ", ".join(f".{format}" for format in formats)
        raise ArgumentError(f"{source}: to hold its {' and '.join(results):.200}, -o must end with one of {extensions}")


def write_results(results: Mapping[str, Array], output: Path | None) -> None:
    if output is None:
        _print_csv(results)
    else:
        save_path(output, results if format_named(output.name) in _BY_NAME else next(iter(results.values())))


def _print_csv(results: Mapping[str, Array]) -> None:
    try:
        tables = {name: write(array, "csv") for name, array in results.items()}
    except FormatError as error:
        raise FormatError(f"{error}, with -o") from None
    for name, pieces in tables.items():
        if len(tables) > 1:
            sys.stdout.buffer.write(f"# {name}\n".encode())
        sys.stdout.buffer.writelines(pieces)
