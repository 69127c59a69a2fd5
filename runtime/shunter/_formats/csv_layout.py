"""Where the numbers are in a CSV file.

Every line and column is data unless it provably is not. Where two readings remain, the error names the option that
settles them. The first rows propose a layout, and the native reader holds every other line to it.
"""

import re

from shunter._errors import ContentError
from shunter._formats.csv_head import Head, is_word
from shunter._formats.csv_options import CsvOptions
from shunter._text import Row

# These could name a column, but below a header they stand for values.
_FAILED_VALUE = re.compile(
    r"(?i)n\.d\.?|err(or)?|missing|unknown|invalid|nil|tbd|[ilo][.,]?\d+|(?-i:[a-z.]+) -?[\d.,]+"
)


class NoNumbersError(ContentError):
    """Text without a row of numbers, which may not have been meant as CSV at all."""


class Grid:
    """The numbers are in the columns from `first` up to `width`. `body` is their first rows; `above` is skipped."""

    def __init__(self, head: Head, options: CsvOptions) -> None:
        self.head, self.options = head, options
        self.width, self.blank, self.body = head.width, head.blank, list(head.rows)
        self.labels = options.index or 0
        self.above: list[Row] = []
        self.header: Row | None = None
        self.counted_rows: int | None = None
        if self._read_counts():
            return
        if options.index is None:
            self.labels = self._has_words_as_labels(head.lines)
        self._skip_headings()
        if not self.body:
            found = f"; it begins {head.lines[0].text!r}" if head.lines else ""
            raise NoNumbersError(f"the CSV text has no rows of numbers{found}")
        if self.header and self.header.width >= self.width and not (self.header.marked and head.spaced):
            # A column that has a name is data, even if it has no values.
            self.width, self.blank = self.header.width, min(self.blank, _count_unnamed(self.header))
        if options.index is None and not self.labels and self.first < self.width - 1:
            self.labels = self._has_numbers_as_labels()

    @property
    def first(self) -> int:
        return self.blank + self.labels

    def is_pairs(self) -> bool:
        """Whether each row is two integers that could be one number with a decimal comma."""
        two_columns = self.head.delimiter == "," and self.width == 2 and not self.options.index
        return two_columns and all(re.fullmatch(r"(.*[^,] )?-?\d+(,\d+)?", row.text) for row in self.body)

    def refuse_if_pairs(self) -> None:
        if self.is_pairs() and not (self.options.delimiter or self.options.decimal):
            problem = f"row {self.body[0].line} ({self.body[0].text!r}) could be two integers or one number"
            raise ContentError(f"{problem}; set delimiter to ',' or decimal to ','")

    def _read_counts(self) -> bool:
        """word2vec's first line counts the rows and the columns, and a token of any text begins each row."""
        rows = [row for row in self.head.lines[1:] if "n" in row.kinds[1:]]
        counts = rows and re.fullmatch(r"([0-9]{1,18}) ([0-9]+) *", self.head.lines[0].text)
        if not counts or self.options.index not in (None, 1) or min(row.width for row in rows) != int(counts[2]) + 1:
            return False
        if counts[2] == "1" and (self.options.header is False or not self._has_words_as_labels(rows)):
            return False
        self.labels, self.width, self.above, self.body = 1, int(counts[2]) + 1, self.head.lines[:1], rows
        self.header, self.counted_rows = self.above[0], None if self.options.header else int(counts[1])
        return True

    def _has_words_as_labels(self, lines: list[Row]) -> bool:
        """Whether the first column is words, and not numbers of which some are bad or missing."""
        column = self.blank
        rows = [row for row in lines if self.head.fits(row) and "n" in row.kinds[column + 1 :]]
        words = [row for row in rows if is_word(row, column)]
        if any(row.kinds[column] != "w" for row in rows):
            words = [row for row in words if not (row.marked or _FAILED_VALUE.fullmatch(row.cells[column]))]
        if numbers := sum(row.kinds[column] == "n" and row.cells[column][-1].isdigit() for row in rows):
            return len({row.cells[column] for row in words}) >= max(2, numbers if self.head.spaced else 2 * numbers)
        # The word of a lone row may be a slip, as in x1,2,3.
        return bool(words) and sum(row.fields >= self.width and row.kinds[-1] != "w" for row in lines) > 1

    def _skip_headings(self) -> None:
        while self.body and self.options.header is not False and self._is_heading(self.body[0]):
            self.above.append(self.body.pop(0))
        last = self.above[-1] if self.above else None
        below = [row for row in self.head.lines if not last or row.line > last.line]
        if self.labels:
            self.body = [row for row in below if not row.marked or self.head.could_be_labelled(row, self.labels)]
        if not self.body or self.options.header is False:
            return
        # One name speaks for one column, but a line such as Run 7 is a title.
        if last and last.fields == 1 and last.line + 1 == self.body[0].line and not re.search(r" \d+$", last.text):
            self.refuse_if_pairs()
        self.header = self._find_header(comments=below[: below.index(self.body[0])])
        if self.header is self.body[0]:
            self.above.append(self.body.pop(0))

    def _is_heading(self, row: Row) -> bool:
        """Whether it has words, and could not be a row of the table with values bad or missing."""
        named = any(map(self.head.is_names, self.above))
        names_follow = not named and any(self.head.is_names(each) or _count_unnamed(each) for each in self.body[1:2])
        if "n" in row.kinds[self.first :]:
            if named or not is_word(row, self.blank) or (self.labels and self.head.fits(row)):
                return False
            return names_follow or (row.width != self.width and (not self.labels or self.head.is_title(row)))
        if 0 < row.width <= self.first or (named and row.width == 1 < self.width):
            has_empty_values = row.fields >= self.width and not row.text.startswith(" ")
            return names_follow or not (has_empty_values and (self.labels or named))
        words = [cell for column, cell in enumerate(row.cells) if column >= self.first and is_word(row, column)]
        return any(not (named and _FAILED_VALUE.fullmatch(word)) for word in words)

    def _find_header(self, comments: list[Row]) -> Row | None:
        """The row that names the columns: one of words, a comment, or the first of numbers."""
        head, row, asked = self.head, self.body[0], self.options.header
        corner = _count_unnamed(row) > self.blank
        names = row.cells[max(self.first, self.blank + corner) : row.width]
        doubtful = self._could_be_names(names, expected=bool(self.labels))
        for each in reversed(self.above):
            is_far = each.line + 1 < row.line and head.is_title(each)
            if is_far and (each is not self.above[-1] or ((doubtful or corner) and " " in each.text)):
                continue
            lines_up = each.fields == row.fields or not (head.spaced or head.is_title(each))
            if each.width == self.width or (each.width > self.width and lines_up):
                return each
        # pandas and R leave the corner empty, above the labels.
        ascending = all(map(str.isdecimal, names)) and names == sorted(set(names), key=int)
        above_labels = self.labels and (doubtful or (ascending and not row.quoted and self.options.index is None))
        if corner and (above_labels or row.quoted == len(row.cells) or _count_from(0, names)):
            return row
        if self.above and (self.labels or asked) and self.above[-1].width >= self.width - (self.first or 1):
            short = self.above[-1]  # Or they leave it out.
            is_enough = self.labels or short.width > 1 or self._lacks_a_name()
            if (is_enough and not head.is_title(short)) or (asked and short.width > 1 and not doubtful):
                return short
        for each in reversed(comments):  # np.savetxt writes its header as a comment.
            cells = each.width - (head.spaced and each.cells[0] in ("#", "%"))
            other_counts = (len(each.text.split()) - 1, each.width, each.width + self.first * (each.width > 1))
            if cells == (self.width if head.spaced else row.fields):
                if not (doubtful and (self.labels or head.is_title(each) or "." in self.body[1].text)):
                    return each
            elif asked and self.width in other_counts and not self._could_be_names(names, expected=True):
                return each
        if asked or (row.marked and doubtful and not head.spaced):
            return row
        # Between blanks, # is a token like any other, but the words of a title could be one label.
        odd_label = (row.width > self.width and head.is_title(row)) if head.spaced else (corner or row.marked)
        if doubtful or (self.labels and odd_label):
            raise ContentError(f"row {row.line} ({row.text!r}) could be a header or data; set header to true or false")
        return None

    def _could_be_names(self, names: list[str], *, expected: bool) -> bool:
        """Whether the first row's numbers count the columns or, where names are expected, differ from those below."""
        values, whole = _magnitudes(names), all(map(str.isdecimal, names))
        if len(self.body) < 2 or not 0 < len(set(values)) == len(names):
            return False
        if whole and self.body[0].quoted == len(self.body[0].cells) > self.body[1].quoted:
            return True
        if not (expected or _count_from(0, names)):
            return False
        below = [cell.lstrip("+-") for row in self.body[1:] for cell in row.cells[self.first : row.width]]
        if _count_from(0, names):
            return len(names) > 1 or not any(map(str.isdecimal, below))
        are_years = whole and all(1900 <= value <= 2100 for value in values)
        lack_fractions = whole and len(self.body) > 2 and 2 * sum(map(str.isdecimal, below)) < len(below)
        are_far_larger = values == sorted(values) and values[0] >= 4 * max([25, *_magnitudes(below)])
        return are_years or (len(names) > 1) + lack_fractions + are_far_larger >= 2

    def _has_numbers_as_labels(self) -> bool:
        """pandas and R leave a column of numbers unnamed if it labels the rows, and R quotes its cells alone."""
        quoted = all(row.quoted == 1 and re.match(r'"[0-9]+"', row.text) for row in self.body)
        if self.header in self.above and self.header.width == self.width:
            unnamed = min(_count_unnamed(row) for row in self.above if row is self.header or self.head.is_names(row))
            if unnamed <= self.blank + 1:
                return unnamed == self.blank + 1
        elif self._lacks_a_name():
            from_zero = not self.head.spaced and self.width > 2 and _count_from(0, [row.cells[0] for row in self.body])
            if self.options.header or quoted or from_zero:
                return True
        elif not quoted:
            return False
        raise ContentError(
            f"column {self.blank + 1} has no name, so it could label the rows or be data; "
            "set index to true, false or the number of such columns, or header to true if only the others are named"
        )

    def _lacks_a_name(self) -> bool:
        """Whether there are names for all columns but the first, whose cells could number the rows."""
        short = [row for row in self.above if row.width == self.width - 1]
        short = [row for row in short if self.head.spaced or row.fields < self.body[0].fields]
        firsts = [row.cells[0] for row in self.body if short]
        if not short or not all(re.fullmatch(r"-?\d+", cell) for cell in firsts):
            return False
        counted = len(firsts) > 1 and not self.is_pairs() and (_count_from(0, firsts) or _count_from(1, firsts))
        is_header = short[-1] is self.header or not self.head.is_title(short[-1])
        return bool(short[-1].quoted and self.body[0].quoted) or (is_header and (counted or self.width > 2))


def _count_unnamed(row: Row) -> int:
    return next((column for column, cell in enumerate(row.cells) if cell not in ("", "Unnamed: 0")), 0)


def _count_from(start: int, cells: list[str]) -> bool:
    return bool(cells) and cells == [str(start + offset) for offset in range(len(cells))]


def _magnitudes(cells: list[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"\d+([.,]\d+)?(e[-+]\d+)?", cell)]
