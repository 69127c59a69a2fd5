"""The options that settle what a CSV file leaves open."""

from dataclasses import dataclass
from typing import Any, Self

from shunter._errors import ArgumentError

DELIMITERS = {mark: mark for mark in map(chr, range(1, 128)) if not mark.isalnum() and mark not in '\r\n"./+-#%'}
DELIMITERS |= {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_CHOICES: dict[str, tuple[dict[str, Any], str]] = {
    "header": (_BOOLEANS, "true or false"),
    "delimiter": (DELIMITERS, "'tab', 'space' or one character such as ',' or ';'"),
    "decimal": ({".": ".", ",": ","}, "'.' or ','"),
    "index": (_BOOLEANS | {str(n): n for n in range(1000)}, "true, false or a number of columns up to 999"),
}


@dataclass(frozen=True, slots=True)
class CsvOptions:
    """None leaves an option to be told from the file. A space as delimiter stands for any run of blanks."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    index: int | None = None  # How many columns label the rows.

    @classmethod
    def parse(cls, **given: object) -> Self:
        """Checks what a user gave, as Python values or as the strings of a query or command line."""
        for name, value in given.items():
            choices, wanted = _CHOICES[name]
            is_row_number = name == "header" and not isinstance(value, bool | str)  # To pandas, 0 means the first row.
            if value is not None and (is_row_number or str(value).lower() not in choices):
                raise ArgumentError(f"{name} must be {wanted}, not {value!r:.40}")
        return cls(**{name: _CHOICES[name][0].get(str(value).lower()) for name, value in given.items()})
