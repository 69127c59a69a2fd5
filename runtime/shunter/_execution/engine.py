"""The working part of a runtime. Python decides the first call of a kind; native code plans and runs the rest."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from shunter import _native
from shunter._backends.hardware import find_hardware
from shunter._backends.in_flight import InFlight, setting_aside
from shunter._backends.interface import HOST, DeviceError, DeviceFullError, KernelError, Packing, SeparateDevice, failed
from shunter._dispatch.decision import Decision
from shunter._dispatch.dispatcher import AutoDispatcher
from shunter._dispatch.placement import Quote, add_regret
from shunter._dispatch.tuner import AutoTuner
from shunter._errors import ArgumentError, LimitError, ShunterError
from shunter._execution.binding import Binding, ChooseAgainError, Site
from shunter._execution.evictor import Evictor
from shunter._execution.families import Families
from shunter._execution.packer import Packer, put_off_packing
from shunter._execution.replays import Replays
from shunter._execution.rules import add_rule
from shunter._execution.sites import Operands, Sites, too_large
from shunter._execution.splitting import best_cut, run_in_halves
from shunter._execution.versions import input_regions
from shunter._memory import Memory, changes, storage_on
from shunter._memory.copies import copies_of
from shunter._memory.foreign import hand_back
from shunter._native import Handle, HostBuffer, activity
from shunter._ops.base import Op
from shunter._ops.fused import Separable
from shunter._options import Options
from shunter._profiling import profiler
from shunter._profiling.clock import system_clock

_BUSY_SECONDS_BETWEEN_REVIEWS = 0.025  # of eager calls that native code planned itself


class Engine(_native.Launcher):
    def __init__(self, tensor_type: type[Handle], options: Options) -> None:
        self.options = options
        self.hardware = hardware = find_hardware(options)
        self.clock = system_clock()
        selector = sys.intern(options.backend)  # the launcher compares selectors by identity
        self.selector = ContextVar("shunter_selector", default=selector)
        self.launches = _native.Launches(self.clock.native, profiler.MOST_ROWS)
        reviews = self.clock.ticks(_BUSY_SECONDS_BETWEEN_REVIEWS)
        super().__init__(
            tensor_type, self.selector, changes, hardware.host.pool, self.clock.native, reviews, self.launches
        )
        self.profiling = options.profiling
        self.profiler = profiler.Profiler(self.clock, self.launches.timeline, self.launches.rows)
        self.in_flight = InFlight(self.clock)
        self.memory = Memory(hardware.host, self.profiler, self.in_flight)
        self.replays = Replays(self.memory, self.profiler, self.in_flight)
        self.sites = Sites(options, hardware, self.profiler, self.launches)
        self.packer = Packer(self.memory)
        self.dispatcher: AutoDispatcher = self.sites.dispatcher
        self.tuner: AutoTuner = self.sites.tuner
        self.dispatcher.select(selector)
        # Both read files, which the first call should not wait for.
        self.dispatcher.wants_gpu(selector)
        self.tuner.known(hardware.host)
        self.families = Families(options, self.dispatcher, self.launches, self.profiler)
        self.profile_epoch = 0
        self._closed = False

    def run(
        self,
        op: Op,
        operands: Operands,
        options: tuple[Any, ...],
        selector: str | None = None,
        then: Callable[[Site, Binding | None], None] | None = None,
    ) -> Any:
        """A tensor, or a tuple of them. `selector` overrides the one in use.

        `then` is given the site afterwards; and the binding, if the next such call need not be placed again.
        """
        self.check_open()
        self.reviewed_at_busy_ticks = self.busy_ticks
        if op.writes and operands[0]._storage.shared and not self.is_on_host(selector or self.selector.get()):
            selector = HOST  # no copy of it on a card would stay current
        site = self.sites.find(op, operands, op.settle(options), selector or self.selector.get(), self.busy_ticks)
        results = repeatable = cut = separable = None
        try:
            with suppress(ChooseAgainError):
                results, repeatable = self._place_and_launch(site, operands)
        except LimitError as error:
            if isinstance(error, DeviceFullError):
                cut, separable = best_cut(site.call), op if isinstance(op, Separable) else None
            if not cut and not separable:
                raise too_large(site.call, error) from None
        # Not in the handler, whose traceback would keep the failed try's buffers.
        if separable:
            results = separable.run_apart(partial(self.run, selector=selector), operands, options)
        elif results is None:
            if not cut:
                return self.run(op, operands, options, selector, then)

            def run(parts: Operands, size: int) -> Any:
                return self.run(op, parts, op.options_for_part(options, cut, size), selector)

            results = run_in_halves(self, self.memory, site.call, cut, operands, run)
        if not selector and not any(x._storage.copies for x in operands):
            self.families.adopt(site, repeatable)
        if then:
            then(site, None if selector else repeatable)
        return results[0] if len(results) == 1 else results

    def plans_exactly(self, has_rivals: bool) -> bool:
        """Whether a GPU's plan is only for the sizes that it was made for, since no earlier call may sway a choice."""
        return self.options.deterministic or (has_rivals and self.dispatcher.follows_rule)

    def is_on_host(self, selector: str) -> bool:
        is_alone = all(backend.device is self.hardware.host for backend in self.dispatcher.select(selector))
        return is_alone and not self.dispatcher.wants_gpu(selector)

    def learn(self, op: Op, operands: tuple[Any, ...], options: tuple[Any, ...]) -> None:
        """After a call that came through Python, so that those like it need not."""
        if self.lacks_rule(op, operands, options, op.size_options):
            add_rule(self, self.families, self.selector.get(), op, operands, options)

    def _place_and_launch(self, site: Site, operands: Operands) -> tuple[Operands, Binding | None]:
        """Also gives the binding, if the next such call on host data need not be placed again."""
        if len(site.bindings) == 1:
            (binding,) = site.bindings.values()
            return self.launch(site, binding, operands, []), binding
        quotes = self.sites.quotes(site, operands)
        while True:
            binding = site.bindings[quotes[0].device]
            try:
                results = self.launch(site, binding, operands, quotes)
                break
            except LimitError:
                if len(quotes) == 1 or quotes[0].device is self.hardware.host:
                    raise
                del quotes[0]
        if self.dispatcher.follows_rule:
            return results, binding if binding is next(iter(site.bindings.values())) else None
        regretted = add_regret(quotes[0], quotes)
        others = (
            site.bindings[device] for device in self.sites.devices_to_measure(site) if device is not quotes[0].device
        )
        return results, None if regretted or any(other.choice.untried for other in others) else binding

    def launch(self, site: Site, binding: Binding, operands: Operands, quotes: list[Quote]) -> Operands:
        call, backend = site.call, binding.choice.winner.backend
        device, memory, weights = backend.device, self.memory, call.op.weights
        inputs, made = (operands[1:], ()) if call.op.writes else (operands, call.outputs)
        activity.begin()
        try:
            with setting_aside(device), ExitStack() as writing:
                kernel = binding.kernel
                moment = memory.hold((x._storage for x in operands), device)
                if not kernel.is_ready:
                    kernel.prepare(Evictor(memory, device, moment))
                outputs = [memory.allocate(device, layout.nbytes, moment) for layout in made]
                scratch = memory.allocate(device, kernel.scratch_bytes, moment)
                regions = input_regions(memory, self.packed, inputs, device, moment, kernel, weights)
                regions += [(buffer, 0) for buffer in outputs]
                if call.op.writes:
                    regions.append(writing.enter_context(memory.writing_on(device, operands[0], moment)))
                try:
                    completion = kernel.launch(regions, scratch)
                except DeviceFullError as error:
                    completion = Evictor(memory, device, moment).retry(partial(kernel.launch, regions, scratch), error)
                if device is not self.hardware.host:
                    hand_back((x._storage for x in operands), device)
        except DeviceError:
            raise ChooseAgainError from None
        except KernelError as error:
            self.sites.set_aside(site, binding, error)
            raise ChooseAgainError from None
        finally:
            activity.end()

        if weights >= 0:
            operands[weights]._storage.uses += 1
        if backend.linger_seconds:
            self.tuner.hold_off(backend.linger_seconds)
        if isinstance(device, SeparateDevice):
            queued_seconds = max(0.0, binding.predicted_seconds - backend.overhead_seconds)
            self.replays.queued(device, queued_seconds, site.demand)
        self.enter_in_profile(binding, quotes)
        results = tuple(
            self.wrap(storage_on(device, buffer, layout.nbytes, site.demand), layout, 0)
            for buffer, layout in zip(outputs, made, strict=True)
        )
        for result in results:
            result._backend = backend.name
        self.replays.timed(self, device, completion, partial(_record, binding.launch), results)
        return results

    def packed(self, weights: Handle, packing: Packing) -> HostBuffer:
        """If the form is not to be had at once, the call is chosen again for weights that are not packed."""
        if form := weights._storage.find_packed(packing.key, weights._offset):
            return form
        if packing.size > self.most_packed_at_once:
            self.packer.request([(weights, packing)])
        elif form := self.memory.packed(weights, packing):
            return form
        else:
            put_off_packing(weights)
        raise ChooseAgainError

    def enter_in_profile(self, binding: Binding, quotes: list[Quote]) -> None:
        if binding.profile_epoch != self.profile_epoch:
            call, backend = binding.field.call, binding.choice.winner.backend
            shapes, reason = tuple(x.shape for x in call.inputs or call.outputs), self.sites.reason(binding, quotes)
            binding.launch.row = self.profiler.op_row(call.label, backend.name, call.dtype.name, shapes, reason)
            binding.profile_epoch = self.profile_epoch

    def explain(self, op: Op, operands: Operands, options: tuple[Any, ...]) -> Decision:
        self.check_open()
        self.packer.finish()
        self.in_flight.collect()
        return self.sites.explain(op, operands, op.settle(options), self.selector.get())

    def move(self, tensor: Handle, selector: str) -> None:
        device = self.hardware.pinned(selector)[0].device
        if tensor._storage.shared:
            if device.id in self.memory.location(tensor._storage):
                return
            raise ArgumentError(f"to: others can write this memory, so no copy on {device.id} would stay current")
        try:
            with setting_aside(device):
                self.memory.current(tensor._storage, device)
            for copy in copies_of(tensor._storage):
                copy.is_asked_for = copy.device is device
        except DeviceError:
            assert isinstance(device, SeparateDevice)
            raise failed(device) from None
        except LimitError as error:
            raise LimitError(f"to: the tensor {error}") from None

    def forget_device(self, guest: SeparateDevice) -> None:
        """So that its context is released with the last tensor in it."""
        self.in_flight.forget(guest)
        self.tuner.forget(guest)
        self.sites.clear()
        guest.close()

    def reset_profile(self) -> None:
        self.in_flight.collect(wait=True)
        self.profiler.reset()
        self.profile_epoch += 1
        self.launches.clear()

    def forget(self) -> None:
        """Every call is decided afresh."""
        self.sites.clear()
        self.launches.clear()
        self.forget_rules()

    def check_open(self) -> None:
        if self._closed:
            raise ShunterError("this runtime is closed; make a new one with shunter.Runtime()")

    def close(self) -> None:
        self._closed = True
        self.tuner.stop()
        self.packer.finish()
        self.in_flight.collect(wait=True)
        self.forget()
        while self.hardware.guests:
            self.forget_device(self.hardware.guests.popitem()[1])
        for device in self.hardware.devices:
            device.close()


def _record(launch: _native.Launch, engine: _native.Launcher, start: int, ticks: int) -> None:
    engine.record(launch, start, ticks)
