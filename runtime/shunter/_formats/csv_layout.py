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
_FAILED_VALUE = re.compile(
    r"(?i)n\.?d\.?|err(or)?|missing|unknown|invalid|nil|nat|tbd|[<\\]\w+|\*+|(err:|[ilo][.,]?|(?-i:[a-z.]+) )[\d.,]+"
)
_DATE = re.compile(r"([A-Z][a-z]{2} )?\d+([-/:Q]|\.\d\d?\.|, | [A-Z][a-z]{2} )")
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
        self.width, self.spaced = max(votes, key=votes.__getitem__, default=1), self.delimiter == " "
        self.full = [row for row in self.lines if row.width == self.width]
        self.blank = min(map(_unnamed, self.full), default=0) if rows[1:] and not options.index else 0
        self.labels = self._has_words_as_labels(numeric) if options.index is None else options.index
        self.first = self.blank + self.labels
        dates = [bool(_DATE.match(r.cells[0])) for r in numeric if r in self.full and not re.match(r"[#%]\w\w", r.text)]
        self.date_at = dates.index(True) if self.labels and sum(dates) > 1 and dates == sorted(dates) else None
        self._find_rows(options.header)
        if options.index is None and self.blank + 1 < self.width and self._has_unnamed_labels(options.header):
            self.labels, self.first = 1, self.blank + 1
            if self.header in self.full and not self.is_names(self.header):  # It groups the names in the next row.
                self._find_rows(options.header)

    def _has_words_as_labels(self, numeric: list[Row]) -> bool:
        """Whether the first column is words, and not numbers of which some are bad or missing."""
        rows = [row for row in numeric if row in self.full and "n" in row.kinds[self.blank + 1 :]]
        words = {row.cells[self.blank] for row in rows if _is_word(row, self.blank)}
        if numbers := sum(row.kinds[self.blank] == "n" for row in rows):
            words = {word for word in words if word[0] not in "#%" and not _FAILED_VALUE.fullmatch(word)}
        return len(rows) > 1 and len(words) > (numbers if self.spaced else max(numbers, 2 * numbers - 1))

    def _find_rows(self, asked: bool | None) -> None:
        """They begin below the last line that provably is no row. Settings such as Rate,1000 may stand above that."""
        self.header: Row | None = None
        self.above: list[Row] = []
        unmarked = [row for row in self.lines if not row.marked and asked is not False]
        for count, row in enumerate(unmarked, 1):
            if self._is_heading(row, asked):
                self.above, self.header = unmarked[:count], row if self.is_names(row) else self.header
            elif self.header in self.full or ("n" in row.kinds and (row in self.full or not _is_word(row, self.blank))):
                break
        if not (rest := [row for row in self.lines if not self.above or row.line > self.above[-1].line]):
            raise NoNumbersError("the CSV text has no rows of numbers")
        rows = [r for r in rest if not (r.marked and (self.date_at == 0 or (r.text[:2] == "# " and self._is_prose(r))))]
        labelled = [row for row in self.full if self.labels and "w" not in row.kinds[self.labels :]]
        self.body = [row for row in rows if not row.marked or row in labelled] or rest
        # An empty row is padding below a title, and missing values below a header.
        is_wide = self.above and self.above[-1].width >= max(2, self.width - self.labels)
        self.first_line = self.above[-1].line + 1 if is_wide else (rows or rest)[0].line
        titles = self.above + rest[: rest.index(self.body[0])]
        if asked is not False and not self.header:
            self._weigh_first_row(asked, titles[-1] if titles else None)
        for row in self.above if self.spaced else titles + self.above:
            if self.width < row.width == self.body[0].fields and not self._is_prose(row):
                self.width, self.header = row.width, row  # A column that has a name is data, even if it has no values.

    def _is_heading(self, row: Row, asked: bool | None) -> bool:
        header, named, commented = self.header, self.header in self.full, any(r.marked for r in self.full[:1])
        first = max(self.first, _unnamed(header), self.width - header.width) if header else self.first
        words = [cell for column, cell in enumerate(row.cells) if column >= first and _is_word(row, column)]
        if "n" in row.kinds and _unnamed(row) > self.blank:  # pandas and R leave this corner empty, above the labels.
            keys = _floats(names := row.cells[max(self.first, self.blank + 1) : row.width])
            rise = len(names) == len(keys) > 1 and keys == sorted(keys) and not row.quoted
            fit = rise or ("".join(names).isdecimal() and (len(names) > 1 or row.quoted != 1))
            are_names = _count_from_zero(names) or (fit and (self.labels or row.quoted or (asked and not commented)))
            return bool((self.labels and words) or (are_names and not header))
        if "n" in row.kinds[0 if named else self.first :]:  # A title may hold numbers; among labels it could be a row.
            has_cells = header and row.text.count(" ") > 1 if self.spaced else named and row.fields >= self.width
            below = (each for each in self.lines if each.line > row.line and each in self.full)
            lacks_values = has_cells and "w" not in row.kinds[1:] and "n" in next(below, row).kinds
            return not (self.labels or row in self.full or lacks_values) and _is_word(row, self.blank)
        if self.date_at == 0 and (named or row.fields >= self.width):  # Where dates label the rows, they decide.
            is_row = named and re.fullmatch("w[m ]*", row.kinds) and not (self.above[1:] and row.width == 1)
            return not (_DATE.match(row.cells[0]) or is_row)
        if row.width <= self.first:  # A lone word may be a label without values. Under two levels, it names the labels.
            is_short = row.fields < self.width or (self.spaced and row.text[-1] != " ")
            is_before_header = asked and not header and (self.width > 2 or not self.above)
            return is_short or is_before_header or (len(self.above) == 2 and _unnamed(self.lines[0]) > 0)
        are_odd_names = self.labels > 0 and not named and set(row.kinds) == {"w"}  # Such as 1st or 10%.
        return are_odd_names or any(not (named and _FAILED_VALUE.fullmatch(word)) for word in words)

    def is_names(self, row: Row) -> bool:
        """The labels may lack a name. One word could as well be a title, and a repeated one groups the names below."""
        count = row.width - (self.spaced and row.text[:2] in ("# ", "% "))
        is_doubtful = self._is_prose(row) or (self.labels and count > 2 and row.cells[-1] == row.cells[-2] != "")
        return max(self.width - max(self.first, 1), min(self.width, 2)) <= count <= self.width and not is_doubtful

    def _is_prose(self, row: Row) -> bool:
        """Whether it is written as a title is, or set apart from rows that are not."""
        filled = {each.line for each in self.lines}
        if row.line + 1 not in filled and max(filled) - 1 in filled and not (row.quoted and row.width >= self.width):
            return True
        if self.spaced or row.width == 1:
            return bool(_SENTENCE.match(row.text))
        return not row.quoted and f"{self.delimiter} " in row.text and f"{self.delimiter} " not in self.lines[-1].text

    def _weigh_first_row(self, asked: bool | None, title: Row | None) -> None:
        """Numbers can be names too. They are taken for names only if something else says that there is a header."""
        row, below = self.body[0], self.body[1:]
        is_marked = row.marked and (not self.spaced or self.width == 2)  # Word vectors have tokens such as #.
        signs = 2 if self.date_at and not asked else _signs_of_names(row, below, self.first)
        likely = signs + bool(self.labels or asked) > 2  # Where a header is expected, fewer signs will do.
        # Between blanks any comment has cells, so it is the header only if the first row is like the others.
        is_alike = not self.labels and row.cells[-1].isdecimal() <= self.body[-1].cells[-1].isdecimal()
        rival = title if asked and title and self._has_room_for_names(title) else None
        is_tied = rival and (rival.marked or self.labels) and row.width == self.first + 1 and self._is_prose(rival)
        if title and title.marked and self.is_names(title) and (is_alike or not self.spaced):
            self.header = title
        elif asked and {*"nw"} <= {*row.kinds} and not (row in self.full or self.is_names(row)):
            return  # It is neither names nor a row, so the native reader refuses it.
        elif (likely and (asked or (is_marked and not self.date_at))) or (asked and not rival):
            self.header, self.first_line, self.above, self.body = row, row.line + 1, [*self.above, row], below or [row]
        elif likely or (signs and is_tied) or (self.labels and (is_marked or _unnamed(row) > self.blank + row.quoted)):
            way_out = "delete the line above it, and " * bool(asked) + "set header to true or false"
            raise ContentError(f"row {row.line} ({row.text!r}) could be a header or data; {way_out}")

    def _has_room_for_names(self, row: Row) -> bool:
        if row.marked:  # np.savetxt writes its header as a comment, in any form.
            return row.width >= self.width - self.labels or 0 <= self.width - row.text.count(" ") <= self.labels
        return (row.fields if self.labels else row.width) >= self.width - 1

    def _has_unnamed_labels(self, asked: bool | None) -> bool:
        """pandas and R leave a column of numbers unnamed if it labels the rows, and R quotes its cells alone."""
        firsts, last = [row.cells[0] for row in self.body], self.header or next(reversed(self.above), None)
        doubt = quoted = not self.labels and all(row.quoted == 1 and re.match(r'"\d+"', row.text) for row in self.body)
        if len(self.above) == 3 and self.above[0] in self.full and self.above[2].width == 1 == _unnamed(self.above[0]):
            return True  # Under two levels of names, pandas gives the name of the labels a row of its own.
        if last in self.above and last in self.full:
            unnamed = min(_unnamed(row) for row in self.above if row is last or self.is_names(row)) - self.blank
            if not (doubt := unnamed > 1):
                return unnamed == 1
        elif last in self.above and last.width == self.width - 1 and not (self.labels or "." in "".join(firsts)):
            is_title = self._is_prose(last) or (last.fields > last.width and not self.spaced)
            by_pandas = not self.spaced and last.fields == last.width > 1 and _count_from_zero(firsts)
            if quoted or by_pandas or (asked and not is_title):
                return True
            could_label = len(set(firsts)) == len(firsts) and (self.width > 2 or firsts[:2] in (["0", "1"], ["1", "2"]))
            doubt = could_label and not is_title and not re.fullmatch(r"\d,\d+", self.body[0].text)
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
        # Labels often hold commas and spaces, and others only under a header such as gene,count, which lacks them.
        is_in_labels = lines[0].fields == 1 < lines[:2][-1].fields and re.fullmatch(r"\S+,\S+", lines[0].text)
        is_one_number = split and all(row.kinds[1:] == "n" and "," in row.cells[1] for row in split)
        if is_in_labels and is_one_number and delimiter == ";" and delimiters[0] == ",":
            raise ContentError(f"row {split[0].line} could be split at ';' or at ','; set delimiter")
        is_rare = delimiter not in (", " if delimiters[0] == "," else ",") and not (is_in_labels and delimiter != "\t")
        whole = sum("w" not in row.kinds.lstrip()[-1 if is_rare else labels or 1 :] for row in split)
        wins_tie = is_rare and delimiter != " " and not lower[-1].text.startswith(f"{delimiter},")  # a label
        score = (whole / len(lower), wins_tie) if whole else (0, sum(row.kinds.count("n") for row in split))
        tried.append((score, delimiter, lines, rows))
    return max(tried, key=lambda each: each[0])[1:]


def _signs_of_names(row: Row, below: list[Row], first: int) -> int:
    """How strongly a row's numbers look like the names of the columns, from 0 to 3."""
    names = row.cells[first : row.width]
    values = [cell.lstrip("+-") for each in below for cell in each.cells[first : each.width]]
    keys, integers, whole = _floats(names), sum(map(str.isdecimal, values)), "".join(names).isdecimal()
    if not values or not 0 < len(set(keys)) == len(names):
        return 2 * any(_is_word(row, column) for column in range(first, len(row.cells)))
    if row.quoted == len(row.cells) > below[0].quoted or (_count_from_zero(names) and (names[1:] or not integers)):
        return 3
    are_years = whole and 1900 <= min(keys) <= max(keys) <= 2100
    are_ordered = keys == sorted(keys) and (len(keys) > 1 or keys == [0])
    lack_fractions = whole and len(below) > 1 and 2 * integers < len(values)
    are_far_larger = min(keys) >= 4 * max([25, *_floats(values)])
    return min(2, 2 * are_years + are_ordered + lack_fractions + are_far_larger)


def _is_word(row: Row, column: int) -> bool:
    return row.kinds[column : column + 1] == "w" and not _NEARLY_A_NUMBER.fullmatch(row.cells[column])


def _unnamed(row: Row) -> int:
    """How many cells at its start are empty, or were before pandas read them."""
    return next((column for column, cell in enumerate(row.cells) if cell not in ("", "Unnamed: 0")), 0)


def _count_from_zero(cells: list[str]) -> bool:
    return bool(cells) and cells == [str(number) for number in range(len(cells))]


def _floats(cells: list[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if re.fullmatch(r"-?\d+([.,]\d+)?(e[-+]\d+)?", cell)]
