"""The options that settle what a CSV file leaves open."""

from dataclasses import dataclass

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

    @classmethod
    def parse(cls, header: object = None, delimiter: object = None, decimal: object = None) -> "CsvOptions":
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
        return cls(header, delimiter, decimal)
