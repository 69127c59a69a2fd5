"""The bounded table of calls that have been decided, and keeping their choices up with the measurements."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

from shunter._backends.cpu.problems import problem_words
from shunter._backends.hardware import Hardware
from shunter._backends.interface import Device, KernelError, SeparateDevice
from shunter._dispatch.cache import TuningCache
from shunter._dispatch.decision import Candidate, Decision
from shunter._dispatch.dispatcher import HOPELESS, SWITCH_MARGIN, AutoDispatcher, Field
from shunter._dispatch.explaining import (
    candidates_of,
    device_text,
    first_of_each_backend,
    reason_on_device,
    total_seconds,
)
from shunter._dispatch.measurements import Entrant, TuningKey
from shunter._dispatch.placement import Quote, rank_devices
from shunter._dispatch.report import tuning_entries
from shunter._dispatch.tuner import AutoTuner
from shunter._dtypes import shape_text
from shunter._errors import BackendUnavailableError, LimitError
from shunter._execution.binding import Binding, Site
from shunter._execution.trials import Trials
from shunter._memory.foreign import guest_of
from shunter._native import CALL_SECONDS, Handle, Launches, Reuse
from shunter._ops.base import Call, Op
from shunter._ops.elementwise import ElementwiseCall
from shunter._options import Options
from shunter._profiling.profiler import Profiler

_MOST_SITES = 4096
Operands = tuple[Handle, ...]


class Sites:
    def __init__(self, options: Options, hardware: Hardware, profiler: Profiler, launches: Launches) -> None:
        self._options = options
        self._hardware = hardware
        self._clock, self._launches = profiler.clock, launches
        self.dispatcher = AutoDispatcher(options, hardware)
        open_cache = (lambda: None) if self.dispatcher.follows_rule else partial(TuningCache, options.cache_dir)
        self.tuner = AutoTuner(open_cache, profiler, launches.doubt)
        self._sites: dict[tuple[Hashable, ...], Site] = {}

    def clear(self) -> None:
        self._sites.clear()

    def find(self, op: Op, operands: Operands, settled: tuple[Any, ...], selector: str, busy_ticks: int) -> Site:
        key = _key(op, operands, settled, selector)
        site = self._sites.get(key)
        return self._reviewed(key, site.call if site else op.describe(key[1], settled), site, busy_ticks)

    def find_planned(
        self,
        call: Call,
        settled: tuple[Any, ...],
        selector: str,
        reuse: Reuse,
        guest: SeparateDevice | None,
        waits_for_drivers: bool,
    ) -> Site:
        """For a node of a pipeline."""
        if waits_for_drivers and self.dispatcher.wants_gpu(selector):
            self._hardware.drivers.open_all()
        key = call.op, call.operands, settled, selector, reuse, True, guest
        return self._reviewed(key, call, self._sites.get(key), 0)

    def _reviewed(self, key: tuple[Any, ...], call: Call, site: Site | None, busy_ticks: int) -> Site:
        while True:
            if site is None or not self.is_current(site):
                site = self._add(key, call, site.set_aside if site else {})
            self.review(site, busy_ticks)
            if not site.is_stale:
                return site

    def is_current(self, site: Site) -> bool:
        if site.is_stale or site.drivers_seen is not self._hardware.drivers.found:
            return False
        return not any(map(_has_failed, site.bindings))

    def review(self, site: Site, busy_ticks: int) -> None:
        for device in self.devices_to_measure(site):
            binding = self._review(site.bindings[device], busy_ticks)
            if binding is not site.bindings[device] and binding.choice.is_wrong:
                site.is_stale = True
            else:
                site.bindings[device] = binding

    def set_aside(self, site: Site, binding: Binding, error: KernelError) -> None:
        """The call's next choice is among the other contenders."""
        site.set_aside[binding.choice.winner.entrant] = str(error)
        site.is_stale = True

    def _add(self, key: tuple[Any, ...], call: Call, set_aside: Mapping[Entrant, str]) -> Site:
        if (size := call.result_bytes) > (limit := self._hardware.host.pool.limit):
            raise too_large(call, f"needs {size} bytes, and memory_limit is {limit}")
        if len(self._sites) >= _MOST_SITES:
            self._sites.clear()
        # If nothing is left to run it, the next call starts afresh: a kernel may only have lacked memory.
        self._sites.pop(key, None)
        site = self._sites[key] = self._new_site(call, set_aside, *key[3:])
        return site

    def _new_site(
        self,
        call: Call,
        set_aside: Mapping[Entrant, str],
        selector: str,
        reuse: Reuse,
        planned: bool,
        guest: SeparateDevice | None,
    ) -> Site:
        site = Site(call, selector, reuse, planned, {}, self._hardware.drivers.found, dict(set_aside))
        reasons = list(site.set_aside.values())
        for field in self.dispatcher.fields(call, selector, reuse, planned, guest, site.set_aside):
            binding = self._bind(field)
            if binding.choice.is_wrong:
                reasons.append(f"{field.device.id} gave wrong answers when it was tuned")
            else:
                site.bindings[field.device] = binding
        if not site.bindings:
            raise BackendUnavailableError(f"{call.label}: {selector} cannot run it: {reasons[0]}; use auto")
        return site

    def _bind(self, field: Field) -> Binding:
        choice = self.dispatcher.choose(field, self.tuner.known(field.device))
        if isinstance(field.device, SeparateDevice):
            for entrant, result in choice.results.items():
                if result.rejected:
                    kernel = f"{field.key.op} ({field.key.dtypes}, {entrant.variant})"
                    field.device.set_aside(kernel, "it gave a wrong answer when it was tuned")
        return Binding(field, choice)

    def devices_to_measure(self, site: Site) -> list[Device]:
        """The devices that are worth measuring for this call: those with a chance, and those that have run it."""
        if len(site.bindings) == 1:
            return list(site.bindings)
        bound = HOPELESS * min(binding.predicted_seconds for binding in site.bindings.values())
        return [
            device
            for device, binding in site.bindings.items()
            if binding.predicted_seconds <= bound or binding.live_ticks
        ]

    def _review(self, binding: Binding, busy_ticks: int) -> Binding:
        """The binding, or a new one if measurements have since found something better."""
        field = binding.field
        known = self.tuner.known(field.device)
        if binding.is_due(self._clock):
            if binding.choice.untried and binding.reviewed:
                self.tuner.use_busy_time(self._clock.seconds(busy_ticks))
            elif self._options.tuning == "online" and binding.has_drifted():
                known.doubt(field.key)
            self._schedule(binding)
        if known.get(field.key) is not binding.choice.results:
            fresh = self._bind(field)
            if fresh.choice.winner is binding.choice.winner and not fresh.choice.is_wrong:
                binding.choice, binding.profile_epoch = fresh.choice, -1
            else:
                binding = fresh
            self._schedule(binding)
        return binding

    def _schedule(self, binding: Binding) -> None:
        binding.schedule_review(self._clock)
        if binding.choice.untried:
            field = binding.field
            untried = partial(self.dispatcher.untried, field, self.tuner.known(field.device))
            self.tuner.request(field, partial(Trials, field, untried, self._hardware.host))

    def quotes(self, site: Site, operands: Operands) -> list[Quote]:
        """The site's devices in the order in which to try them."""
        are_arguments = isinstance(site.call, ElementwiseCall)  # its single values, which need no transfer
        storages = [x._storage for x in operands if x._layout.rank or not (are_arguments and x._storage.host)]
        result_bytes, limit_on = site.call.result_bytes, self._hardware.memory_limit_on
        seconds = {device: binding.expected_seconds(self._clock) for device, binding in site.bindings.items()}
        quotes = rank_devices(seconds, storages, result_bytes, site.demand)
        if self.dispatcher.follows_rule:
            quotes.sort(key=lambda quote: list(site.bindings).index(quote.device))
        # Trying a device that cannot hold the call would evict all that it has, for nothing.
        needed = result_bytes + sum({id(storage): storage.size for storage in storages}.values())
        return sorted(quotes, key=lambda q: isinstance(q.device, SeparateDevice) and needed > limit_on(q.device))

    def reason(self, binding: Binding, quotes: list[Quote]) -> str:
        """For the profile."""
        if len(quotes) < 2 or self.dispatcher.follows_rule:
            return binding.choice.reason
        return f"the quickest device that has room, with transfers; {binding.choice.reason}"

    def tuning_report(self) -> dict[str, Any]:
        in_use: defaultdict[Device, dict[TuningKey, set[Entrant]]] = defaultdict(dict)
        for site in list(self._sites.values()):
            for device, binding in list(site.bindings.items()):
                field, choice, known = binding.field, binding.choice, self.tuner.known(device)
                if known.get(field.key) is not choice.results:
                    choice = self.dispatcher.choose(field, known)
                in_use[device].setdefault(field.key, set()).add(choice.winner.entrant)
        return {
            "mode": "off" if self.dispatcher.follows_rule else self._options.tuning,
            "pending": self.tuner.pending,
            "entries": [
                entry
                for device in self._hardware.devices
                for entry in tuning_entries(device.id, self.tuner.known(device), in_use[device])
            ],
        }

    def live_seconds(self, site: Site, settled: tuple[Any, ...]) -> dict[Entrant, float]:
        """The best recent time of each variant that has run this very call, under any selector."""
        call, live = site.call, dict[Entrant, float]()
        for key, other in list(self._sites.items()):
            for binding in other.bindings.values() if key[:3] == (call.op, call.operands, settled) else ():
                if binding.live_ticks:
                    winner = binding.choice.winner
                    seconds = self._clock.seconds(binding.live_ticks) + winner.backend.overhead_seconds
                    live[winner.entrant] = min(seconds, live.get(winner.entrant, math.inf))
        if host := site.bindings.get(self._hardware.host):
            # Native code names only the backend, and whether it packed. It takes the winner, or else the model's best.
            contenders = host.choice.winner, *host.field.contenders
            for name, packs, ticks in self._launches.times_of(problem_words(call)):
                alike = (x.entrant for x in contenders if x.backend.name == name and x.variant.packs == packs)
                if entrant := next(alike, None):
                    live[entrant] = min(self._clock.seconds(ticks) + CALL_SECONDS, live.get(entrant, math.inf))
        return live

    def explain(self, op: Op, operands: Operands, settled: tuple[Any, ...], selector: str) -> Decision:
        key = _key(op, operands, settled, selector)
        call = op.describe(key[1], settled)
        if self.dispatcher.wants_gpu(selector):
            self._hardware.drivers.open_all()
        used = self._sites.get(key)
        site = self._new_site(call, used.set_aside if used else {}, *key[3:])
        if used and not used.is_stale:
            site.demand = used.demand
            for device, binding in used.bindings.items():
                if device in site.bindings and binding.choice.results is site.bindings[device].choice.results:
                    site.bindings[device] = binding  # which knows its live time
        live_seconds, quotes = self.live_seconds(site, settled), self.quotes(site, operands)
        by_device = []
        for quote in quotes:
            binding = site.bindings[quote.device]
            variants = candidates_of(binding.field, binding.choice, live_seconds, quote.transfer_seconds)
            by_device.append(first_of_each_backend(variants))
        chosen = site.bindings[quotes[0].device]
        if self.dispatcher.follows_rule:
            reason = chosen.choice.reason
        else:
            reason = reason_on_device(chosen.field, chosen.choice, by_device[0])
            if len(quotes) > 1:
                placement = _placement_reason(quotes, [own[0] for own in by_device])
                reason = f"{placement}; on {chosen.field.device.id}, {reason}"
        candidates = sorted((each for own in by_device for each in own), key=total_seconds)
        return Decision(chosen.choice.winner.backend.name, reason, tuple(candidates))


def _placement_reason(quotes: list[Quote], winners: list[Candidate]) -> str:
    """Both lists have an entry for each device, the chosen one first."""
    at = min(range(1, len(winners)), key=lambda at: total_seconds(winners[at]))
    reason = f"{device_text(winners[0])}; {device_text(winners[at])}"
    chosen, rival = quotes[0], quotes[at]
    if total_seconds(winners[at]) >= total_seconds(winners[0]):
        return reason
    if rival.seconds < chosen.seconds * (1 - SWITCH_MARGIN):
        return f"{reason}, but cannot hold the call"
    if chosen.credit_seconds:
        return f"{reason}, but earlier calls lost enough by not moving the operands to pay for that"
    if rival.seconds < chosen.seconds:
        return f"{reason}, but must lead by {SWITCH_MARGIN:.0%} to take over"
    return f"{reason}, but a device's calls count only once three have run under this selector"


def reuse_of(op: Op, operands: Operands) -> Reuse:
    return operands[op.weights]._storage.reuse if op.weights >= 0 else Reuse.FRESH


def _key(op: Op, operands: Operands, settled: tuple[Any, ...], selector: str) -> tuple[Any, ...]:
    guest = guest_of(x._storage for x in operands)
    return op, tuple(x._layout for x in operands), settled, selector, reuse_of(op, operands), False, guest


def _has_failed(device: Device) -> bool:
    return isinstance(device, SeparateDevice) and bool(device.failure)


def too_large(call: Call, cause: object) -> LimitError:
    return LimitError(f"{call.label}: the result is {shape_text(call.outputs[0].shape)}; it {cause}")
