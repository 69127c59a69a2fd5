"""A tensor in text, whose dtype is chosen after its shape is known."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shunter import _text
from shunter._dtypes import BOOL, DTYPES, FLOAT64, INT64, UINT64, Array, DType, Shape, parse_dtype
from shunter._errors import ArgumentError, DTypeError
from shunter._formats.arrays import allocate

# The native code's bits for what the elements are.
BOOLEAN, INTEGER = 1, 2

_PROBLEMS = {
    "overflow": "does not fit",
    "rounded": "would be rounded in",
    "fraction": "is not a whole number, so it does not fit",
}


def parse_input_dtype(value: object) -> DType | None:
    try:
        return None if value is None else parse_dtype(value)
    except DTypeError as error:
        raise ArgumentError(f"input_dtype: {error}") from None


@dataclass(slots=True)
class TextTensor:
    """Checked text that is parsed when `to_array` is called. `declared_dtype` is a JSON "dtype" field."""

    shape: Shape
    declared_dtype: DType | None
    _number_dtype: DType
    _kinds: int
    _fill: Callable[[Array, int, bool], None]
    _name_place: Callable[[list[int]], str]
    _read_number: Callable[[], float] | None = None  # for a bare integer, which may be too long for any dtype

    @property
    def all_booleans(self) -> bool:
        return self._kinds == BOOLEAN

    @property
    def all_integers(self) -> bool:
        """Whether there are numbers, and none is written with a point or an exponent."""
        return self._kinds == INTEGER

    @property
    def is_csv(self) -> bool:
        """CSV has no way to write a vector or a scalar but as a matrix."""
        return self._number_dtype == FLOAT64

    @property
    def is_number(self) -> bool:
        """Whether it is a bare number, with no dtype stated."""
        return not self.shape and self.declared_dtype is None and not self.all_booleans

    def to_number(self) -> float:
        """A bare number, as the int or float that it would be in Python."""
        if self._read_number and self.all_integers:
            return self._read_number()
        number: float = self.to_array(INT64 if self.all_integers else FLOAT64, max_bytes=FLOAT64.itemsize).item()
        return number

    @property
    def default_dtype(self) -> DType:
        """The declared dtype; else bool for booleans, float32 for JSON and float64 for CSV."""
        if self.declared_dtype is not None:
            return self.declared_dtype
        return BOOL if self.all_booleans else self._number_dtype

    def to_array(self, dtype: DType | None = None, *, max_bytes: int, input_dtype: object = None) -> Array:
        """Parses to the first that is set: the declared dtype, `input_dtype`, `dtype`, the default.

        The first two are the user's own choice, so only they may round a tensor of integers.
        """
        asked = (self.declared_dtype, parse_input_dtype(input_dtype))
        chosen = next(each for each in (*asked, dtype, self.default_dtype) if each is not None)
        exact = self.all_integers and all(each is None for each in asked)
        memory = allocate("the parsed text", math.prod(self.shape) * chosen.itemsize, max_bytes)
        array = np.frombuffer(memory, chosen)
        try:
            self._fill(array, DTYPES.index(chosen), exact)
        except _text.Fault as fault:
            problem, place, number = fault.args
            way_out = self._way_out(problem, chosen)
            where = self._name_place(place)
            raise DTypeError(f"{where}: {number} {_PROBLEMS[problem]} {chosen}; {way_out}") from None
        return array.reshape(self.shape)

    def _way_out(self, problem: str, failed: DType) -> str:
        if problem == "overflow" and failed == FLOAT64:
            return "no input_dtype holds it"
        if self.declared_dtype is not None:
            return 'change its "dtype" field, which overrides input_dtype'
        wider = (UINT64 if failed == INT64 else INT64, FLOAT64) if self.all_integers else (FLOAT64,)
        names = " or ".join(each.name for each in wider if each != failed)
        return f"set input_dtype to a dtype that holds it, such as {names}"
