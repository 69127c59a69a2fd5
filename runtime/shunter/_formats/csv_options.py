"""The options that settle what a CSV file leaves open."""

import re
from dataclasses import dataclass
from typing import Self

from shunter._errors import ArgumentError

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def is_delimiter(text: str) -> bool:
    return len(text) == 1 and text.isascii() and not text.isalnum() and text not in '\0\r\n"./+-#%'


@dataclass(frozen=True, slots=True)
class CsvOptions:
    """None leaves an option to be told from the file. A space as delimiter stands for any run of blanks."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    index: int | None = None  # How many columns label the rows.

    @classmethod
    def parse(
        cls, header: object = None, delimiter: object = None, decimal: object = None, index: object = None
    ) -> Self:
        """Checks what a user gave, as Python values or as the strings of a query or command line."""
        if isinstance(header, str):
            header = _BOOLEANS.get(header.lower(), header)
        if not (header is None or isinstance(header, bool)):
            raise ArgumentError(f"header must be true or false, not {header!r:.40}")
        if isinstance(delimiter, str):
            delimiter = _DELIMITER_NAMES.get(delimiter, delimiter)
        if not (delimiter is None or (isinstance(delimiter, str) and is_delimiter(delimiter))):
            raise ArgumentError(
                f"delimiter must be 'tab', 'space' or one character such as ',' or ';', not {delimiter!r:.40}"
            )
        if not (decimal is None or (isinstance(decimal, str) and decimal in (".", ","))):
            raise ArgumentError(f"decimal must be '.' or ',', not {decimal!r:.40}")
        columns = str(index).lower()
        if columns in _BOOLEANS:
            columns = "1" if _BOOLEANS[columns] else "0"
        if not (index is None or re.fullmatch("[0-9]{1,3}", columns)):
            raise ArgumentError(f"index must be true, false or a number of columns up to 999, not {index!r:.40}")
        return cls(header, delimiter, decimal, None if index is None else int(columns))
