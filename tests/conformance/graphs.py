"""Random graphs of ops, with their values in NumPy.

An exact graph keeps to small whole numbers, so that no order of summation can change a result, and comparisons, ties
and conversions can be held to equality. A smooth one keeps to well-conditioned float32 ops, and is compared in float64.
"""

import math
from dataclasses import dataclass, field

import numpy as np

import shunter
from tests.conformance.operands import DTYPES, LAYOUTS
from tests.conformance.reference import REFERENCES, RefusedError

_EXACT = {
    1: ["negative", "abs", "relu"],
    2: ["add", "subtract", "multiply", "maximum", "minimum", "less", "greater_equal", "equal", "not_equal"],
    "along": ["sum", "max", "min", "argmax"],
}
_SMOOTH = {
    1: ["negative", "relu", "tanh", "sigmoid", "silu", "gelu", "erf", "exp"],
    2: ["add", "subtract", "multiply", "maximum"],
    "along": ["sum", "mean", "norm", "max"],
}
_SIZES = [1, 2, 3, 5, 8, 17, 33, 130]


@dataclass(frozen=True)
class Node:
    """An earlier value, by its number."""

    number: int


def _call(function, values, args, options):
    def given(x):
        return list(map(given, x)) if isinstance(x, list) else values[x.number] if isinstance(x, Node) else x

    return function(*map(given, args), **{name: given(x) for name, x in options.items()})


def _resized(op, args, sizes):
    """The tuples among a step's arguments are shapes. arange is given the one that it is to fill."""
    args = [tuple(sizes.get(n, n) for n in x) if isinstance(x, tuple) else x for x in args]
    return [math.prod(args[0])] if op == "arange" else args


@dataclass
class RandomGraph:
    random: object
    exact: bool
    values: list = field(default_factory=list)  # in NumPy; float64 in a smooth graph
    sources: dict = field(default_factory=dict)  # by number
    steps: list = field(default_factory=list)

    def __repr__(self):
        sources = {number: f"{x.dtype}{list(x.shape)} by {x.strides}" for number, x in self.sources.items()}
        return f"RandomGraph({sources}, {self.steps}, outputs={self.outputs})"

    def grow(self, length):
        random = self.random
        self._source(
            tuple(random.sample(_SIZES[:-1], random.randint(1, 2)) + random.choices(_SIZES))[-random.randint(1, 3) :]
        )
        moves = [self._unary] * 3 + [self._binary] * 5 + [self._matmul] * 3 + [self._along] * 2 + [self._view] * 2
        moves += (
            [self._where, self._astype, self._topk, self._topk, self._take, self._concat]
            if self.exact
            else [self._layer]
        )
        for _ in range(10 * length):
            if len(self.steps) < length:
                random.choice(moves)(self._recent())
        self.outputs = sorted({len(self.values) - 1, *random.sample(range(len(self.values)), random.randint(0, 1))})
        return self

    def run(self, sources, sizes=None):
        """With Shunter's functions, whether they compute or are traced. `sizes` gives others in place of some."""
        values = dict(sources)
        for first, op, args, options in self.steps:
            results = _call(getattr(shunter, op), values, _resized(op, args, sizes or {}), options)
            values |= enumerate(results if isinstance(results, tuple) else (results,), first)
        return [values[number] for number in self.outputs]

    def resized(self, sizes):
        """Its sources and outputs in NumPy, with other sizes in place of some. None if NumPy or exactness objects."""
        sources = {
            number: x[np.ix_(*(np.arange(sizes.get(n, n)) % n for n in x.shape))] if x.ndim else x
            for number, x in self.sources.items()
        }
        values = {number: x.astype(self.values[number].dtype) for number, x in sources.items()}
        for first, op, args, options in self.steps:
            try:
                arrays = self._reference(op, values, _resized(op, args, sizes), options)
            except (ValueError, IndexError):
                arrays = None
            if not arrays:
                return None
            values |= enumerate(arrays, first)
        return sources, [values[number] for number in self.outputs]

    def _recent(self):
        """Mostly the last, which makes for long groups."""
        return Node(len(self.values) - 1 if self.random.random() < 0.75 else self.random.randrange(len(self.values)))

    def _shape(self, x):
        return self.values[x.number].shape

    def _source(self, shape, dtype=None, low=-3, high=4):
        random = self.random
        generator = np.random.default_rng(random.getrandbits(32))
        if self.exact:
            array = np.asarray(generator.integers(low, high, shape)).astype(
                dtype or random.choice([*DTYPES, *["f4"] * 7])
            )
        else:
            array = np.asarray(generator.standard_normal(shape) / 2, np.float32)
        array = self.sources[len(self.values)] = LAYOUTS[random.choice([*LAYOUTS, *["dense"] * 10])](array)
        self.values.append(array.astype(array.dtype.name if self.exact else np.float64))
        return Node(len(self.values) - 1)

    def _reference(self, op, values, args, options):
        try:
            with np.errstate(all="ignore"):
                results = _call(REFERENCES[op], values, args, options)
        except RefusedError:
            return None
        results = results if isinstance(results, tuple) else (results,)
        arrays = [x.values.astype(x.dtype if self.exact else np.float64) for x in results]
        too_large = arrays[0].dtype.kind == "f" and not np.abs(results[0].values).max(initial=0) <= (
            500 if self.exact else 8
        )
        return None if too_large or arrays[0].size > 20_000 else arrays

    def _add(self, op, *args, **options):
        if not (arrays := self._reference(op, self.values, _resized(op, args, {}), options)):
            return None
        self.steps.append((len(self.values), op, args, options))
        self.values += arrays
        return Node(len(self.values) - len(arrays))

    def _beside(self, x):
        """Something that broadcasts with x: a number, a generator, an earlier value or a new one."""
        random, shape = self.random, self._shape(x)
        kind = random.choice(["number", "arange", "full", "earlier", "earlier", "new", "new"])
        part = tuple(size if random.random() < 0.7 else 1 for size in shape[random.randint(0, len(shape)) :])
        if kind == "number":
            return random.choice([2, -1, 3.0, True] if self.exact else [0.5, -1.25])
        if kind == "arange" and self.exact:
            count = self._add("arange", part, dtype=random.choice(["int64", "int8", "float32"]))
            return (count and self._add("reshape", count, part)) or 1
        if kind == "full":
            return self._add("full", part, 2, random.choice(DTYPES) if self.exact else "float32") or 1
        alike = [Node(number) for number, value in enumerate(self.values) if value.shape == shape]
        return random.choice(alike) if kind == "earlier" else self._source(random.choice([shape, part]))

    def _ops(self, kind):
        return self.random.choice((_EXACT if self.exact else _SMOOTH)[kind])

    def _unary(self, x):
        self._add(self._ops(1), x)

    def _binary(self, x):
        self._add(self._ops(2), *self.random.sample([x, self._beside(x)], 2))

    def _where(self, x):
        self._add("where", self._source(self._shape(x)[-1:]), *self.random.sample([x, self._beside(x)], 2))

    def _astype(self, x):
        self._add("astype", x, self.random.choice(DTYPES))

    def _matmul(self, x):
        if shape := self._shape(x):
            other, flipped = self.random.choice(_SIZES), self.random.random() < 0.4
            dtype = self.random.choice([None, self.values[x.number].dtype])
            if self.random.random() < 0.2:
                self._add("matmul", x, self._source(shape[-1:], dtype, -1, 2))
            elif self.random.random() < 0.2 and len(shape) > 1:
                self._add("matmul", self._source((other, shape[-2]), dtype, -1, 2), x)
            else:
                b = self._source((other, shape[-1]) if flipped else (shape[-1], other), dtype, -1, 2)
                self._add("matmul", x, b, transpose_b=flipped)

    def _axis(self, x):
        return self.random.choice([-1, self.random.randrange(len(self._shape(x)))])

    def _along(self, x):
        axis = self._axis(x) if self._shape(x) and self.random.random() < 0.8 else None
        self._add(self._ops("along"), x, axis=axis, keepdims=self.random.random() < 0.5)

    def _topk(self, x):
        if shape := self._shape(x):
            axis, mask = self._axis(x), self._source(shape[-1:], "bool", 0, 2) if self.random.random() < 0.4 else None
            k = self.random.randint(1, min(6, shape[axis]))
            self._add("topk", x, k, axis=axis, largest=self.random.random() < 0.7, mask=mask)

    def _take(self, x):
        if shape := self._shape(x):
            axis = self._axis(x)
            self._add("take", x, self._source((4,), "int64", -shape[axis], shape[axis]), axis=axis)

    def _concat(self, x):
        if self._shape(x):
            self._add("concat", [x, self.random.choice([x, self._source(self._shape(x))])], axis=self._axis(x))

    def _view(self, x):
        if shape := self._shape(x):
            op, axis = self.random.choice(["transpose", "reshape", "slice"]), self._axis(x)
            step = self.random.choice([-1, 2, 1])
            self._add(op, x, *{"transpose": (), "reshape": ((-1, shape[0]),), "slice": (axis, None, None, step)}[op])

    def _layer(self, x):
        shape = self._shape(x)
        if len(shape) > 1 and self.random.random() < 0.5:
            self._add("attention", x, self._source(shape), x, causal=self.random.random() < 0.5)
        elif shape and self.random.random() < 0.5:
            self._add("layer_norm", x, bias=self._source(shape[-1:]), eps=0.5)
        elif shape:
            self._add("softmax", x, axis=self._axis(x))
