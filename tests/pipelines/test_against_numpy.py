"""Random programs with writes, views and changing Python state, run in NumPy, eagerly and compiled."""

import random
import warnings
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter

INDICES = ["0", "-1", "1:", ":2", "::-1", "...", "None", "0, 1", ":, 0", "1, ...", "[1, 0]", "::2, 1:", "order"]
STATE = ["gain", "OFFSET", "config.inner.t", "weights", "config.table", "converted"]
# Each is a statement over the variables {a} and {b}, that may give {new} a value.
STATEMENTS = {
    "{new} = {a} + {b}": 3,
    "{new} = {a} * {state}": 5,
    "{new} = {a} - scratch": 1,
    "{new} = {a} > {b}": 2,
    "{new} = {a} if config.on else {a} + {a}": 1,
    "{new} = {a}.sum(0, keepdims=True)": 1,
    "{new} = {a}.sum()": 2,
    "{new} = {a}[{index}]": 6,
    "{new} = {a}.T": 1,
    "{new} = {a}.reshape(-1)": 1,
    "{new} = {a}": 1,
    "{a} += {b}": 3,
    "{a} -= {state}": 2,
    "{a} *= 2": 2,
    "{a} &= {b} > 0": 2,
    "{a} ^= True": 2,
    "{a}[{index}] = {b}": 2,
    "{a}[{index}] += 1": 2,
    "{a}[0], {a}[-1] = {a}[-1], {a}[0]": 0.5,
    "weights[0] += 1": 0.7,
    "scratch[1] += 1": 0.5,
    "config.inner.t = config.inner.t + 1": 0.3,
}


class World:
    """A program's function, with its own state in one library."""

    def __init__(self, body, returned, make):
        self.make, self.config = make, SimpleNamespace(on=True, inner=SimpleNamespace(t=2), table=make(np.arange(3.0)))
        self.names = {
            "OFFSET": 1,
            "weights": make(np.ones(3)),
            "order": np.array([1, 0]),
            "converted": np.ones(3, ">f8"),
        }
        lines = ["scratch = np.ones(3)", *body, f"return [{', '.join(returned)}]"]
        source = "def enclosing(gain):\n def function(x, y, config):\n  " + "\n  ".join(lines) + "\n return function"
        self.names["np"] = np
        exec(source, self.names)
        self.function = self.names["enclosing"](3)

    def change(self, what, value):
        names, config = self.names, self.config
        if what == "gain":
            for cell in self.function.__closure__ or ():
                cell.cell_contents = value
        elif what == "flag":
            config.on = not config.on
        elif what == "numbers":
            names["OFFSET"], config.inner = value, SimpleNamespace(t=-value)
        elif what == "replace":
            names["weights"], config.table = self.make(np.full(3, value / 2)), self.make(np.full(3, value / 4))
        else:
            names["weights"][1] = config.table[2] = names["converted"][0] = value
            names["order"][:] = value % 2, 1

    def run(self, function, arrays):
        """The results, and all that the call could have written."""
        x, y = map(self.make, arrays)
        results = function(x, y, self.config)
        return [np.array(each) for each in (*results, x, y, self.names["weights"], self.config.inner.t)]


def inputs(seed, rows):
    values = np.random.default_rng(seed).integers(-3, 4, (rows + 1, 3)).astype(float)
    return values[1:], values[0]


def random_program(rng):
    """Its statements and its variables. NumPy says whether a statement is valid."""
    body, variables = [], ["x", "y"]
    while len(body) < 7:
        (form,) = rng.choices(list(STATEMENTS), STATEMENTS.values())
        # Mostly the latest, so that statements build on each other.
        a, b = (variables[-min(len(variables), 1 + int(rng.expovariate(0.6)))] for _ in range(2))
        new = f"v{len(body)}"
        line = form.format(new=new, a=a, b=b, state=rng.choice(STATE), index=rng.choice(INDICES))
        names = [*variables, new] if "{new}" in form else variables
        try:
            world = World([*body, line], names, np.array)
            values = world.function(*inputs(0, 3), world.config)
        except (TypeError, ValueError, IndexError):
            continue
        if ("&=" in form or "^=" in form) and values[names.index(a)].dtype != bool:
            continue
        if "reshape" in form and any(".T" in each for each in body[:-1]):
            continue  # NumPy's results keep a transposed order, which decides whether it gives a view
        if "keepdims" not in form or np.ndim(values[-1]):  # NumPy alone lets a scalar have an axis 0
            body, variables = [*body, line], names
    return body, rng.sample(variables, min(3, len(variables)))


@pytest.mark.parametrize("seed", range(4))
def test_eager_is_numpy_and_compiled_is_eager_or_refuses(rt, seed, request):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(1000 if request.config.getoption("--hypothesis-profile") == "full" else 100):
        body, returned = random_program(rng)
        numpy, eager, traced = (World(body, returned, make) for make in (np.array, rt.tensor, rt.tensor))
        compiled = rt.compile(traced.function)
        for call in range(4):
            arrays, program = inputs(call, rng.choice([3, 3, 3, 2])), "\n".join(body)
            try:
                expected = numpy.run(numpy.function, arrays)
            except (ValueError, IndexError):
                break
            results = [eager.run(eager.function, arrays)]
            try:
                with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                    results += [traced.run(compiled, arrays)] if compiled else []
            except shunter.ArgumentError as error:
                assert "traced" in str(error), program  # noqa: PT017
                compiled = None
            for result in results:
                for ours, numpys in zip(result, expected, strict=True):
                    assert_array_equal(ours, numpys, strict=True, err_msg=program)
            change = rng.choice(["gain", "flag", "numbers", "replace", "write"]), rng.randrange(2, 9)
            for world in (numpy, eager, traced):
                world.change(*change)
        writes = any(" += " in line or " -= " in line or " *= " in line or " ^= " in line for line in body)
        outcomes["refused" if compiled is None else "ran, with writes" if writes else "ran"] += 1
    assert min(outcomes["ran"], outcomes["ran, with writes"]) >= 5, outcomes
    assert outcomes["refused"] <= outcomes.total() / 10, outcomes
