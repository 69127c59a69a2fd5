"""Where the numbers are in a CSV file, judged from its first rows.

Every line and column is data unless it provably is not, and the proof is a word where a number or a date would have to
be. Where two readings remain, the error names the option that settles them.
"""

import re
from collections import Counter

from shunter._errors import ContentError
from shunter._formats.csv_options import CsvOptions
from shunter._text import Row, csv_head

_HEAD_ROWS, _HEAD_CELLS = 100, 24
# No proof: a number with a currency, a unit or a slip, such as $5, 12 kg or 1O; or under a header, a stand-in for one.
_CURRENCY = r"([^\w#]{0,3}|[A-Za-z.$]{2,3} (?=.*\d[.,]\d\d$))"
_BAD_NUMBER = re.compile(_CURRENCY + r"(?!\d+\.\d\d?\.\d\d)\d([\dO.,'\s\uff0e]*\d)?([^\d.]{0,4}\.?|[a-zA-Z/]+)")
# Surely a value, and no label: $1.50, 2.5%, 1.2E-3 A, 1.5±0.1, 1+2j or tensor(0.9).
_VALUE = re.compile(r"-?[$€£][\d.,]+|\(?-?\d[\d.e-]*(\.\d+%|[eE]\S+ \w+| ?±.*|[-+][\d.e]+[ij]\)?)|(tensor|np\.\w+)\(.*")
_STAND_IN = re.compile(r"(?i)n\.?d\.?|err(or)?|missing|unknown|invalid|nil|tbd|<\w+|\*+|(err:|[ilo]|about )[\d.,]+")
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_DATE = re.compile(r"\d{4}([-/][01]|[/Q])\d|\d\d?([-/.]\w+[-/.]|:)\d\d|####|" + _MONTH + r"[ -]\d")
_SENTENCE = re.compile(r"([#%] *[a-z]{4,}|([#%] *)?[A-Z][a-z]+)[,:]? (.* )?[a-z\d]")


class NoNumbersError(ContentError):
    """Text without a row of numbers, which may not have been meant as CSV at all."""


class Grid:
    """The numbers fill the columns from `first` up to `width`. `body` is their first rows, and `above` is skipped."""

    def __init__(self, text: memoryview, first_line: int, delimiters: str, options: CsvOptions, width: int) -> None:
        self.delimiter, self.lines, rows = _split(text, first_line, delimiters, options.index or 1)
        self.spaced, self.asked = self.delimiter == " ", options.header
        self._find_columns(rows, options.index, width)
        self._find_rows()
        if options.index is None and self.blank + 1 < self.width and self._has_unnamed_labels():
            self.first, self.labels = self.blank + 1, 1
            self._find_rows()

    def _find_columns(self, rows: list[Row], index: int | None, stated_width: int) -> None:
        """The first column labels the rows if words outnumber its numbers. Otherwise the words are bad cells."""
        numeric = [row for row in rows if "n" in row.kinds] or rows
        votes = Counter(row.width for row in reversed(numeric) for _ in range(row.kinds.count("n") or 1))
        self.width = stated_width or max(votes, key=votes.__getitem__, default=1)
        self.full = [row for row in self.lines if row.width == self.width]
        self.blank = blank = min(map(_unnamed, self.full)) if rows[1:] and not index else 0
        numeric = [row for row in numeric if row in self.full and "n" in row.kinds[blank + 1 :]]
        self.words = {row.cells[blank] for row in numeric if _is_word(row, blank)}
        if numbers := sum(row.kinds[blank] == "n" or bool(_VALUE.fullmatch(row.cells[blank])) for row in numeric):
            self.words = {word for word in self.words if word[0] not in "#%" and not _STAND_IN.fullmatch(word)}
        self.labels = int(len(numeric) > 1 and len(self.words) > numbers) if index is None else index
        self.first, dates = blank + self.labels, [_DATE.match(row.cells[0]) for row in numeric if not row.marked]
        self.dated = len(dates) > 1 and all(dates)

    def _find_rows(self) -> None:
        """They begin below the last line that provably is no row. Settings such as Rate,1000 may stand above that."""
        self.header: Row | None = None
        self.above: list[Row] = []
        lines = [row for row in self.lines if not row.marked and self.asked is not False]
        for count, row in enumerate(lines, 1):
            if self._is_heading(row):
                self.above, self.header = lines[:count], row if self.is_names(row) else self.header
            elif (row in self.full or not _is_word(row, self.blank)) if "n" in row.kinds else self.header in self.full:
                break
        if not (rest := [row for row in self.lines if not self.above or row.line > self.above[-1].line]):
            raise NoNumbersError("the CSV text has no rows of numbers")
        rows = [row for row in rest if not (row.text[:2] == "# " and self._is_title(row))]
        rows = [row for row in rows if not (row.marked and self.dated) or _DATE.match(row.text)]
        labelled = [row for row in self.full if self.labels and "w" not in row.kinds[self.first :]]
        self.body = [row for row in rows if not row.marked or row in labelled] or rest
        # An empty row is padding below a title, and missing values below a header.
        is_wide = any(row.width >= max(2, self.width - self.labels) for row in self.above)
        self.first_line = self.above[-1].line + 1 if is_wide else (rows or rest)[0].line
        titles = self.lines[: self.lines.index(self.body[0])]
        if self.asked is not False and not self.header:
            self._weigh_first_row(titles[-1] if titles else None)
        for row in self.above if self.spaced else titles + self.above:  # A named column is data, even without values.
            if self.width < row.width == self.body[0].fields and not self._is_title(row):
                self.width, self.header = row.width, row

    def _is_heading(self, row: Row) -> bool:
        if "n" in row.kinds and _unnamed(row) > self.blank:  # pandas and R leave this corner empty, above the labels.
            keys = _floats(names := row.cells[max(self.first, _unnamed(row)) : row.width])
            whole, rise = "".join(names).isalnum(), len(keys) > 1 and keys == sorted(keys)
            fit = (self.labels and whole + rise > row.quoted) or row.quoted == len(row.cells) > self.lines[-1].quoted
            return bool(((fit or _counts_from_zero(names)) and not self.header) or (self.labels and "w" in row.kinds))
        if "n" in row.kinds[self.first :]:  # A title may hold numbers, but among labels it could be a short row.
            is_row = (self.labels and self.words) or row in self.full or (self.header and row.fields == self.width)
            return not is_row and _is_word(row, self.blank)
        if self.dated:
            return not (_DATE.match(row.cells[0]) or re.fullmatch("[wn]m+|n *", row.kinds))
        if row.width <= self.first:  # A lone word with empty cells could be a label without values.
            return _is_word(row, 0) and (not row.text.endswith((self.delimiter, '""')) or self._names_labels(row))
        first = max(self.first, _unnamed(self.header), self.width - self.header.width) if self.header else self.first
        words = [cell for column, cell in enumerate(row.cells) if column >= first and _is_word(row, column)]
        if self.header in self.full:
            return not all(map(_STAND_IN.fullmatch, words))
        return bool(words or (self.labels and {*row.kinds} == {"w"}))  # Such names as 1st and 10% are words here.

    def _names_labels(self, row: Row) -> bool:
        """Under several levels of names, pandas gives the name of the labels a row of its own."""
        levels = [r in self.above and r.width >= self.width - self.spaced for r in self.lines if r.line < row.line]
        return len(levels) > 1 and all(levels) and row.width == 1 and not re.search(r"\d", row.text)

    def is_names(self, row: Row) -> bool:
        """The labels may lack a name. One word could be a title, and a repeated or merged one groups those below."""
        count = row.width - (self.spaced and row.text[:2] in ("# ", "% "))
        is_group = row.fields == self.width > 2 and (not row.cells[-1] or (self.labels and len({*row.cells[-2:]}) == 1))
        fits = max(self.width - max(self.first, 1), min(self.width, 2)) <= count <= self.width
        return fits and not (is_group or self._is_title(row) or (count < self.width and row.cells[0].endswith(":")))

    def _is_title(self, row: Row) -> bool:
        """Whether it is set apart from rows that are not, or is a sentence that the delimiter only happens to split."""
        filled = {each.line for each in self.lines}
        is_apart = row.line + 1 not in filled and max(filled) - 1 in filled and "\n" not in row.text
        is_phrase = self.spaced or row.width == 1 or (f"{self.delimiter} " in row.text and not row.quoted)
        return is_apart or bool(is_phrase and _SENTENCE.match(row.text))

    def _weigh_first_row(self, title: Row | None) -> None:
        """Numbers can be names too. They are taken for names only if `header` or a # says that there are some."""
        row, below = self.body[0], self.body[1:]
        signs = _signs_of_names(row, below, self.first, title) + bool(self.labels or self.asked)
        is_marked, has_corner = row.marked and not self.spaced, _unnamed(row) > self.blank and not self.spaced
        lacks_date = below[1:] and all(_DATE.match(each.cells[0]) for each in below) and not _DATE.match(row.cells[0])
        has_room = title and (title.fields >= self.width - 1 or (title.marked and title.text.count(" ") == self.width))
        is_tied = self.asked and signs > 1 and row.width == self.first + 1 and title and self._is_title(title)
        is_header = (signs > 2 or not has_room or has_corner > self.labels) if self.asked else is_marked and signs > 2
        # R quotes every name and every label, and has no name for the labels.
        by_r = title and title.quoted == self.width - 1 and all(each.quoted == self.first == 1 for each in self.body)
        if by_r or (title and title.marked and self.is_names(title) and (signs < 3 or not self.spaced)):
            self.header = title
        elif {*"nw"} <= {*row.kinds} and not (row in self.full or self.is_names(row)):
            return  # It is neither names nor a row, so the native reader refuses it.
        elif is_header and self.header not in self.full:
            self.header, self.first_line, self.above, self.body = row, row.line + 1, [*self.above, row], below or [row]
            if below and self.asked and (row.width == 1 < row.fields or self._is_title(row)):  # Names may follow it.
                self._weigh_first_row(row)
        elif signs > 2 or is_tied or (self.labels and not self.asked and (is_marked or has_corner or lacks_date)):
            way_out = "delete the line above it, and " * bool(self.asked) + "set header to true or false"
            raise ContentError(f"row {row.line} ({row.text!r}) could be a header or data; {way_out}")

    def _spans_the_columns(self, row: Row) -> bool:
        is_merged = row.fields == self.width and not self.spaced and sum(map(bool, row.cells)) > 1
        return (row in self.full or is_merged) and not self._is_title(row)

    def _has_unnamed_labels(self) -> bool:
        """pandas and R leave a column of numbers unnamed if it labels the rows, and R quotes its cells alone."""
        unnamed = [_unnamed(row) - self.blank for row in self.above if self._spans_the_columns(row)]
        if unnamed[:1] == [1] and (all(unnamed) or self._names_labels(self.above[-1])):
            return True
        firsts, last = [row.cells[0] for row in self.body], self.header or next(reversed(self.above), None)
        are_ids = not self.labels and all(map(str.isdecimal, firsts)) and len(set(firsts)) == len(firsts)
        doubt = is_quoted = are_ids and not unnamed and all(row.quoted == 1 and row.text[0] == '"' for row in self.body)
        if are_ids and last in self.above and (last.width if self.spaced else last.fields) == self.width - 1:
            by_pandas = not self.spaced and self.width > 2 and _counts_from_zero(firsts)
            if is_quoted or by_pandas or (self.asked and not self._is_title(last)):
                return True
            are_counts = firsts[:2] in (["0", "1"], ["1", "2"]) and not re.match(r"\d,\d+($|[eE])", self.body[0].text)
            doubt = (self.width > 2 or are_counts) and not self._is_title(last)
        doubt = doubt or (are_ids and any(map(self._names_labels, self.above[-1:])))
        if doubt or min(unnamed, default=0) > 1 or (are_ids and unnamed[:1] == [1]):
            raise ContentError(f"column {self.first + 1} has no name, so it could be labels; set index or header")
        return False


def _split(text: memoryview, first_line: int, delimiters: str, labels: int) -> tuple[str, list[Row], list[Row]]:
    """The delimiter that finds values in the lower rows, where no titles are; its lines; and those but comments."""
    tried = []
    for delimiter in delimiters:
        lines = csv_head(text, delimiter, first_line, _HEAD_ROWS, _HEAD_CELLS + labels)
        rows = [r for r in lines if not r.marked or (re.fullmatch(".[nm ]+", r.kinds) and r.text[:2] != "# ")] or lines
        if not any("w" in row.kinds for row in lines):
            return delimiter, lines, rows
        split = rows[len(rows) * 2 // 3 :]
        if not delimiter == delimiters[0] == "\t":  # That order asks for decimal commas, even in a single column.
            split = [row for row in split if row.kinds[1:] or row.text[-1] == delimiter]
        is_rare = delimiter not in (", " if delimiters[0] == "," else ",")  # Labels often hold the others.
        fit = [row for row in split if "w" not in row.kinds[-1 if is_rare else labels :]]
        header_agrees = sum(row.width == fit[0].width and not _SENTENCE.match(row.text) for row in rows[:3] if fit)
        score = (len(fit), delimiter == "\t", header_agrees * (delimiter != " "), delimiter == ";")
        tried.append((score if fit else (0, sum(row.kinds.count("n") for row in split)), delimiter, lines, rows))
    return max(tried, key=lambda each: each[0])[1:]


def _signs_of_names(row: Row, below: list[Row], first: int, title: Row | None) -> int:
    """How strongly a row's numbers look like the names of the columns, from 0 to 3."""
    names = row.cells[first : row.width]
    values = [cell.lstrip("+-") for each in below for cell in each.cells[first : each.width]]
    keys, integers, whole = _floats(names), sum(map(str.isdecimal, values)), "".join(names).isdecimal()
    are_years = whole and all(1900 <= key <= 2100 for key in keys)
    lack_fractions = whole and len(below) > 1 and 2 * integers < len(values)
    if lack_fractions and title and title.fields == row.width > 2 and not (title.cells[0] or title.cells[-1]):
        return 2  # They are under merged headings, which call for a second level.
    if not values or not 0 < len(set(keys)) == len(names):  # A pivot table repeats its years.
        return 2 * any(_is_word(row, at) or (are_years and values) for at in range(first or 1, len(row.cells)))
    if row.quoted == len(row.cells) > below[0].quoted or (_counts_from_zero(names) and (names[1:] or not integers)):
        return 3
    are_ordered = keys == sorted(keys) and (len(keys) > 1 or keys == [0])
    sizes = _floats(values) or [0]
    are_far = min(keys) >= 4 * max(25, *sizes) or (len(below) > 1 and min(sizes) >= 10 * max(1, *map(abs, keys)))
    next_row = sizes[: len(keys)]
    count_alone = len(keys) > 3 and _counts_from_zero(["0", *names]) and next_row != sorted(next_row)
    return min(2, 2 * are_years + are_ordered + lack_fractions + are_far + count_alone)


def _is_word(row: Row, column: int) -> bool:
    is_text = row.kinds[column : column + 1] == "w"
    return is_text and not (_BAD_NUMBER.fullmatch(row.cells[column]) or _VALUE.fullmatch(row.cells[column]))


def _unnamed(row: Row) -> int:
    """How many cells at its start are empty, or were before pandas read them."""
    return next((column for column, cell in enumerate(row.cells) if cell not in ("", "Unnamed: 0")), 0)


def _counts_from_zero(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(number) for number in range(len(cells))]


def _floats(cells: list[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"-?\d+([.,]\d+)?(e[-+]\d+)?", cell)]
