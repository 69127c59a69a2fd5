"""AutoDispatcher: the devices that may run a call, and the backend and variant on each."""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from shunter._backends.hardware import Hardware, backends_of
from shunter._backends.interface import HOST, Backend, Device, SeparateDevice, Variant
from shunter._dispatch.decision import (
    ESTIMATED,
    FROM_A_SMALLER_TRIAL,
    FROM_A_TRIAL,
    FROM_NEARBY_SIZES,
    MEASURED,
    least_sure,
)
from shunter._dispatch.measurements import Entrant, Measurements, Results, TuningKey
from shunter._errors import BackendUnavailableError
from shunter._native import Reuse
from shunter._ops.base import Call
from shunter._options import Options

SWITCH_MARGIN = 0.03
HOPELESS = 2.5  # times the best estimate: never tried
LARGEST_SPECIMEN_BYTES = 10 << 20
_NARROWER_HANDICAP = 1.5
_SCALAR_HANDICAP = 3.0
_SCALAR_RANK = 1
_SMALL_BYTES = 64 << 10
_FEWER_THREADS_HANDICAP = 1.5
_BRIEF_SECONDS = 50e-6
_SPINNING_HANDICAP = 1.5
_WORTH_SPINNING_SECONDS = 2e-3
_CLOSE = 1.25  # times the best measurement: tried twice
_MOST_TRIED = 8
_WORTH_A_DRIVER_SECONDS = 200e-6  # on the CPU; a quicker call has little to gain from a GPU


@dataclass(frozen=True, slots=True)
class Contender:
    backend: Backend
    variant: Variant
    entrant: Entrant
    estimate: float


@dataclass(frozen=True, slots=True)
class Field:
    """Everything on one device that may run a call, best guess first."""

    call: Call
    selector: str
    device: Device
    key: TuningKey
    contenders: tuple[Contender, ...]
    cache_dir: Path | None


@dataclass(frozen=True, slots=True)
class Choice:
    winner: Contender
    reason: str  # for the profile, whose rows outlast a call and cover many sizes: so it has ratios, and no times
    seconds: Mapping[Entrant, float]  # predicted, for the kernel alone
    results: Results  # that it rests on
    untried: tuple[Contender, ...]  # what the tuner should still measure
    tried: Collection[Entrant] = ()  # in this bucket, or in those around it

    @property
    def is_measured(self) -> bool:
        return bool(self.tried)

    @property
    def is_wrong(self) -> bool:
        """Whether trials rejected every contender, so that the winner must not run."""
        return _is_rejected(self.winner, self.results)


class AutoDispatcher:
    def __init__(self, options: Options, hardware: Hardware) -> None:
        self._options = options
        self._hardware = hardware
        self.follows_rule = options.deterministic or options.tuning == "off"

    def select(self, selector: str) -> Sequence[Backend]:
        """The backends that a selector allows now; an error says why there are none."""
        if selector != "auto":
            return self._hardware.pinned(selector)
        return backends_of([self._hardware.host, *(self._hardware.gpus() if self._options.prefer_gpu else ())])

    def wants_gpu(self, selector: str) -> bool:
        return selector == "auto" and self._options.prefer_gpu and self._hardware.drivers.might_have_gpu

    def fields(
        self,
        call: Call,
        selector: str,
        reuse: Reuse,
        planned: bool,
        guest: SeparateDevice | None,
        set_aside: Container[Entrant],
    ) -> list[Field]:
        """One for each device that has a contender left. `planned` says that the call is part of a pipeline."""
        drivers, wants_gpu = self._hardware.drivers, self.wants_gpu(selector)
        if wants_gpu and self.follows_rule and self._is_large(call):
            drivers.open_all()  # the rule's answer must not depend on how far they have got
        backends = self.select(selector)
        if guest:
            backends = _in_context_of(guest, backends, whole_card=selector in ("auto", "gpu"))
        if planned and len(backends) > 1:
            backends = [backend for backend in backends if backend.suits_pipelines]
        refusals = {backend: backend.refusal(call) for backend in backends}
        if all(refusals.values()):
            reason = next(iter(refusals.values()))
            raise BackendUnavailableError(f"{call.label}: {selector} cannot run it in {call.dtype}: {reason}; use auto")
        # A packed form is summed in another order than the first call's was.
        reuse = Reuse.FRESH if self._options.deterministic else reuse
        by_device: dict[Device, list[Contender]] = {}
        for backend in (backend for backend, refusal in refusals.items() if not refusal):
            for variant in backend.variants(call, reuse):
                if (entrant := Entrant(backend.name, variant.name)) not in set_aside:
                    contender = Contender(backend, variant, entrant, backend.estimate(call, variant))
                    by_device.setdefault(backend.device, []).append(contender)
        fields = []
        for device, contenders in by_device.items():
            contenders.sort(key=lambda contender: (contender.estimate, -contender.backend.rule_rank))
            if reuse is Reuse.OWNED and contenders[0].variant.packs:  # Each backend has a packed form of its own.
                widest = max((each.backend for each in contenders), key=lambda backend: backend.rule_rank)
                contenders = [each for each in contenders if each.backend is widest]
            key = TuningKey.of(call.core, packable=any(contender.variant.packs for contender in contenders))
            fields.append(Field(call, selector, device, key, tuple(contenders), self._options.cache_dir))
        if wants_gpu and not self.follows_rule and fields[0].contenders[0].estimate > _WORTH_A_DRIVER_SECONDS:
            drivers.open_in_background()
        if self.follows_rule and self._is_large(call):
            fields.sort(key=lambda field: field.device.id == HOST)
        return fields

    def _is_large(self, call: Call) -> bool:
        return max(layout.size for layout in call.inputs + call.outputs) >= self._options.gpu_threshold

    def choose(self, field: Field, known: Measurements) -> Choice:
        results = known.get(field.key)
        if self.follows_rule:
            winner, reason = self._by_rule(field)
            return Choice(winner, reason, {each.entrant: each.estimate for each in field.contenders}, results, ())
        contenders = [each for each in field.contenders if not _is_rejected(each, results)]
        if not contenders:
            seconds = {each.entrant: each.estimate for each in field.contenders}
            return Choice(field.contenders[0], "rejected", seconds, results, ())

        factors = {entrant: result.factor for entrant, result in results.items() if not result.rejected}
        shortlist = _shortlist(contenders)
        between = known.interpolate(field.key) if not factors else None
        if between and all(each.entrant in between for each in shortlist):
            factors, shortlist = between, []
        tried = [each.entrant for each in contenders if each.entrant in factors]
        seconds = {each.entrant: each.estimate * _factor_for(each.entrant, factors) for each in contenders}

        def cost(contender: Contender) -> float:
            return seconds[contender.entrant]

        # Near ties would flip with noise, and each flip changes the result's last bits.
        incumbent = contenders[0]

        def claim(contender: Contender) -> float:
            return cost(contender) * _handicap(field.call, contender, incumbent)[0]

        challenger = min((each for each in contenders if each.entrant in factors), key=claim, default=incumbent)
        winner = challenger if claim(challenger) < cost(incumbent) * (1 - SWITCH_MARGIN) else incumbent

        def rounds(contender: Contender) -> int:
            return results[contender.entrant].rounds if contender.entrant in results else 0

        close = [each for each in shortlist if rounds(each) and cost(each) <= _CLOSE * cost(winner)]
        if field.key in known.tried_here and incumbent in shortlist and incumbent not in close:
            close.append(incumbent)  # One disturbed trial must not unseat it.
        untried = [each for each in shortlist if not rounds(each)]
        untried += [each for each in close if rounds(each) == 1 and len(close) > 1]
        untried = [each for each in untried if (field.key, each.entrant) not in known.unmeasurable]
        if self._options.tuning != "online" or not field.call.outputs[0].size or 0 in field.key.buckets:
            untried = []
        evidence = evidence_for(field.call, winner, results, tried)
        reason = f"{evidence}: {winner.variant.name}"
        if rival := min((each for each in contenders if each.backend is not winner.backend), key=cost, default=None):
            reason += f", {cost(rival) / cost(winner):.2f} times as fast as {rival.backend.name}"
            if (of_ratio := least_sure([evidence, evidence_for(field.call, rival, results, tried)])) != evidence:
                reason += f" ({of_ratio})"
            if cost(rival) < cost(winner):
                reason += f", {why_not(field.call, rival, winner, seconds, tried)}"
        if field.selector != "auto":
            reason = f"pinned to {field.selector}; {reason}"
        return Choice(winner, reason, seconds, results, tuple(untried), tried)

    def untried(self, field: Field, known: Measurements) -> Sequence[Contender]:
        return self.choose(field, known).untried

    def _by_rule(self, field: Field) -> tuple[Contender, str]:
        winner = min(field.contenders, key=lambda each: (-each.backend.rule_rank, each.estimate))
        return winner, self.reason_without_measuring(field.selector, field.device.id)

    def reason_without_measuring(self, selector: str, device: str = HOST) -> str:
        if not self.follows_rule:
            reason = "estimated: the widest SIMD, with the variant that the model expects to be quickest"
            return reason if selector == "auto" else f"pinned to {selector}; {reason}"
        if selector != "auto":
            return f"pinned to {selector}"
        why = "deterministic" if self._options.deterministic else "tuning is off"
        rule = "the widest SIMD" if device == HOST else f"a GPU from {self._options.gpu_threshold} elements"
        return f"by rule ({why}): {rule}"


def _is_rejected(contender: Contender, results: Results) -> bool:
    return contender.entrant in results and results[contender.entrant].rejected


def _in_context_of(guest: SeparateDevice, backends: Sequence[Backend], whole_card: bool) -> Sequence[Backend]:
    """With the guest in place of the device that it stands for, or of any on that card."""
    own = guest.stands_for
    assert own
    replaced = own.card.devices if whole_card else [own]
    kept = [backend for backend in backends if backend.device not in replaced]
    return backends if guest.failure or len(kept) == len(backends) else [*kept, *guest.backends]


def _shortlist(contenders: Sequence[Contender]) -> list[Contender]:
    """Of those whose estimate gives them a chance: each backend's best guess, and then their other variants."""
    promising = [each for each in contenders if each.estimate <= HOPELESS * contenders[0].estimate]
    leaders = list({each.backend: each for each in reversed(promising)}.values())[::-1]
    leaders.sort(key=promising.index)
    others = [each for each in promising if each not in leaders]
    return leaders + others[: max(0, _MOST_TRIED - len(leaders))]


def _handicap(call: Call, challenger: Contender, incumbent: Contender) -> tuple[float, str]:
    """For a challenger that trials flatter: the factor on its time, and what it is for."""
    # Narrower vectors can lead on a dense specimen in the cache, and yet trail on a call that streams from memory,
    # fills or has strides. The scalar kernels can copy half as fast again, but transpose three times slower.
    if 0 < challenger.backend.rule_rank < incumbent.backend.rule_rank and call.bytes > _SMALL_BYTES:
        is_scalar = challenger.backend.rule_rank == _SCALAR_RANK
        return (_SCALAR_HANDICAP, "scalar loops") if is_scalar else (_NARROWER_HANDICAP, "narrower vectors")
    # Trials follow idle time, and a core that has just woken is slow to answer for longer than a trial lasts.
    # So brief a call matters only in a loop, where the cores are awake.
    if incumbent.estimate < _BRIEF_SECONDS and _cpu_threads(challenger) < _cpu_threads(incumbent):
        return _FEWER_THREADS_HANDICAP, "fewer threads"
    # Threads that spin on after a short call take far more from the rest of the program than the call can save.
    spins_longer = challenger.backend.linger_seconds > incumbent.backend.linger_seconds
    if spins_longer and incumbent.estimate < _WORTH_SPINNING_SECONDS:
        return _SPINNING_HANDICAP, "spinning threads"
    return 1.0, ""


def _cpu_threads(contender: Contender) -> int:
    return dict(contender.variant.settings).get("threads", 1) if contender.backend.device.id == HOST else 1


def _factor_for(entrant: Entrant, factors: Mapping[Entrant, float]) -> float:
    """An untried variant is taken to miss its estimate as its backend's others, or all others, did."""
    if entrant in factors:
        return factors[entrant]
    alike = [factor for other, factor in factors.items() if other.backend == entrant.backend] or list(factors.values())
    return sorted(alike)[len(alike) // 2] if alike else 1.0


def evidence_for(call: Call, contender: Contender, results: Results, tried: Container[Entrant]) -> str:
    """For the time that a choice predicts for a contender."""
    if not (trial := results.get(contender.entrant)):
        return FROM_NEARBY_SIZES if contender.entrant in tried else ESTIMATED
    work = call.core.flops or call.core.bytes
    if trial.work < work:
        return FROM_A_SMALLER_TRIAL
    is_this_call = call.core is call and trial.work == work and math.isclose(trial.estimate, contender.estimate)
    return MEASURED if is_this_call else FROM_A_TRIAL


def why_not(
    call: Call, rival: Contender, winner: Contender, seconds: Mapping[Entrant, float], tried: Collection[Entrant]
) -> str:
    """A clause on why a rival whose figure is the better one did not win."""
    if tried and rival.entrant not in tried:
        return "which has had no trial"
    if seconds[rival.entrant] >= seconds[winner.entrant]:
        return "but the choice goes by trials and the model, not by calls"
    handicap, cause = _handicap(call, rival, winner)
    if cause:
        return f"whose {cause} must lead by {handicap - 1:.0%} more at this size"
    return f"which must lead by {SWITCH_MARGIN:.0%} to take over"
