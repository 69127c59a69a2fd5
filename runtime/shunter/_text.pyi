"""Numbers to and from text, in C++ and without the GIL. A dtype is its index in `DTYPES`."""

from collections.abc import Sequence

from shunter._dtypes import Array

class Fault(Exception):
    args: tuple[str, list[int], str]  # The problem, its place, and an excerpt.

class Row:
    line: int
    width: int
    fields: int
    marked: bool
    quoted: int
    text: str
    kinds: str
    cells: list[str]

class Layout:
    def __init__(
        self,
        delimiter: str,
        decimal: str,
        grouped: bool,
        first_line: int,
        blank_columns: int,
        first_column: int,
        width: int,
        hash_lines: str,
        /,
    ) -> None: ...

class Table:
    rows: int
    kinds: int
    comment_lines: int
    empty_rows: int

def json_members(text: memoryview, limit: int, /, *checked: tuple[int, int]) -> list[list[int]]: ...
def json_measure(text: memoryview, max_rank: int, /) -> tuple[list[int], int]: ...
def json_fill(text: memoryview, out: Array, dtype: int, exact: bool, /) -> None: ...
def csv_head(text: memoryview, delimiter: str, first_line: int, max_rows: int, max_cells: int, /) -> list[Row]: ...
def csv_measure(text: memoryview, layout: Layout, /) -> Table: ...
def csv_fill(text: memoryview, layout: Layout, out: Array, dtype: int, exact: bool, /) -> None: ...
def print_json(elements: Array, dtype: int, first: int, shape: Sequence[int], /) -> bytes: ...
def print_csv(elements: Array, dtype: int, first: int, columns: int, delimiter: str, /) -> bytes: ...
