"""Where the numbers are in a CSV file.

Every line and column is data unless it provably is not, and the proof is a word where a number would have to be. Where
two readings remain, the error names the option that settles them. The native reader holds later lines to the layout.
"""

import re
from collections import Counter

from shunter._errors import ContentError
from shunter._formats.csv_options import CsvOptions
from shunter._text import Row, csv_head

_HEAD_ROWS, _HEAD_CELLS = 100, 24
# These prove nothing: one number with a sign, a unit or a slip, such as $5, 12 kg or 1O. A date has several numbers.
_NEARLY_A_NUMBER = re.compile(r"[^\w#]{0,3}(?!\d+\.\d\d?\.\d\d)\d([\dO.,'\s\uff0e]*\d)?([^\d.]{0,4}|[a-zA-Z/]+)")
# Nor do these, once the columns have their names.
_FAILED_VALUE = re.compile(r"(?i)n\.d\.?|err(or)?|missing|unknown|invalid|nil|tbd|[ilo][.,]?\d+|(?-i:[a-z.]+) [\d.,]+")
_SENTENCE = re.compile(r"([#%] *[a-z]{4}|([#%] *)?[A-Z][a-z]).* [a-z\d]")


class NoNumbersError(ContentError):
    """Text without a row of numbers, which may not have been meant as CSV at all."""


class Grid:
    """The numbers fill the columns from `first` up to `width`. `body` is their first rows, and `above` is skipped."""

    def __init__(self, text: memoryview, first_line: int, delimiters: str, options: CsvOptions) -> None:
        self.delimiter, self.lines, rows = _split(text, first_line, delimiters, options.index or 0)
        numeric = [row for row in rows if "n" in row.kinds] or self.lines
        # Each number votes for its row's width, and so does a row that is no phrase. The last row breaks a tie.
        votes = Counter(r.width for r in reversed(numeric) for _ in range(r.kinds.count("n") + (r.kinds[1:2] in "n")))
        self.width = max(votes, key=votes.__getitem__, default=1)
        full = [row for row in self.lines if row.width == self.width] if rows[1:] and not options.index else []
        self.blank = min(map(_unnamed, full), default=0)
        self.labels = self._has_words_as_labels(numeric) if options.index is None else options.index
        self.first = self.blank + self.labels
        self._find_rows(options.header)
        if options.index is None and self.blank + 1 < self.width and self._has_unnamed_labels(options.header):
            self.labels, self.first = 1, self.blank + 1

    def _has_words_as_labels(self, numeric: list[Row]) -> bool:
        """Whether the first column is words, and not numbers of which some are bad or missing."""
        rows = [row for row in numeric if row.width == self.width and "n" in row.kinds[self.blank + 1 :]]
        words = {row.cells[self.blank] for row in rows if _is_word(row, self.blank)}
        if numbers := sum(row.kinds[self.blank] == "n" for row in rows):
            words = {word for word in words if word[0] not in "#%" and not _FAILED_VALUE.fullmatch(word)}
        return len(rows) > 1 and len(words) > (numbers if self.delimiter == " " else max(numbers, 2 * numbers - 1))

    def _find_rows(self, asked: bool | None) -> None:
        """They begin below the last line that provably is no row."""
        self.header: Row | None = None
        start, labels = 0, self.labels
        for count, row in enumerate(self.lines if asked is not False else [], 1):
            if not row.marked and self._is_heading(row):
                start, self.header = count, row if self.is_names(row) else self.header
            elif not row.marked and (self.header or "n" in row.kinds[self.first :]):
                break
        self.above, below = [row for row in self.lines[:start] if not row.marked], self.lines[start:]
        if not below:
            raise NoNumbersError("the CSV text has no rows of numbers")
        rows = [row for row in below if not (row.text[:2] == "# " and self._is_prose(row))] or below
        labelled = [row for row in rows if labels and row.width == self.width and "w" not in row.kinds[labels:]]
        self.body = [row for row in rows if not row.marked or row in labelled] or rows
        # An empty row is padding below a title, and missing values below a header.
        is_wide = self.above and self.above[-1].width >= self.width - labels
        self.first_line = self.above[-1].line + 1 if is_wide else rows[0].line
        comments = below[: below.index(self.body[0])]
        self.header = self.header or next(filter(self.is_names, reversed(comments)), None)
        if asked is not False and not self.header:
            self._weigh_first_row(asked, title=next(reversed(self.above + comments), None))
        for row in self.above + comments:  # A column that has a name is data, even if it has no values.
            if self.width < self._count_names(row) == self.body[0].fields and not self._is_prose(row):
                self.width = self.body[0].fields

    def _is_heading(self, row: Row) -> bool:
        if "n" in row.kinds[0 if self.header else self.first :]:  # A title may hold numbers.
            is_odd = row.width != self.width and (not self.labels or self._is_prose(row))
            return is_odd and not self.header and _is_word(row, self.blank)
        if row.width <= self.first:  # A lone word is a label if the row has empty cells for its values.
            return row.fields < self.width or (self.delimiter == " " and row.text[-1] != " ")
        if self.labels and not self.header and re.fullmatch("ww+", row.kinds) and row.cells[-1][-1].isalpha():
            return True  # Names such as 1st or 3M, after the name of the labels.
        first = max(self.first, _unnamed(self.header), self.width - self.header.width) if self.header else self.first
        if re.fullmatch("wmm+", row.kinds) and row.cells[-1] != "-":
            return False  # It could be a label and missing values. Among units, a dash means none.
        words = [cell for column, cell in enumerate(row.cells) if column >= first and _is_word(row, column)]
        return any(not (self.header and _FAILED_VALUE.fullmatch(word)) for word in words)

    def is_names(self, row: Row) -> bool:
        """The labels may lack a name. One word above several columns could as well be a title."""
        fewest = max(self.width - max(self.first, 1), min(self.width, 2))
        return fewest <= self._count_names(row) <= self.width and not self._is_prose(row)

    def _count_names(self, row: Row) -> int:
        if row.marked and row.width == 1:  # np.savetxt writes its header as a comment, in any form.
            return len(row.text.lstrip("#% ").split()) or 1
        return row.width - (self.delimiter == " " and row.text[:2] in ("# ", "% "))

    def _is_prose(self, row: Row) -> bool:
        """Whether it is written as a title is, or set apart from rows that are not."""
        filled = {each.line for each in self.lines}
        if row.line + 1 not in filled and max(filled) - 1 in filled and not row.quoted:
            return True
        if self.delimiter == " " or row.width == 1:
            return bool(_SENTENCE.match(row.text))
        return not row.quoted and f"{self.delimiter} " in row.text and f"{self.delimiter} " not in self.lines[-1].text

    def _weigh_first_row(self, asked: bool | None, title: Row | None) -> None:
        """Numbers can be names too. They are taken for names only if something else says that there is a header."""
        at = next((at for at, row in enumerate(self.body) if row.width > self.first), 0)
        row, below = self.body[at], self.body[at + 1 :]
        corner = _unnamed(row) > self.blank and row.quoted != 1  # pandas and R leave it empty, above the labels.
        is_marked = row.marked and self.delimiter != " "  # Between blanks, # is a token like any other.
        signs = _signs_of_names(row, below, max(self.first, self.blank + corner), corner)
        likely = signs + (1 + corner if self.labels or asked else 0) > 2  # Where a header is expected, fewer will do.
        rival = title if asked and title and self._count_names(title) >= self.width - 1 else None
        is_tied = rival and (rival.marked or self.labels) and row.width == self.first + 1 and self._is_prose(rival)
        if (likely and (asked or corner or is_marked)) or (asked and (corner or not rival)):
            self.header, self.first_line = row, row.line + 1
            self.above, self.body = self.above + self.body[: at + 1], below or [row]
        elif likely or (signs and is_tied) or (self.labels and (is_marked or corner)):
            way_out = "delete the line above it, and " * bool(asked) + "set header to true or false"
            raise ContentError(f"row {row.line} ({row.text!r}) could be a header or data; {way_out}")

    def _has_unnamed_labels(self, asked: bool | None) -> bool:
        """pandas and R leave a column of numbers unnamed if it labels the rows, and R quotes its cells alone."""
        firsts, last = [row.cells[0] for row in self.body], self.header or next(reversed(self.above), None)
        doubt = quoted = not self.labels and all(row.quoted == 1 and re.match(r'"\d+"', row.text) for row in self.body)
        if last in self.above and last.width == self.width:
            unnamed = min(_unnamed(row) for row in self.above if row is last or self.is_names(row)) - self.blank
            if not (doubt := unnamed > 1):
                return unnamed == 1
        elif last in self.above and last.width == self.width - 1 and not (self.labels or "." in "".join(firsts)):
            split = self.delimiter != " " and last.fields == last.width  # Blanks cut any title into cells.
            is_title = self._is_prose(last) or not (split or self.delimiter == " ")
            if quoted or (asked and not is_title) or (split and self.width > 2 and _counts_from(0, firsts)):
                return True
            counted = len(firsts) > 1 and (_counts_from(0, firsts) or _counts_from(1, firsts))
            doubt = not is_title and (self.width > 2 or (counted and not re.fullmatch(r"\d,\d+", self.body[0].text)))
        if doubt:
            way_out = "set index to true, false or a number of columns, or header to true if only the rest are named"
            raise ContentError(f"column {self.first + 1} has no name, so it could label the rows or be data; {way_out}")
        return False


def _split(text: memoryview, first_line: int, delimiters: str, labels: int) -> tuple[str, list[Row], list[Row]]:
    """The delimiter that splits the most of the lower rows, where no titles are; its lines; and those but comments."""
    tried = []
    for delimiter in delimiters:
        lines = csv_head(text, delimiter, first_line, _HEAD_ROWS, _HEAD_CELLS + labels)
        rows = [row for row in lines if not row.marked or (row.text[:2] != "# " and re.fullmatch(".[nm]+", row.kinds))]
        if not any("w" in row.kinds for row in lines):
            return delimiter, lines, rows
        lower = rows[len(rows) * 2 // 3 :] or lines
        split = [row for row in lower if re.search("[nm]| $", row.kinds)]  # Values may be missing.
        if not delimiter == delimiters[0] == "\t":  # which asks for decimal commas, even in a single column
            split = [row for row in split if row.width > 1 or delimiter in row.text.lstrip(" ")]
        whole = sum("w" not in row.kinds.lstrip()[labels or 1 :] for row in split)
        # Labels often hold commas and spaces, so those lose a tie, except where a mark is itself the label.
        wins_tie = delimiter not in ", " and not lower[-1].text.startswith(f"{delimiter},")
        score = (whole / len(lower), wins_tie) if whole else (0, sum(row.kinds.count("n") for row in split))
        tried.append((score, delimiter, lines, rows))
    return max(tried, key=lambda each: each[0])[1:]


def _signs_of_names(row: Row, below: list[Row], first: int, corner: bool) -> int:
    """How strongly a row's numbers look like the names of the columns, from 0 to 3."""
    names = row.cells[first : row.width]
    values = [cell.lstrip("+-") for each in below for cell in each.cells[first : each.width]]
    keys, integers, whole = _magnitudes(names), sum(map(str.isdecimal, values)), all(map(str.isdecimal, names))
    if below and row.quoted == len(row.cells) > below[0].quoted:
        return 3
    if not values or not 0 < len(set(keys)) == len(names):
        return 2 * any(_is_word(row, column) for column in range(first, len(row.cells)))
    if _counts_from(0, names):
        return 3 if names[1:] or corner or not integers else 1
    are_years = whole and 1900 <= min(keys) <= max(keys) <= 2100
    are_ordered = keys == sorted(keys) and (len(keys) > 1 or (whole and corner))
    lack_fractions = whole and len(below) > 1 and 2 * integers < len(values)
    return min(2, 2 * are_years + are_ordered + lack_fractions + (min(keys) >= 4 * max([25, *_magnitudes(values)])))


def _is_word(row: Row, column: int) -> bool:
    return row.kinds[column : column + 1] == "w" and not _NEARLY_A_NUMBER.fullmatch(row.cells[column])


def _unnamed(row: Row) -> int:
    """How many cells at its start are empty, or were before pandas read them."""
    return next((column for column, cell in enumerate(row.cells) if cell not in ("", "Unnamed: 0")), 0)


def _counts_from(start: int, cells: list[str]) -> bool:
    return bool(cells) and cells == [str(start + offset) for offset in range(len(cells))]


def _magnitudes(cells: list[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"\d+([.,]\d+)?(e[-+]\d+)?", cell)]
