"""What native code is told, so that it can plan the sizes that Python has not seen. See native/python/launches.h."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from shunter import _native
from shunter._backends.cpu.problems import problem_words
from shunter._backends.cpu.simd import SimdBackend, native_variant
from shunter._backends.interface import HOST
from shunter._dispatch.dispatcher import AutoDispatcher
from shunter._execution.binding import Binding, Site
from shunter._ops.base import Call
from shunter._options import Options
from shunter._profiling.profiler import Profiler

# Python takes about half a millisecond to decide a call. It is asked at once only about calls that should take:
_WORTH_DECIDING_SECONDS = 200e-6  # in a bucket that it has not seen
_WORTH_A_GPU_SECONDS = 20e-6  # where a card might take them
_WORTH_A_LIBRARY_SECONDS = 5e-3  # in a bucket where BLAS has won
_ANY_SIZE = 2**62


class Family(NamedTuple):
    native: _native.Family
    backends: list[SimdBackend]  # the widest first
    may_leave: bool  # whether its calls might run on another device


class Families:
    def __init__(
        self, options: Options, dispatcher: AutoDispatcher, launches: _native.Launches, profiler: Profiler
    ) -> None:
        self._options, self._dispatcher, self._launches, self._profiler = options, dispatcher, launches, profiler
        self._families: dict[Hashable, Family | None] = {}

    def find(self, call: Call, selector: str, planned: bool) -> Family | None:
        """None if the selector allows none of our CPU kernels."""
        operands = call.inputs[:1] if call.op.variadic else call.inputs
        key = call.label, call.dtype, tuple(x.dtype for x in (*operands, *call.outputs)), selector, planned
        if key not in self._families:
            self._families.setdefault(key, self._new(call, selector))
        return self._families[key]

    def _new(self, call: Call, selector: str) -> Family | None:
        allowed, by_rule = self._dispatcher.select(selector), self._dispatcher.follows_rule
        backends = [each for each in allowed if isinstance(each, SimdBackend) and each.runs_in_process]
        if not backends:
            return None
        backends.sort(key=lambda backend: -backend.rule_rank)
        may_leave = self._dispatcher.wants_gpu(selector) or any(each.device.id != HOST for each in allowed)
        seconds = math.inf if by_rule else _WORTH_A_GPU_SECONDS if may_leave else _WORTH_DECIDING_SECONDS
        reason = self._dispatcher.reason_without_measuring(selector)
        native = _native.Family(
            [(x.planner, x.name, self._profiler.kind(call.label, x.name, call.dtype.name)) for x in backends],
            not self._options.deterministic,
            min(self._options.gpu_threshold, _ANY_SIZE) if by_rule and may_leave else _ANY_SIZE,
            _native.BucketChoice(0, None, 1.0, seconds, reason),
        )
        return Family(native, backends, may_leave)

    def adopt(self, site: Site, binding: Binding | None) -> None:
        """Has native code repeat this binding, and take its variant for calls of about this size.

        Without one, the call has to be placed again each time, and so do those like it.
        """
        call = site.call
        if not (family := self.find(call, site.selector, site.planned)):
            return
        if binding and binding.kernel.program:
            launch, choice = binding.launch, self._choice(family, site, binding)
            launch.seconds = binding.expected_seconds(self._profiler.clock)
        else:
            on_host = binding and binding.field.device.id == HOST and not family.may_leave
            reason = "estimated: a new size is too small to repay deciding it again"
            launch = _native.Launch(HOST, 0, 0)
            choice = _native.BucketChoice(0, None, 1.0, _WORTH_A_LIBRARY_SECONDS if on_host else 0.0, reason)
        self._launches.adopt(family.native, problem_words(call), site.reuse, launch, choice)

    def _choice(self, family: Family, site: Site, binding: Binding) -> _native.BucketChoice:
        winner, seconds = binding.choice.winner, math.inf
        if any(result.rejected for result in binding.choice.results.values()):
            seconds = 0.0
        elif family.may_leave and not self._dispatcher.follows_rule:
            seconds = max(_WORTH_A_GPU_SECONDS, winner.estimate)  # a larger one might be quicker on a card
        if not binding.choice.is_measured or not isinstance(winner.backend, SimdBackend):
            return _native.BucketChoice(0, None, 1.0, seconds, self._dispatcher.reason_without_measuring(site.selector))
        return _native.BucketChoice(
            family.backends.index(winner.backend),
            native_variant(winner.variant),
            binding.predicted_seconds / winner.estimate,
            seconds,
            f"as for a call of about this size, {binding.choice.reason}",
        )
