"""The types of a step's results when some sizes are only names.

Ops have one shape rule, which takes numbers. So the rule is asked with a few values for the names, and a size of the
result is a number if it never changes, a name if it always follows that name, and else derived. A step is refused only
if no likely values fit. Every run checks its real sizes again.

That is a guess for a slice, and where only some values fit, as when two names broadcast. A graph lists the guesses that
were relied on among its assumptions.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shunter._dtypes import Shape
from shunter._errors import LimitError, ShapeError
from shunter._graph import Argument, Literal, Ref
from shunter._graph.sizes import Derived, Size, TensorType, filled_in, sizes_in
from shunter._layout import Layout, dense
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS, number_array, number_dtypes
from shunter._ops.views import Slice, View

# Small, middling and large, since a slice can follow a name at one length and stop at another.
_UNRELATED = ((2, 3, 5, 7, 11, 13), (37, 41, 43, 47, 53, 59), (10_007, 10_009, 10_037, 10_039, 10_061, 10_067))
_MOST_TRIES = 500
_ENOUGH_SAMPLES = 5
_serials = itertools.count()

_Sample = tuple[dict[Size, int], tuple[Layout, ...]]


def operand_types(
    op: Op, arguments: Sequence[Argument], type_of: Callable[[str | Ref | Literal], TensorType]
) -> list[TensorType]:
    known = [x if isinstance(x, NUMBERS) else type_of(x) for x in arguments]
    if all(isinstance(x, TensorType) for x in known):
        return known  # type: ignore[return-value]
    types: list[Any] = [x.dtype if isinstance(x, TensorType) else type(x) for x in known]
    dtypes = number_dtypes(op, *types)
    return [
        x if isinstance(x, TensorType) else TensorType(number_array(op, x, dtype).dtype, ())
        for x, dtype in zip(known, dtypes, strict=True)
    ]


def result_types(op: Op, operands: Sequence[TensorType], options: tuple[Any, ...]) -> tuple[list[TensorType], bool]:
    """Also gives whether they are a guess."""
    shapes = tuple(x.shape for x in operands)
    # Those that steps can be given come first, so that they are preferred when several are equal.
    names = sorted(dict.fromkeys(sizes_in((shapes, options))), key=lambda name: isinstance(name, Derived))
    samples: list[_Sample] = []
    errors: list[tuple[dict[Size, int], ShapeError | LimitError]] = []

    def attempt(values: Shape) -> None:
        sizes = dict(zip(names, values, strict=True))
        try:
            layouts = tuple(dense(x.dtype, filled_in(x.shape, sizes)) for x in operands)
            samples.append((sizes, _results(op, layouts, op.settle(filled_in(options, sizes)))))
        except (ShapeError, LimitError) as error:
            errors.append((sizes, error))

    extremes = _extremes(options) if isinstance(op, Slice) else ()
    for guesses in _guesses(len(names), list(_numbers_in((shapes, options))), shapes, extremes):
        for values in guesses:
            attempt(values)
            if len(samples) >= _ENOUGH_SAMPLES:
                break
        if len(samples) > bool(names):
            break
    if not samples:
        sizes, first = errors[0]
        example = " and ".join(f"{name} = {value}" for name, value in sizes.items() if not isinstance(name, Derived))
        raise type(first)(f"{first}" + f" (here with {example}; other values do not fit either)" * bool(example))
    if errors:
        # The step ties some names together. The guesses that fitted may have made others equal or constant too.
        for values in _partly_scaled(tuple(samples[0][0].values())):
            attempt(values)
    types = [_merged(names, samples, position) for position in range(len(samples[0][1]))]
    if isinstance(op, Slice):
        return _sliced(operands[0], types[0], *options)
    return types, bool(errors)


def _sliced(x: TensorType, sampled: TensorType, axis: Any, *bounds: Any) -> tuple[list[TensorType], bool]:
    if isinstance(axis, Size):
        return [sampled], True
    shape, (start, stop, step) = list(sampled.shape), bounds
    if isinstance(x.shape[int(axis)], Size) and isinstance(stop, Size) and start in (None, 0) and step in (None, 1):
        shape[int(axis)] = stop  # `cache[:length]` mostly ends before the cache does
    return [TensorType(sampled.dtype, tuple(shape))], any(sizes_in((x.shape[int(axis)], *bounds)))


def _results(op: Op, inputs: tuple[Layout, ...], settled: tuple[Any, ...]) -> tuple[Layout, ...]:
    if isinstance(op, View):
        seen = op.view(inputs[0], settled)
        assert seen, "a dense tensor has every view"
        return (seen[0],)
    return op.describe(inputs, settled).outputs


def _numbers_in(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for item in value:
            yield from _numbers_in(item)
    elif type(value) is int and value > 0:
        yield value


def _extremes(options: tuple[Any, ...]) -> tuple[Shape, ...]:
    """Lengths short of a slice's bounds, and past them all."""
    reach = sum(abs(bound) for bound in options[1:] if type(bound) is int)
    return ((1,), (reach + 1,)) if reach >= _UNRELATED[-1][0] else ((1,),)


def _guesses(
    count: int, numbers: list[int], shapes: Sequence[tuple[Any, ...]], extremes: tuple[Shape, ...]
) -> Iterator[Iterator[Shape]]:
    """Ever more desperate values for `count` names: unrelated, all equal, and any mix of the step's own numbers."""
    if not count:
        yield iter([()])
        return
    yield (tuple(itertools.islice(itertools.cycle(primes), count)) for primes in (*_UNRELATED, *extremes))
    products = [math.prod(_numbers_in(shape)) for shape in (*shapes, tuple(numbers))]
    quotients = [whole // part for whole in products for part in numbers if whole % part == 0]
    likely = list(dict.fromkeys([*numbers, *(2 * number for number in numbers), *products, *quotients, 1]))
    yield ((value,) * count for value in (*(primes[0] for primes in _UNRELATED), *likely))
    yield itertools.islice(itertools.product(dict.fromkeys([1, 2, 4, *likely]), repeat=count), _MOST_TRIES)


def _partly_scaled(values: Shape) -> Iterator[Shape]:
    """With one of them tripled, then two, and so on."""
    places = range(len(values))
    groups = (group for count in places for group in itertools.combinations(places, count + 1))
    for group in itertools.islice(groups, _MOST_TRIES):
        yield tuple(3 * value if place in group else value for place, value in enumerate(values))


def _merged(names: list[Size], samples: list[_Sample], position: int) -> TensorType:
    def size_of(seen: tuple[int, ...]) -> int | Size:
        if len(set(seen)) == 1:
            return seen[0]
        followed = (name for name in names if seen == tuple(sizes[name] for sizes, _ in samples))
        return next(followed, None) or Derived(f"derived{next(_serials)}")

    results = [outputs[position] for _, outputs in samples]
    return TensorType(results[0].dtype, tuple(map(size_of, zip(*(x.shape for x in results), strict=True))))
