"""Formulas that are recorded in one example give what the same code gives wherever their guards hold."""

import itertools
import operator

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from shunter._native import FORMULA_FUNCTIONS
from shunter._sizes import named
from shunter._sizes.recording import Recording, least, most

STEPS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, least, most),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge, operator.and_),
    lambda a, b: abs(a),
    lambda a, b: -a if b else a,
    lambda a, b: divmod(a, b)[1],
    lambda a, b: 1 << (a - 1).bit_length(),
    lambda a, b: a >> min(abs(b), 9),
    lambda a, b: len(range(min(a, 99))),
    lambda a, b: int(a / 3),
    lambda a, b: int(np.float32(a)),
    lambda a, b: sorted([a, b, 5])[1],
]
FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "is_zero": lambda a, _: a == 0,
    "not_negative": lambda a, _: a >= 0,
    "bit_length": lambda a, _: a.bit_length(),
    "two_to": lambda a, _: 1 << a,
}
LOW, HIGH = -3, 9


def computed(program, x, y):
    values = [x, y, 0, 1, 4, -2]
    for step, a, b in program:
        values.append(step(values[a % len(values)], values[b % len(values)]) + 0)
    return values


def replayed(recording, x, y):
    """The registers; None if the recording does not hold for these values."""
    registers = [x, y]
    for opcode, a, b in recording.formulas.instructions:
        name = FORMULA_FUNCTIONS[opcode]
        try:
            registers.append(a if name == "constant" else int(FUNCTIONS[name](registers[a], registers[b])))
        except (ZeroDivisionError, ValueError):
            return None
    return registers if all(registers[guard] for guard in recording.guards) else None


def recorded(program, x, y):
    recording = Recording({"x": x, "y": y}, lambda name, value: (LOW, HIGH))
    values = computed(program, *recording.fill((named("x"), named("y"))))
    return recording, recording.registers(values)


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(-3, 6), st.integers(-3, 6)), max_size=6),
    st.integers(LOW, HIGH),
    st.integers(LOW, HIGH),
)
def test_any_code_is_recorded_rightly(program, x, y):
    try:
        computed(program, x, y)
    except ZeroDivisionError:
        assume(False)
    recording, results = recorded(program, x, y)
    assert replayed(recording, x, y)
    for other in itertools.product(range(LOW, HIGH + 1), repeat=2):
        if registers := replayed(recording, *other):
            assert [registers[result] for result in results] == computed(program, *other)


def test_arithmetic_needs_no_guard_and_a_question_is_asked_once():
    recording, _ = recorded([(operator.mul, 0, 1), (operator.floordiv, -1, 4), (operator.lt, 0, 4), (min, 0, 4)], 2, 3)
    assert len(recording.guards) == 1
    assert [bool(replayed(recording, x, 7)) for x in (-3, 3, 4)] == [True, True, False]
