"""What has been measured, by op, dtypes, layout and size bucket."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from shunter._ops.base import Call

# How many buckets away a neighbour still says something about this one.
_REACH = 2


class TuningKey(NamedTuple):
    op: str
    dtypes: str
    layout: str
    buckets: tuple[int, ...]  # each extent, rounded up to a power of two

    @classmethod
    def of(cls, call: Call, packable: bool) -> "TuningKey":
        workload = call.op.workload(call)
        inputs = call.inputs[:1] if call.op.variadic else call.inputs
        return cls(
            call.op.name,
            ",".join(x.dtype.name for x in inputs) + f"->{call.outputs[0].dtype}",
            workload.layout + " reused" * packable,
            tuple(1 << (extent - 1).bit_length() if extent else 0 for extent in workload.extents),
        )

    def along(self, axis: int, direction: int) -> Iterator["TuningKey"]:
        """The nearest keys in one direction."""
        for distance in range(1, _REACH + 1):
            size = int(self.buckets[axis] * 2.0 ** (direction * distance))
            yield self._replace(buckets=(*self.buckets[:axis], size, *self.buckets[axis + 1 :]))


class Entrant(NamedTuple):
    backend: str
    variant: str


@dataclass(frozen=True, slots=True)
class Measurement:
    """A trial on a specimen of `work` flops (or bytes), for which the model said `estimate`."""

    seconds: float
    estimate: float
    work: float
    rounds: int = 1
    rejected: bool = False  # its answer was wrong

    @property
    def factor(self) -> float:
        """What corrects the model for other sizes in the bucket."""
        return self.seconds / self.estimate


Results = Mapping[Entrant, Measurement]


class Measurements:
    """Each key's results are replaced and never changed, so readers need no lock, and can tell news by identity."""

    def __init__(self, known: dict[TuningKey, Results]) -> None:
        self._known = known
        self.unmeasurable: set[tuple[TuningKey, Entrant]] = set()
        self.tried_here: set[TuningKey] = set()  # by this process

    def items(self) -> list[tuple[TuningKey, Results]]:
        return list(self._known.items())

    def get(self, key: TuningKey) -> Results:
        return self._known.get(key, _NOTHING)

    def add(self, key: TuningKey, entrant: Entrant, new: Measurement) -> Measurement:
        old = self.get(key).get(entrant)
        if old and old.rounds and not new.rejected:
            # Noise only ever adds time.
            new = replace(min(old, new, key=lambda measurement: measurement.factor), rounds=old.rounds + 1)
        self.tried_here.add(key)
        self._known[key] = {**self.get(key), entrant: new}
        return new

    def give_up(self, key: TuningKey, entrant: Entrant) -> None:
        """Its trial needs a kernel that is set aside. The real call may need other kernels, so it stays a contender."""
        self.unmeasurable.add((key, entrant))
        self._known[key] = {**self.get(key)}

    def doubt(self, key: TuningKey) -> None:
        """Keeps the key's results in use, but has them measured again."""
        self._known[key] = {entrant: replace(old, rounds=0) for entrant, old in self.get(key).items()}

    def interpolate(self, key: TuningKey) -> dict[Entrant, float] | None:
        """Factors from the buckets on both sides along one extent, if they agree on the winner."""
        for axis in range(len(key.buckets)):
            below, above = (
                next((self._known[near] for near in key.along(axis, direction) if near in self._known), None)
                for direction in (-1, 1)
            )
            if below and above and fastest(below) == fastest(above) and fastest(below):
                return {
                    entrant: math.sqrt(below[entrant].factor * above[entrant].factor)
                    for entrant in below.keys() & above.keys()
                    if not below[entrant].rejected and not above[entrant].rejected
                }
        return None


_NOTHING: Results = {}


def fastest(results: Results) -> Entrant | None:
    right = {entrant: result.seconds / result.work for entrant, result in results.items() if not result.rejected}
    return min(right, key=right.__getitem__, default=None)
