"""Where the numbers are in a CSV file.

Every line and column is data unless it provably is not, and the proof is a word where a number would have to be. Where
two readings remain, the error names the option that settles them. The native reader holds later lines to the layout.
"""

import re
from collections import Counter

from shunter import _text
from shunter._errors import ContentError
from shunter._formats.csv_options import CsvOptions
from shunter._text import Row

_HEAD_ROWS, _HEAD_CELLS = 100, 24
# These prove nothing: one number with a sign, a unit or a slip, such as $5, 12 kg or 1O. A date has several numbers.
_NEARLY_A_NUMBER = re.compile(r"[^\w#]{0,3}(?!\d+\.\d\d?\.\d\d)\d([\dO.,'\s\uff0e]*\d)?([^\d.]{0,4}|[a-zA-Z/]+)")
# Nor do these, once the columns have their names.
_FAILED_VALUE = re.compile(r"(?i)n\.d\.?|err(or)?|missing|unknown|invalid|nil|tbd|[ilo][.,]?\d+|(?-i:[a-z.]+) [\d.,]+")


class NoNumbersError(ContentError):
    """Text without a row of numbers, which may not have been meant as CSV at all."""


class Grid:
    """The numbers fill the columns from `blank + labels` up to `width`. `body` is their first rows."""

    def __init__(self, text: memoryview, first_line: int, delimiters: str, options: CsvOptions) -> None:
        self.delimiter, self.lines = _split(text, first_line, delimiters, options.index or 0)
        self.body = [row for row in self.lines if not row.marked]
        numeric = [row for row in self.body if "n" in row.kinds]
        if len(numeric) < 2:  # The labels may all begin as comments do, such as #ff0000.
            tagged = [row for row in self.lines if re.match(r"[#%]\S", row.cells[0]) and re.fullmatch("wn+", row.kinds)]
            numeric = tagged if tagged[1:] else numeric or self.lines
        widths = Counter(row.width for row in reversed(numeric) for _ in range(1 + row.kinds.count("n")))
        self.width = max(widths, key=widths.__getitem__, default=1)
        indent = min((len(row.kinds) - len(row.kinds.lstrip()) for row in numeric), default=0)
        self.blank = indent if self.body[1:] and not options.index and indent < min(self.width, _HEAD_CELLS) else 0
        self.header: Row | None = None
        self.above: list[Row] = []
        self.counted_rows = self._counted_rows() if options.index in (None, 1) else None
        if self.counted_rows is not None:
            self.labels, self.header, self.above, self.body = 1, self.lines[0], self.lines[:1], self.lines[1:]
            return
        self.labels = self._has_words_as_labels() if options.index is None else options.index
        while self.body and options.header is not False and self._is_heading(self.body[0], options.header):
            self.above.append(self.body.pop(0))
        below = self.lines[self.lines.index(self.above[-1]) + 1 :] if self.above else self.lines
        self.body = [row for row in below if not row.marked or self._is_labelled_row(row)]
        if not self.body:
            raise NoNumbersError("the CSV text has no rows of numbers" + (f": {below[0].text!r}" if below else ""))
        if options.header is not False:
            comments = [] if any(map(self._is_names, self.above)) else below[: below.index(self.body[0])]
            self._find_header(self.above + comments, options.header)
        if options.index is None and self.blank + 1 < self.width:
            self.labels = self._has_unnamed_labels(options.header) or self.labels

    @property
    def has_pairs(self) -> bool:
        """Whether each row is two integers without names, which could be one number with a decimal comma."""
        unnamed = self.width == 2 and self.delimiter == "," and not (self.header and self.header.width == 2)
        return unnamed and all(re.fullmatch(r"(.*[^,] )?-?\d+,\d+", row.text) for row in self.body)

    @property
    def has_one_name(self) -> bool:
        """A line such as Run 7 is a title."""
        lone = (row for row in self.above if row.fields == 1 and row.line + 1 == self.body[0].line)
        return any(not re.search(r" \d+$", row.text) for row in lone)

    def _counted_rows(self) -> int | None:
        """word2vec's first line counts the rows and the columns, and a token of any text begins each row."""
        counts = self.lines[1:] and re.fullmatch(r"([0-9]{1,18}) ([0-9]+) *", self.lines[0].text)
        if not counts or min(row.width for row in self.lines[1:]) != int(counts[2]) + 1:
            return None
        self.width = int(counts[2]) + 1
        return int(counts[1]) if self.width > 2 or self._has_words_as_labels() else None

    def _has_words_as_labels(self) -> bool:
        """Whether the first column is words, and not numbers of which some are bad or missing."""
        column = self.blank
        rows = [row for row in self.lines if row.width == self.width and "n" in row.kinds[column + 1 :]]
        words = {row.cells[column] for row in rows if _is_word(row, column) and row.cells[0][:2] != "# "}
        numbers = sum(row.kinds[column] == "n" for row in rows)
        if numbers:
            words = {word for word in words if word[0] not in "#%" and not _FAILED_VALUE.fullmatch(word)}
        return len(rows) > 1 and len(words) > (numbers if self.delimiter == " " else max(numbers, 2 * numbers - 1))

    def _is_heading(self, row: Row, asked: bool | None) -> bool:
        first, named = self.blank + self.labels, any(map(self._is_names, self.above))
        if "n" in row.kinds[first:]:
            is_odd = row.width != self.width and (not self.labels or self.is_prose(row))
            return not named and _is_word(row, self.blank) and is_odd
        if 0 < row.width <= first:  # a title, unless it is a label whose values are missing
            names_follow = any(self._is_names(each) or _unnamed(each) for each in self.body[1:2])
            names_follow |= bool(asked) and all(map(self.is_prose, self.above))
            return row.fields < self.width or row.text[0] == " " or (not named and (names_follow or not self.labels))
        if self.labels and not named and re.fullmatch("ww+", row.kinds) and row.cells[-1][-1].isalpha():
            return True  # names such as 1st or 3M, after the name of the labels
        words = [cell for column, cell in enumerate(row.cells) if column >= first and _is_word(row, column)]
        return any(not (named and _FAILED_VALUE.fullmatch(word)) for word in words)

    def _is_labelled_row(self, row: Row) -> bool:
        """For a line that begins with # or %."""
        fits = row.width == self.width and "w" not in row.kinds[self.labels :]
        return bool(self.labels) and fits and not (row.cells[0].startswith("# ") and ", " in row.text)

    def _is_names(self, row: Row) -> bool:
        fits = max(self.width - self.labels, min(self.width, 2)) <= row.width <= self.width
        return fits and "n" not in row.kinds and not self.is_prose(row)

    def is_prose(self, row: Row) -> bool:
        """Whether it is written as a title is, or set apart from the rows."""
        if row.quoted and (row.width > 1 or row.fields == 1):
            return False
        if not any(each.line == row.line + 1 for each in self.lines):
            return True
        if self.delimiter == " " or row.width == 1:
            return re.match(r'([#%] *[a-z]{4}|([#%] *|")?[A-Z][a-z]).* [a-z\d]', row.text) is not None
        return f"{self.delimiter} " in row.text and f"{self.delimiter} " not in self.body[-1].text

    def _count_names(self, row: Row) -> int:
        if row.marked and row.width == 1:  # np.savetxt writes its header as a comment, in any form
            return len(row.text.lstrip("#% ").split()) or 1
        return row.width - (row.marked and self.delimiter == " " and row.cells[0] in ("#", "%"))

    def _find_header(self, above: list[Row], asked: bool | None) -> None:
        """It is the last line with a name for each column, unless that may be a title and the first row the names."""
        row, spaced = self.body[0], self.delimiter == " "
        least = max(1, self.width - max(self.blank + self.labels, self.width > 2 or bool(asked)))
        for each in above:
            count = self._count_names(each)
            lines_up = count == row.fields and not (spaced and each.marked)
            if count >= least and (count <= self.width or lines_up or (asked and each.line + 1 == row.line)):
                self.header = each
        if not self.header or self.is_prose(self.header) or self._count_names(self.header) < min(self.width, 2):
            self._weigh_first_row(row, asked)
        # A column that has a name is data, even if it has no values.
        has_names = self.header and not self.is_prose(self.header)
        if has_names and self.header and self.width <= self._count_names(self.header) == self.body[0].fields:
            self.width, self.blank = self.body[0].fields, min(self.blank, _unnamed(self.header))

    def _weigh_first_row(self, row: Row, asked: bool | None) -> None:
        """Numbers can be names too."""
        is_marked = row.marked and self.delimiter != " "  # between blanks, # is a token like any other
        corner = _unnamed(row) > self.blank  # pandas and R leave it empty, above the labels
        names = row.cells[self.blank + max(self.labels, corner) : row.width]
        doubtful = self._could_be_names(names, expected=bool(self.labels or asked))
        are_keys = self.labels and corner and not row.quoted and ("w" in row.kinds or _ascend(names))
        under_corner = corner and (doubtful or are_keys or row.quoted > 1 or _counts_from(0, names))
        if under_corner or (asked and not self.header) or (doubtful and (asked or is_marked)):
            self.header = self.body.pop(0) if self.body[1:] else row
            self.above.append(row)
        elif doubtful or (self.labels and (is_marked or (corner and not row.quoted))):
            raise ContentError(f"row {row.line} ({row.text!r}) could be a header or data; set header to true or false")

    def _could_be_names(self, names: list[str], *, expected: bool) -> bool:
        """Whether the first row's numbers count the columns or, where names are expected, differ from those below."""
        if len(self.body) < 2 or not 0 < len(set(values := _magnitudes(names))) == len(names):
            return False
        whole = all(map(str.isdecimal, names))
        if whole and self.body[0].quoted == len(self.body[0].cells) > self.body[1].quoted:
            return True
        if not (expected or names[0] == "0"):
            return False
        below = [cell.lstrip("+-") for row in self.body[1:] for cell in row.cells[self.blank + self.labels : row.width]]
        if _counts_from(0, names):
            return len(names) > 1 or not any(map(str.isdecimal, below))
        are_years = whole and all(1900 <= value <= 2100 for value in values)
        lack_fractions = whole and len(self.body) > 2 and 2 * sum(map(str.isdecimal, below)) < len(below)
        are_far_larger = values == sorted(values) and values[0] >= 4 * max([25, *_magnitudes(below)])
        return expected and (are_years or (len(names) > 1) + lack_fractions + are_far_larger >= 2)

    def _has_unnamed_labels(self, asked: bool | None) -> bool:
        """pandas and R leave a column of numbers unnamed if it labels the rows, and R quotes its cells alone."""
        firsts = [row.cells[0] for row in self.body]
        last = self.above[-1] if self.above and not (self.header and self.header.marked) else None
        quoted = all(row.quoted == 1 and re.match(r'"[0-9]+"', row.text) for row in self.body)
        if last and last.width == self.width:
            unnamed = min(_unnamed(row) for row in self.above if row is last or self._is_names(row)) - self.blank
            if unnamed < 2:
                return unnamed == 1
        elif self.labels:
            return False
        elif last and last.width == self.width - 1 and all(re.fullmatch(r"-?\d+", cell) for cell in firsts):
            from_zero = self.delimiter != " " and self.width > 2 and _counts_from(0, firsts)
            is_title = self.is_prose(last) or (self.delimiter != " " and last.fields >= self.width)
            counted = len(firsts) > 1 and not self.has_pairs and (_counts_from(0, firsts) or _counts_from(1, firsts))
            if quoted or (from_zero and last.fields < self.width) or (asked and not is_title):
                return True
            if is_title or not (counted or self.width > 2):
                return False
        elif not quoted:
            return False
        raise ContentError(
            f"column {self.blank + self.labels + 1} has no name, so it could label the rows or be data; "
            "set index to true, false or the number of such columns, or header to true if only the others are named"
        )


def _split(text: memoryview, first_line: int, delimiters: str, labels: int) -> tuple[str, list[Row]]:
    """The delimiter that splits the most of the lower rows, where no titles are, into labels and numbers."""
    tried = []
    for delimiter in delimiters:
        lines = _text.csv_head(text, delimiter, first_line, _HEAD_ROWS, _HEAD_CELLS + labels)
        if not any("w" in row.kinds for row in lines):
            return delimiter, lines
        rows = [row for row in lines if not row.marked] or lines
        lower = rows[len(rows) * 2 // 3 :]
        split = [row for row in lower if "n" in row.kinds]
        if not delimiter == delimiters[0] == "\t":  # which asks for decimal commas, even in a single column
            split = [row for row in split if row.width > 1 or delimiter in row.text.lstrip(" ")]
        whole = sum("w" not in row.kinds.lstrip()[labels or 1 :] for row in split)
        # Labels often hold commas and spaces, so those lose a tie.
        score = (whole / len(lower), delimiter not in ", ") if whole else (0, sum(r.kinds.count("n") for r in split))
        tried.append((score, delimiter, lines))
    return max(tried, key=lambda each: each[0])[1:]


def _is_word(row: Row, column: int) -> bool:
    return row.kinds[column : column + 1] == "w" and not _NEARLY_A_NUMBER.fullmatch(row.cells[column])


def _unnamed(row: Row) -> int:
    """How many cells at its start are empty, or were before pandas read them."""
    return next((column for column, cell in enumerate(row.cells) if cell not in ("", "Unnamed: 0")), 0)


def _counts_from(start: int, cells: list[str]) -> bool:
    return bool(cells) and cells == [str(start + offset) for offset in range(len(cells))]


def _ascend(cells: list[str]) -> bool:
    """As the keys of columns do. One number alone must be whole."""
    values = _magnitudes(cells)
    return len(values) == len(cells) and values == sorted(values) and (len(cells) > 1 or "".join(cells).isdecimal())


def _magnitudes(cells: list[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"\d+([.,]\d+)?(e[-+]\d+)?", cell)]
