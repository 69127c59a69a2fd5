"""The first rows of a CSV file, split at its delimiter, and what each looks like."""

import re
from collections import Counter

from shunter import _text
from shunter._formats.csv_options import CsvOptions
from shunter._text import Row

_HEAD_ROWS, _HEAD_CELLS = 100, 24

# One number with a sign, a unit or a slip beside it, such as $5, 12 kg or 1O. A date has several.
_NEARLY_A_NUMBER = re.compile(r"[^\w#]{0,3}(?!\d+\.\d\d?\.\d\d)\d([\dO.,'\s\uff0e]*\d)?([^\d.]{0,4}|[a-zA-Z/]+)")


class Head:
    """`rows` leaves out the `lines` that are marked as comments are. `blank` counts the empty columns on the left."""

    def __init__(self, text: memoryview, delimiter: str, first_line: int, labels: int) -> None:
        self.delimiter, self.spaced = delimiter, delimiter == " "
        self.lines = _text.csv_head(text, delimiter, first_line, _HEAD_ROWS, _HEAD_CELLS + labels)
        self.rows = [row for row in self.lines if not row.marked]
        numeric = [row for row in self.rows if "n" in row.kinds] or self.lines
        numbers_by_width = Counter[int]()
        for row in [row for row in numeric if "w" not in row.kinds.lstrip()[labels or 1 :]] or numeric:
            numbers_by_width[row.width] += row.kinds.count("n") + max(row.width - len(row.kinds), 0)
        self.width = max(reversed(numbers_by_width), key=numbers_by_width.__getitem__, default=1) or 1
        indent = min((len(row.kinds) - len(row.kinds.lstrip()) for row in numeric), default=0)
        self.blank = indent if len(self.rows) > 1 and not labels and indent < min(self.width, _HEAD_CELLS) else 0

    def fits(self, row: Row) -> bool:
        """Whether it has numbers and the table's width. Between blanks, a label may take several cells."""
        if self.spaced and row.width > self.width > 2:
            return re.fullmatch(f".[wm]{{{row.width - self.width}}}n+", row.kinds) is not None
        return row.width == self.width and "n" in row.kinds

    def could_be_labelled(self, row: Row, labels: int) -> bool:
        """Whether a line such as #tag,1,2 could be a row, unlike the sentence "# Made in May, 2024"."""
        is_sentence = row.cells[0].startswith("# ") and f"{self.delimiter} " in row.text
        return self.fits(row) and "w" not in row.kinds[labels:] and not is_sentence

    def is_names(self, row: Row) -> bool:
        return row.width == self.width and "n" not in row.kinds and not self.is_title(row)

    def is_title(self, row: Row) -> bool:
        """Whether it is set apart by an empty line, or is written as a sentence is."""
        if row.quoted and (row.width > 1 or row.fields == 1):
            return False
        following = next((each for each in self.lines if each.line == row.line + 1), None)
        if following is None:
            return True
        if self.spaced:
            return re.match(r"([#%] *)?[A-Z][a-z]+\b.* [a-z\d]", row.text) is not None
        pause = " " if row.width == 1 else f"{self.delimiter} "
        return pause in row.text and (row.width == 1 or pause not in following.text)


def is_word(row: Row, column: int) -> bool:
    return row.kinds[column : column + 1] == "w" and not _NEARLY_A_NUMBER.fullmatch(row.cells[column])


def read_head(text: memoryview, first_line: int, options: CsvOptions, *, decimal_commas: bool) -> Head:
    """Splits at the delimiter that explains the most. Labels often hold commas and spaces, so those lose a tie."""
    labels = options.index or 0
    usual = Head(text, options.delimiter or ("\t" if decimal_commas else ","), first_line, labels)
    if options.delimiter or not any("w" in row.kinds for row in usual.lines):
        return usual
    best, best_score = usual, (0.0, 0)
    for delimiter in "\t;| ," if decimal_commas else "\t;|, ":
        head = usual if delimiter == usual.delimiter else Head(text, delimiter, first_line, labels)
        score = _score(head, labels, least_fields=1 if head is usual and decimal_commas else 2)
        if score > best_score:
            best, best_score = head, score
    return best


def _score(head: Head, labels: int, least_fields: int) -> tuple[float, int]:
    """The share of the lower rows, where no titles are, that split into numbers. Failing any, the count of numbers."""
    lower = (head.rows or head.lines)[len(head.rows) * 2 // 3 :]
    rows = [row for row in lower if row.fields >= least_fields and "n" in row.kinds]
    whole = [row for row in rows if "w" not in row.kinds[head.blank + (labels or 1) :]]
    if head.spaced:  # In "1.5, 2", the first cell is no label.
        whole = [row for row in whole if row.kinds[0] != "w" or is_word(row, 0)]
    if not whole:
        return 0, sum(row.kinds.count("n") for row in rows)
    return len(whole) / len(lower), head.delimiter not in ", " or any(map(head.is_names, head.rows))
