"""A choice as candidates, and the sentences about them. A sentence takes every time in it from those candidates."""

from collections.abc import Iterable, Mapping, Sequence

from shunter._dispatch.decision import ESTIMATED, FROM_A_TRIAL, MEASURED, Candidate, figure_text
from shunter._dispatch.dispatcher import Choice, Field, evidence_for, why_not
from shunter._dispatch.measurements import Entrant
from shunter._table import duration_text

_AS_IN_THE_TRIAL = 1.25  # times its trial's time, within which a call bears that trial out


def total_seconds(candidate: Candidate) -> float:
    return candidate.kernel_seconds + candidate.transfer_seconds


def candidates_of(
    field: Field, choice: Choice, live_seconds: Mapping[Entrant, float], transfer_seconds: float = 0.0
) -> list[Candidate]:
    """Every variant on one device: the winner, and then the quickest. `live_seconds` has the times of real calls."""
    # A trial's data is smaller and warmer than the real call's, so the winner's real time corrects the others'.
    predicted = choice.seconds[choice.winner.entrant]
    correction = live_seconds.get(choice.winner.entrant, predicted) / predicted
    candidates = []
    for contender in sorted(field.contenders, key=lambda each: each is not choice.winner):
        if (entrant := contender.entrant) not in choice.seconds:
            continue  # its answer was wrong
        seconds, evidence = choice.seconds[entrant], evidence_for(field.call, contender, choice.results, choice.tried)
        if entrant in live_seconds:
            seconds, evidence = live_seconds[entrant], MEASURED
        elif evidence != MEASURED:
            seconds *= correction
        elif not 1 / _AS_IN_THE_TRIAL <= correction <= _AS_IN_THE_TRIAL:
            seconds, evidence = seconds * correction, FROM_A_TRIAL
        candidates.append(Candidate.of(*entrant, seconds, evidence, transfer_seconds))
    return [candidates[0], *sorted(candidates[1:], key=total_seconds)]


def first_of_each_backend(candidates: Iterable[Candidate]) -> list[Candidate]:
    firsts: dict[str, Candidate] = {}
    for candidate in candidates:
        firsts.setdefault(candidate.backend, candidate)
    return list(firsts.values())


def reason_on_device(field: Field, choice: Choice, candidates: Sequence[Candidate]) -> str:
    """`candidates` are one device's, as `candidates_of` orders them."""
    winner, *others = candidates
    reason = f"{winner.evidence}: {duration_text(winner.kernel_seconds)} with {winner.variant}"
    if others:
        rival = others[0]
        named = f"with {rival.variant}" if rival.backend == winner.backend else f"on {rival.backend}"
        reason += f", against {figure_text(rival.kernel_seconds, rival.evidence)} {named}"
        if rival.kernel_seconds < winner.kernel_seconds:
            contender = next(each for each in field.contenders if each.entrant == (rival.backend, rival.variant))
            reason += f", {why_not(field.call, contender, choice.winner, choice.seconds, choice.tried)}"
    return reason if field.selector == "auto" else f"pinned to {field.selector}; {reason}"


def device_text(candidate: Candidate) -> str:
    return f"{candidate.backend.partition('/')[0]} takes {cost_text(candidate)}"


def cost_text(candidate: Candidate) -> str:
    text = figure_text(candidate.kernel_seconds, candidate.evidence)
    if candidate.transfer_seconds:
        text += f" + {figure_text(candidate.transfer_seconds, ESTIMATED)} of transfers"
    return text
