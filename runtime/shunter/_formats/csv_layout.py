"""Where the numbers are in a CSV file, judged from its first rows."""

import re
from collections import Counter
from dataclasses import dataclass

from shunter import _text
from shunter._errors import ContentError
from shunter._formats.csv_options import CsvOptions, is_delimiter

_HEAD_ROWS, _HEAD_CELLS = 100, 24

_SEP_LINE = re.compile(rb'"?sep=([^\r\n])"?[,;\t]*[\r\n]', re.IGNORECASE)
_INTEGER = re.compile(r"[-+]?\d+")
_DATE_OR_TIME = re.compile(r"\d{4}-\d\d|\d\d?[-/.]\d\d?[-/.]\d\d|\d{4}/\d\d?/\d|\d\d?:\d\d")
_NAME = re.compile(r"[^\W\d]")
# Cells that were meant as values: missing ones, and numbers with a slip or a unit.
_FAILED_VALUE = re.compile(r"(?i)n/?a|null|none|#\S+[!?A]|[-?]+|\W*\d\S*( \S{1,3})?")
# These could name a column, but under a header they are values too.
_FAILED_UNDER_HEADER = re.compile(r"(?i)n\.[ad]\.?|err(or)?|missing|unknown|invalid|nil|tbd|[ilo][.,]?\d+")
_SENTENCE = re.compile(r"[A-Z][a-z]+\b.* [a-z\d].*")


class NoNumbersError(ContentError):
    """Text without a row of numbers, which may not have been meant as CSV at all."""


@dataclass(frozen=True, slots=True)
class Grid:
    """The numbers fill the columns from `first_column` up to `width`, on the lines from `first_line` on."""

    delimiter: str
    first_line: int
    blank_columns: int
    first_column: int
    width: int
    notes: tuple[str, ...]


def find_grid(text: memoryview, options: CsvOptions, *, tab_separated: bool) -> Grid:
    notes = []
    delimiters = "\t;| ," if tab_separated or options.decimal == "," else ",;\t| "
    sep_line = _SEP_LINE.match(bytes(text[:1024]))
    if sep_line and is_delimiter(named := sep_line[1].decode("latin-1")):
        delimiters = named
        notes.append("skipped the sep= line")
    delimiter, rows = _choose_delimiter(text, options.delimiter or delimiters, first_line=2 if notes else 1)
    if not rows:
        raise NoNumbersError("the CSV text has no rows of numbers")

    numeric = [row for row in rows if "n" in row.kinds] or rows
    widths = Counter(row.width for row in numeric)
    width = max(widths, key=lambda each: (widths[each], each)) or 1
    blank = min(len(row.kinds) - len(row.kinds.lstrip()) for row in numeric)
    if len(rows) == 1 or blank >= min(width, _HEAD_CELLS):
        blank = 0
    above = _count_rows_above(rows, blank, width, options.header)
    skipped, body = rows[:above], rows[above:]
    if not body:
        raise NoNumbersError(f"the CSV text has no rows of numbers; row {rows[0].line} begins {rows[0].cells[0]!r}")
    if skipped and skipped[-1].width == width:
        # A column with a name and no values is missing data.
        blank = min(blank, len(skipped[-1].kinds) - len(skipped[-1].kinds.lstrip()))
    header = skipped[-1] if skipped else None
    indexed = width > blank + 1 and (
        _has_index(header, body, blank, width) or _header_omits_index(header, body, width, delimiter, options.header)
    )

    if options.header is None and not skipped:
        _refuse_numbers_as_names(body, blank + indexed, indexed)
    if options.delimiter is None and options.decimal is None and delimiters != delimiter == ",":
        _refuse_lone_decimal_commas(skipped, body)
    for row in skipped:
        role = "header" if width - indexed <= row.width <= len(body[0].kinds) or row.width == width else "title"
        notes.append(f"skipped the {role} in row {row.line}: {delimiter.join(row.cells[: row.width])[:60]!r}")
    if blank:
        notes.append(f"skipped the empty columns before column {blank + 1}")
    if indexed:
        notes.append(f"skipped the index in column {blank + 1}")
    # Labelled rows that look like comments may stand between the header and the first row seen here.
    first_line = header.line + 1 if header and indexed else body[0].line
    return Grid(delimiter, first_line, blank, blank + indexed, width, tuple(notes))


def _choose_delimiter(text: memoryview, candidates: str, first_line: int) -> tuple[str, list[_text.Row]]:
    """The first candidate that finds the most numbers, and the rows that it gives."""
    tried = []
    for delimiter in candidates:
        head = _text.csv_head(text, delimiter, _HEAD_ROWS, _HEAD_CELLS)
        rows = [row for row in head if row.line >= first_line]
        if not any("w" in row.kinds for row in rows):
            return delimiter, rows
        tried.append((delimiter, rows))
    return max(tried, key=lambda each: _score(each[1]))


def _score(rows: list[_text.Row]) -> tuple[int, float]:
    kinds = [row.kinds for row in rows if "n" in row.kinds]
    # Rows with words count only if there are no others, so that a year in a title decides nothing.
    if clean := sum("w" not in each for each in kinds):
        return clean, 0
    return 0, sum(each.count("n") / len(each.replace(" ", "")) for each in kinds)


def _count_rows_above(rows: list[_text.Row], blank: int, width: int, header: bool | None) -> int:
    """How many rows are titles or headers."""
    if header is False:
        return 0
    labelled = _is_label(_cell(rows[-1], blank))
    count = 0
    while count < len(rows) and _is_heading(rows[count], blank, width, labelled):
        if count and _is_bad_first_row(rows[count], rows[count - 1], width):
            break
        count += 1
    if header and not (count and rows[count - 1].width >= max(width - 1, min(width, 2))):
        return count + 1
    return count


def _is_heading(row: _text.Row, blank: int, width: int, labelled: bool) -> bool:
    cells = row.cells[blank : row.width]
    if "n" not in row.kinds:
        filled = [cell for cell in row.cells if cell]
        return not all(_FAILED_VALUE.fullmatch(cell) and not _DATE_OR_TIME.match(cell) for cell in filled)
    if not cells:
        return False
    if row.width != width:
        return _is_label(cells[0]) and not labelled
    if cells[0] in ("", "Unnamed: 0"):
        return labelled or _counts_from(0, cells[1:]) or row.starts_quoted
    return False


def _is_bad_first_row(row: _text.Row, above: _text.Row, width: int) -> bool:
    """Whether a row of words is failed values under a header, and not units, or names under a title."""
    if not above.width == row.width == width or above.line + 1 != row.line or _SENTENCE.match(" ".join(above.cells)):
        return False
    return all(_FAILED_UNDER_HEADER.fullmatch(cell) or _FAILED_VALUE.fullmatch(cell) for cell in row.cells if cell)


def _has_index(header: _text.Row | None, body: list[_text.Row], column: int, width: int) -> bool:
    firsts = [_cell(row, column) for row in body]
    if header and header.width >= width and _cell(header, column) in ("", "Unnamed: 0"):
        return " " not in header.kinds[column + 1 : width]
    return len(body) > 1 and all(map(_is_label, firsts))


def _header_omits_index(
    header: _text.Row | None, body: list[_text.Row], width: int, delimiter: str, is_header: bool | None
) -> bool:
    """R and pandas can give the index no cell in the header, but a title may be one cell short too."""
    firsts = [row.cells[0] for row in body]
    if not header or not 1 < header.width == width - 1:
        return False
    if not all(map(_INTEGER.fullmatch, firsts)) or len(set(firsts)) < len(firsts):
        return False
    spaced = delimiter == " "  # Spaces split any title into cells.
    from_zero, from_one = _counts_from(0, firsts), _counts_from(1, firsts)
    if is_header or (from_zero and not spaced) or (from_one and all(row.starts_quoted for row in (header, *body))):
        return True
    names = " ".join(header.cells)
    is_title = header.line + 1 != body[0].line or _SENTENCE.match(names) or any(" " in cell for cell in header.cells)
    if is_title or (spaced and not (len(body) > 1 and (from_zero or from_one))):
        return False
    raise ContentError(
        f"row {header.line} ({names[:60]!r}) has one cell fewer than the rows below it, so column 1 could be "
        "an index or numbers; set header to true for an index, or begin the row with # if it is a title"
    )


def _refuse_numbers_as_names(body: list[_text.Row], first_column: int, indexed: bool) -> None:
    """Column names such as 0, 1, 2 or years cannot be told from a row of data."""
    names = body[0].cells[first_column : body[0].width]
    if len(body) < 2 or not names or not all(map(_INTEGER.fullmatch, names)):
        return
    years = indexed and all(1900 <= int(name) <= 2100 for name in names)
    below = (cell for row in body[1:] for cell in row.cells[first_column:])
    if years or (_counts_from(0, names) and not any(map(_INTEGER.fullmatch, below))):
        raise ContentError(
            f"row {body[0].line} ({', '.join(names[:4])}) could be column names or numbers; set header to true or false"
        )


def _refuse_lone_decimal_commas(skipped: list[_text.Row], body: list[_text.Row]) -> None:
    """Rows such as 1,5 are two integers, unless something hints at one column with decimal commas."""
    if not all(len(row.kinds) == 2 and re.fullmatch(r"-?\d+,\d+", ",".join(row.cells)) for row in body):
        return
    padded = any(re.fullmatch(r"-0,\d+|-?\d+,0\d+", ",".join(row.cells)) for row in body)
    above = skipped[-1] if skipped and skipped[-1].line + 1 == body[0].line else None
    if padded or (above and len(above.cells) == 1 and " " not in above.cells[0]):
        raise ContentError(
            f"row {body[0].line} ({','.join(body[0].cells)!r}) could be two integers or one number; "
            "set delimiter to ',' or decimal to ','"
        )


def _cell(row: _text.Row, column: int) -> str:
    return row.cells[column] if column < len(row.kinds) else ""


def _is_label(cell: str) -> bool:
    if _DATE_OR_TIME.match(cell):
        return True
    is_value = _FAILED_VALUE.fullmatch(cell) or re.fullmatch(r"(?i)[-+]?(nan|inf|infinity|true|false)", cell)
    return bool(_NAME.search(cell)) and not is_value


def _counts_from(start: int, cells: list[str]) -> bool:
    return bool(cells) and cells == [str(start + offset) for offset in range(len(cells))]
