"""Takes decoded work to its results: at once if it is short, and else in its turn, alone or in a batch."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, cast

from shunter.serving import (
    MOST_BATCH_ROWS,
    Batch,
    Batcher,
    Layout,
    Outcome,
    Prepared,
    Preparer,
    Query,
    Runtime,
    ShunterError,
    Tensor,
    backend_in_place_of_blas,
    duration_text,
    layouts_of,
)
from shunter_service.admission.lanes import LANE_BOUNDS_SECONDS, Lane, Waiting
from shunter_service.admission.queues import Queues
from shunter_service.admission.ticket import Ticket, stopped_by_all
from shunter_service.errors import TimeLimitError
from shunter_service.preconditions import Preconditions
from shunter_service.store import Snapshot, Store, checked_name
from shunter_service.work import Computed, OpWork, PipelineWork

# Below this, stacking a request's rows costs more than it saves.
_WORTH_BATCHING_SECONDS = 1e-4
# A batch answers none of its requests until all their fronts have run, one after another.
_MOST_FRONT_SECONDS = 0.1
_UNPINNED = nullcontext()
_NO_FRONT = Outcome({}, "", 0, 0.0)
_log = logging.getLogger("shunter")

# From the results' names and layouts, the memory that encoding them takes; or it refuses them.
AnswerBytes: TypeAlias = Callable[[tuple[str, ...], tuple[Layout, ...]], int]


@dataclass(slots=True, eq=False)
class Job:
    ticket: Ticket
    work: OpWork | PipelineWork
    encode: Callable[[Computed], object]
    answer_bytes: AnswerBytes
    backend: str | None
    explain: bool
    store: str | None
    preconditions: Preconditions | None = None  # on what `store` writes
    seconds: float = 0.0  # as estimated
    text_bytes: int = 0
    ran_in_a_batch: bool = False

    def check_time(self) -> None:
        if self.seconds > self.ticket.deadline - time.perf_counter():
            raise TimeLimitError(
                f"the work would take about {duration_text(self.seconds)}, more than is left of the "
                f"{self.ticket.timeout_seconds:g} s that --timeout allows; send it in parts"
            )

    def stored_names(self) -> list[str]:
        name, results = str(self.store), self.work.results
        return [name] if len(results) == 1 else [checked_name(f"{name}.{result}") for result in results]


class _Member(NamedTuple):
    """Of a batch. `front` is what has run for this job alone."""

    job: Job
    query: Query
    front: Outcome


class Scheduler:
    """Runs on worker threads, and none of them waits for a turn: a job that must wait is left in its lane."""

    def __init__(self, runtime: Runtime, store: Store, queues: Queues) -> None:
        self.preparer = Preparer(runtime)
        self._runtime, self._store, self._queues = runtime, store, queues
        self._batcher = Batcher(runtime)

    def start(self, job: Job) -> None:
        """Sees that the job's ticket is finished with its encoded results, or fails; or else raises."""
        snapshot, queues = self._store.snapshot, self._queues
        with self._pinned(job.backend):
            prepared = self._prepare(job, snapshot)
        may_batch = job.seconds >= _WORTH_BATCHING_SECONDS and job.work.weights is not None
        if job.seconds < LANE_BOUNDS_SECONDS[0] and not may_batch:
            return self._answer(job, self._run_alone(job, (snapshot, prepared)))

        lane = queues.lanes.lane_for(job.seconds)
        if not queues.quick.has_tasks and queues.lanes.take_if_free(lane):
            try:
                queues.quick.step_aside()
                computed = self._run_alone(job, (snapshot, prepared))
            finally:
                self._pass_on(lane)
            return self._answer(job, computed)

        waiting = self._waiting_for_a_batch(job, snapshot) if may_batch else Waiting(job, job.ticket)
        job.ticket.stopwatch.lap("compute")
        if queues.lanes.join(lane, waiting, queues.check_room):
            # The turn comes after the requests that have arrived already, so that they can share it.
            self._pass_on(lane)
        return None

    def _prepare(self, job: Job, snapshot: Snapshot) -> Prepared:
        """Whatever can be refused before the work is refused here."""
        prepared = job.work.prepare(self.preparer, snapshot)
        if job.store:
            job.stored_names()
        job.text_bytes = job.answer_bytes(job.work.results, prepared.outputs)
        job.seconds = prepared.seconds
        job.check_time()
        return prepared

    def _pinned(self, backend: str | None) -> AbstractContextManager[object]:
        return _UNPINNED if backend is None else self._runtime.use(backend)

    def _reading(self, jobs: Sequence[Job]) -> AbstractContextManager[Snapshot]:
        names = {name for job in jobs for name in job.work.residents}
        return self._store.reading(names, jobs[0].work.pipeline_name)

    # Turns

    def _pass_on(self, lane: Lane) -> None:
        if not self._queues.lanes.leave_if_empty(lane):
            self._queues.quick.submit(lane, self._take_turn, lane)

    def _take_turn(self, lane: Lane) -> None:
        queues = self._queues
        queues.quick.step_aside()
        try:
            done = self._run_all([job for job in queues.lanes.next_turn(lane) if _is_still_wanted(job)])
        finally:
            self._pass_on(lane)
        for job, computed in done.items():
            size = job.text_bytes + sum(array.nbytes for array in computed.arrays.values())
            workers = queues.errands if job.store else queues.workers_for(size)
            workers.submit(job.ticket, job.ticket.step, self._answer, job, computed)

    def _run_all(self, jobs: list[Job]) -> dict[Job, Computed]:
        """Whatever batches leave undone is run alone, so that each error reaches only the request that caused it."""
        done: dict[Job, Computed] = {}
        if len(jobs) > 1:
            try:
                self._run_in_batches(jobs, done)
            except Exception as error:
                level = logging.DEBUG if isinstance(error, ShunterError) else logging.ERROR
                _log.log(level, "a batch failed: %r", error)
        for job in jobs:
            if job not in done:
                try:
                    with stopped_by_all([job.ticket]):
                        done[job] = self._run_alone(job)
                except Exception as error:
                    job.ticket.fail(error)
        return done

    # One job alone

    def _run_alone(self, job: Job, earlier: tuple[Snapshot, Prepared] | None = None) -> Computed:
        """What was prepared `earlier` holds unless the store has changed since."""
        if earlier and not (job.backend or job.work.residents or job.work.pipeline_name):
            return self._compute(job, earlier[1])
        with self._reading([job]) as snapshot, self._pinned(job.backend):
            prepared = earlier[1] if earlier and earlier[0] is snapshot else self._prepare(job, snapshot)
            return self._compute(job, prepared)

    def _compute(self, job: Job, prepared: Prepared) -> Computed:
        ticket = job.ticket
        ticket.check_wanted()
        ticket.memory.claim(job.text_bytes)
        ticket.memory.hold(prepared.peak_bytes)
        decision = prepared.explain() if job.explain else None
        # BLAS runs one call at a time, so beside a longer call the runtime's own kernels are used.
        avoids_blas = not job.explain and self._queues.lanes.has_longer_running(job.seconds)
        with self._pinned(backend_in_place_of_blas(prepared) if avoids_blas else None):
            outcome = prepared.run()
        if (outputs := layouts_of(outcome.results.values())) != prepared.outputs:  # Some sizes depend on values.
            claimed, job.text_bytes = job.text_bytes, job.answer_bytes(job.work.results, outputs)
            ticket.memory.claim(job.text_bytes - claimed)
        arrays = {} if job.store else {name: tensor.numpy() for name, tensor in outcome.results.items()}
        ticket.stopwatch.lap("compute")
        return Computed(arrays or outcome.results, arrays, outcome.backend, outcome.cycles, outcome.seconds, decision)

    # Several jobs together

    def _query(self, job: Job, snapshot: Snapshot) -> Query | None:
        run = None if job.explain or job.store else job.work.as_run(snapshot)
        return self._batcher.query(*run, tables=snapshot.residents) if run else None

    def _waiting_for_a_batch(self, job: Job, snapshot: Snapshot) -> Waiting:
        if not (query := self._query(job, snapshot)):
            return Waiting(job, job.ticket)
        share = query.rows / MOST_BATCH_ROWS
        if front := query.front:
            with self._pinned(job.backend):
                share = max(share, self.preparer.run(front, query.inputs).seconds / _MOST_FRONT_SECONDS)
        return Waiting(job, job.ticket, (query.key, job.work.weights, job.backend), share)

    def _run_in_batches(self, jobs: list[Job], done: dict[Job, Computed]) -> None:
        """Those that waited together may yet differ: in what their fronts give, or since the store has changed."""
        batches = defaultdict[Hashable, list[_Member]](list)
        with self._reading(jobs) as snapshot, self._pinned(jobs[0].backend):
            for job in jobs:
                with suppress(ShunterError):  # It will meet the error again, alone.
                    if query := self._query(job, snapshot):
                        member = self._run_front(job, query)
                        batches[member.query.key].append(member)
            for members in batches.values():
                done.update(self._run_batch(members))

    def _run_front(self, job: Job, query: Query) -> _Member:
        if not (front := query.front):
            return _Member(job, query, _NO_FRONT)
        prepared = self.preparer.run(front, query.inputs)
        job.ticket.memory.hold(prepared.peak_bytes)
        with stopped_by_all([job.ticket]):
            outcome = prepared.run()
        return _Member(job, self._batcher.after_front(query, outcome.results), outcome)

    def _run_batch(self, members: list[_Member]) -> dict[Job, Computed]:
        batch, tickets = Batch([x.query for x in members]), [x.job.ticket for x in members]
        prepared = self.preparer.run(batch.linked, batch.inputs)
        for ticket in tickets:
            ticket.memory.hold((prepared.peak_bytes + batch.stacked_bytes) // len(tickets))
        with stopped_by_all(tickets):
            outcome = prepared.run()
        parts = batch.parts({name: tensor.numpy() for name, tensor in outcome.results.items()})
        done = {}
        for (job, _, front), part in zip(members, parts, strict=True):
            arrays = {name: part[name] if name in part else front.results[name].numpy() for name in job.work.results}
            cycles, seconds = front.cycles + outcome.cycles, front.seconds + outcome.seconds
            done[job] = Computed(arrays, arrays, outcome.backend, cycles, seconds)
        if len(members) > 1:
            self._queues.lanes.count_batch(len(members))
        for job in done:
            job.ticket.batch_size, job.ran_in_a_batch = len(members), True
            job.ticket.stopwatch.lap("compute")
        return done

    # The answer

    def _answer(self, job: Job, computed: Computed) -> None:
        ticket = job.ticket
        ticket.check_wanted()
        if job.store:
            ticket.commit()
            self._queues.quick.step_aside()
            tensors = cast(Iterable[Tensor], computed.results.values())
            computed.stored = self._store.put(dict(zip(job.stored_names(), tensors, strict=True)), job.preconditions)
            ticket.stopwatch.lap("compute")
        elif job.ran_in_a_batch:
            job.text_bytes = job.answer_bytes(job.work.results, layouts_of(computed.arrays.values()))
            ticket.memory.claim(job.text_bytes)
        ticket.finish(job.encode(computed))


def _is_still_wanted(job: Job) -> bool:
    try:
        job.ticket.leave_queue()
        job.check_time()
    except Exception as error:
        job.ticket.fail(error)
        return False
    return True
