"""CSV and TSV, which always hold a matrix."""

import re
from collections.abc import Iterator
from functools import partial

from shunter import _text
from shunter._dtypes import DTYPES, FLOAT64, Array, shape_text
from shunter._errors import ContentError, FormatError
from shunter._formats.arrays import element_runs
from shunter._formats.csv_layout import Grid, find_grid
from shunter._formats.csv_options import CsvOptions
from shunter._formats.text_tensor import TextTensor

_PROBLEMS = {
    "element": "{cell!r} is not a number",
    "empty": "the cell is empty ('')",
    "short": "the row ends here, but other rows have {width} columns",
    "long": "{cell!r} lies outside the {width} columns of other rows",
    "mixed": "{cell!r} mixes booleans and numbers",
}
_MARKED_NUMBER = re.compile(r"[-+]?\d+([.,'\s]\d+)+([eE][-+]?\d+)?")


def read_csv(text: memoryview, options: CsvOptions, *, tab_separated: bool) -> tuple[TextTensor, tuple[str, ...]]:
    """The matrix, and notes on what was skipped."""
    grid = find_grid(text, options, tab_separated=tab_separated)
    layout, table = _measure(text, grid, options)
    notes = list(grid.notes)
    for count, what in ((table.comment_lines, "comment line"), (table.empty_rows, "empty row")):
        if count:
            notes.append(f"skipped {count} {what}{'s' * (count > 1)}")
    if table.empty_last_column:
        notes.append(f"skipped the empty columns after column {grid.width}")
    shape = (table.rows, grid.width - grid.first_column)
    fill = partial(_text.csv_fill, text, layout)
    return TextTensor(shape, None, FLOAT64, table.kinds, fill, _name_place), tuple(notes)


def _measure(text: memoryview, grid: Grid, options: CsvOptions) -> tuple[_text.Layout, _text.Table]:
    """Checks every cell, with whichever decimal mark reads them all."""
    # Thousands separators are never guessed: they are read only once the decimal mark is given.
    grouped = options.decimal is not None
    customary = "," if grid.delimiter == ";" else "."
    faults = []
    for decimal in options.decimal or ".,":
        layout = _text.Layout(
            grid.delimiter,
            decimal,
            grouped,
            grid.first_line,
            grid.blank_columns,
            grid.first_column,
            grid.width,
        )
        try:
            table = _text.csv_measure(text, layout)
        except _text.Fault as fault:
            faults.append(fault.args)
            continue
        if table.doubtful_place and decimal != customary:
            raise ContentError(
                f"{_name_place(table.doubtful_place)}: {table.doubtful_cell!r} could have a decimal mark "
                "or a thousands separator; set decimal to '.' or ','"
            )
        return layout, table

    # The mark that read further is the file's own.
    problem, place, cell = max(faults, key=lambda fault: fault[1])
    message = f"{_name_place(place)}: {_PROBLEMS[problem].format(cell=cell, width=grid.width)}"
    if problem == "element" and _MARKED_NUMBER.fullmatch(cell):
        message += "; if the file has thousands separators or another decimal mark, set decimal to '.' or ','"
    elif place[0] == grid.first_line and not (options.header or grid.notes):
        message += "; if this row is a header, set header to true"
    elif problem in ("short", "long") and grid.delimiter == "," and grid.width <= 2 and not grouped:
        message += "; if the commas are decimal marks, set decimal to ','"
    raise ContentError(message)


def _name_place(place: list[int]) -> str:
    return f"row {place[0]}, column {place[1]}"


def write_csv(array: Array, delimiter: str) -> Iterator[bytes]:
    if array.ndim > 2 or array.size == 0:
        raise FormatError(f"CSV holds a matrix with elements, not {shape_text(array.shape)}; use npy or JSON")
    return _print_rows(array, array.shape[1] if array.ndim == 2 else 1, delimiter)


def _print_rows(array: Array, columns: int, delimiter: str) -> Iterator[bytes]:
    first = 0
    for run in element_runs(array):
        yield _text.print_csv(run, DTYPES.index(array.dtype), first, columns, delimiter)
        first += run.size
