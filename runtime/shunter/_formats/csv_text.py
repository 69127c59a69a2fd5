"""CSV and TSV, which always hold a matrix."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shunter import _text
from shunter._dtypes import DTYPES, FLOAT64, Array, shape_text
from shunter._errors import ContentError, FormatError
from shunter._formats.arrays import element_runs
from shunter._formats.csv_layout import Grid, NoNumbersError
from shunter._formats.csv_options import DELIMITERS, CsvOptions
from shunter._formats.text_tensor import TextTensor

_PROBLEMS = {
    "element": "{cell!r} is not a number",
    "empty": "the cell is empty ('')",
    "short": "the row ends here, but other rows have {width} columns",
    "long": "{cell!r} lies outside the {width} columns of other rows",
    "quote": "{cell!r} could be a row, or begin a label of several lines; remove the quote or the line break",
    "hash": "{cell!r} could begin a comment or label a row; delete the line, or set index to true",
    "mark": "{cell!r} could have a decimal mark or a thousands separator; set decimal to '.' or ','",
    "mixed": "{cell!r} mixes booleans and numbers; if the booleans are names or labels, set header or index",
}
_name_place = "row {0[0]}, column {0[1]}".format


def read_csv(text: memoryview, options: CsvOptions, *, tab_separated: bool) -> tuple[TextTensor, tuple[str, ...]]:
    """The matrix, and notes on what was skipped."""
    _refuse_other_formats(text)
    delimiters, notes, rows, width = "\t;| ," if tab_separated or options.decimal == "," else ",\t;| ", [], None, 0
    counts = re.match(rb"([1-9]\d{0,17}) (\d{1,5}) *[\r\n]+(([-\d.]?)[^\r\n]{0,999999})", text)
    if (sep := re.match(rb'(?i)"?sep=([^\r\n])"?[,;\t]*[\r\n]', text)) and (named := DELIMITERS.get(chr(sep[1][0]))):
        options, notes = replace(options, delimiter=options.delimiter or named), ["skipped the sep= line"]
    elif counts and options.index in (None, 1) and len(counts[3].split()) - 1 == int(counts[2]) > len(counts[4]):
        # word2vec counts the rows and columns. A token of any text begins each row; before one number, it is a word.
        rows, notes = None if options.header else int(counts[1]), ["skipped the counts in row 1"]
        options, width = replace(options, header=False, delimiter=" ", index=1), int(counts[2]) + 1
    grid = Grid(text, 2 if notes else 1, options.delimiter or delimiters, options, width)
    if grid.width <= grid.first:
        raise ContentError(f"index leaves none of the {grid.width} columns for numbers")
    layout, table = _measure(text, grid, options)
    if not table.rows:
        raise NoNumbersError("the CSV text has no rows of numbers below its header")
    if rows not in (None, table.rows):
        raise ContentError(f"row 1 counts {rows} rows, but the file has {table.rows}; set header to true to read those")
    if grid.delimiter == "," and not (options.delimiter or options.decimal or options.index):
        notes += _check_pairs(text, grid)
    if grid.labels:
        notes += _check_last_rows(text, grid, options)
    shape, fill = (table.rows, grid.width - grid.first), partial(_text.csv_fill, text, layout)
    return TextTensor(shape, None, FLOAT64, table.kinds, fill, _name_place), (*_skipped(grid, table), *notes)


def _refuse_other_formats(text: memoryview) -> None:
    """Their lines are numbers too, but not the rows of their matrix."""
    if re.match(rb"(?i)\s*%+ *MatrixMarket", text):
        raise ContentError("this is a MatrixMarket file, not CSV; read it with scipy.io.mmread and save it as npy")
    octave = re.match(rb"(?:#.*\n){0,2}# name: .*\n# type: (.*)\n(# ndims)?", text)
    is_plain = octave and re.fullmatch(rb"(global )?(float |bool )?(matrix|scalar)\s*", octave[1]) and not octave[2]
    if octave and (not is_plain or re.search(rb"\n# name: ", text[octave.end() :])):
        raise ContentError("this Octave file holds more than the rows of one matrix; write it with csvwrite")


def _check_last_rows(text: memoryview, grid: Grid, options: CsvOptions) -> Iterator[str]:
    """The index was judged from the first rows, which may be a long list of settings above the data."""
    lines = bytes(text[-65536:]).rstrip(b"\r\n\t ,;").splitlines()[-20:]
    if grid.words and options.index is None and len(lines) == 20:
        rows = _text.csv_head(memoryview(b"\n".join(lines)), grid.delimiter, 1, 20, grid.first)
        if all(row.kinds[grid.blank :].startswith("n") for row in rows):
            raise ContentError(
                f"column {grid.first} has words, then numbers; delete the settings, or set index to true"
            )
    if re.match(rb'(?i)[" a-z]*total', b"".join(lines[-1:])):
        yield "read the last row as data; delete it if it is a total"


def _check_pairs(text: memoryview, grid: Grid) -> Iterator[str]:
    """Without two names, 1,5 could be one number. So could a;1,5 even with them, which a title may seem to give."""
    first, are_named = grid.body[0], grid.header and grid.header.width > 1 and ", " not in grid.header.text
    label = "[^,;]*;" if are_named else "(.*[;|]|[^,]* )?"
    if all(re.fullmatch(label + r"-?\d+,\d+([eE][-+]?\d+)?", row.text) for row in grid.body):
        lone = [row for row in grid.above if row.fields == 1 and row.line + 1 == first.line]
        has_name = lone and not re.search(r" \d+$", lone[0].text)  # Run 7 is a title.
        if has_name or re.search("[;|]", first.text) or re.search(rb",(0\d|\d\d+[eE]|(?<=-0,))", text):
            raise ContentError(f"row {first.line} could end in two cells or one; set delimiter or decimal to ','")
        yield "read rows such as 1,5 as two integers; if each is one number, set decimal to ','"


def _measure(text: memoryview, grid: Grid, options: CsvOptions) -> tuple[_text.Layout, _text.Table]:
    """Checks every cell, with whichever decimal mark reads them all."""
    # Thousands separators are never guessed: they are read only once the decimal mark is given.
    grouped, first, first_line = options.decimal is not None, grid.first, grid.first_line
    commented = grid.header and grid.header.marked and grid.header.width >= grid.width  # so # marks comments here
    hash_lines = "comment" if commented else "doubt" if options.index is None else "row"
    faults = []
    for decimal in options.decimal or ".,":
        layout = _text.Layout(grid.delimiter, decimal, grouped, first_line, grid.blank, first, grid.width, hash_lines)
        try:
            return layout, _text.csv_measure(text, layout)
        except _text.Fault as fault:
            faults.append(fault.args)
    problem, place, cell = max(faults, key=lambda fault: fault[1])  # The mark that read further is the file's own.
    message = f"{_name_place(place)}: {_PROBLEMS[problem].format(cell=cell, width=grid.width)}"
    if problem == "element" and re.fullmatch(r"[-+]?\d+([.,'\s]\d+)+([eE][-+]?\d+)?", cell):
        message += "; if the file has thousands separators or another decimal mark, set decimal to '.' or ','"
    elif problem in ("short", "long") and grid.delimiter == "," and grid.width <= 2 and not grouped:
        message += "; if the commas are decimal marks, set decimal to ','"
    if place[0] == grid.body[0].line and not grid.header:
        message += "; if this row is a header, set header to true"
    if problem == "element" and place[1] < min(first + 3, grid.width):
        message += f"; if this column labels the rows, set index to {place[1]}"
    raise ContentError(message)


def _skipped(grid: Grid, table: _text.Table) -> Iterator[str]:
    for row in grid.above:
        yield f"skipped the {'header' if grid.is_names(row) else 'title'} in row {row.line}: {row.text[:60]!r}"
    for count, what in ((table.comment_lines, "comment line"), (table.empty_rows, "empty row")):
        if count:
            yield f"skipped {count} {what}{'s' * (count > 1)}"
    if grid.blank:
        yield f"skipped the empty columns before column {grid.blank + 1}"
    if grid.labels:
        yield f"skipped the index in column{'s 1 to' * (grid.labels > 1)} {grid.first}"
    if grid.body[0].fields > grid.width and grid.delimiter != " ":
        yield f"skipped the empty columns after column {grid.width}"


def write_csv(array: Array, delimiter: str) -> Iterator[bytes]:
    if array.ndim > 2 or array.size == 0:
        raise FormatError(f"CSV holds a matrix with elements, not {shape_text(array.shape)}; use npy or JSON")
    return _print_rows(array, array.shape[1] if array.ndim == 2 else 1, delimiter)


def _print_rows(array: Array, columns: int, delimiter: str) -> Iterator[bytes]:
    first = 0
    for run in element_runs(array):
        yield _text.print_csv(run, DTYPES.index(array.dtype), first, columns, delimiter)
        first += run.size
