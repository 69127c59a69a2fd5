"""Prints a JSON tensor of many megabytes."""

from collections.abc import Iterator

from shunter._dtypes import Array
from shunter._formats import Bytes, write


def is_large(array: Array) -> bool:
    return array.size > 1 << 15


def print_large(array: Array) -> Iterator[Bytes]:
    return write(array, "json")
