"""Takes decoded work to its results: at once if it is short, and else in its turn, alone or in a batch."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from shunter import Runtime, ShunterError, Tensor
from shunter._backends.interface import HOST
from shunter._layout import Layout
from shunter._table import duration_text
from shunter.serving.calls import BLAS, PreparedCall
from shunter_service.admission.batching import Batcher, Query, unstack
from shunter_service.admission.lanes import LANE_BOUNDS_SECONDS, Lane
from shunter_service.admission.queues import Queues
from shunter_service.admission.ticket import Ticket, stopped_by_all
from shunter_service.errors import TimeLimitError
from shunter_service.preconditions import Preconditions
from shunter_service.store import Snapshot, Store, checked_name
from shunter_service.work import Computed, OpWork, PipelineWork, Prepared, Preparer

# Below this, stacking a request's rows costs more than it saves.
_WORTH_BATCHING_SECONDS = 1e-4
_UNPINNED = nullcontext()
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
    seconds: float = 0.0
    text_bytes: int = 0
    query: Query | None = None


class Scheduler:
    """Runs on worker threads, and none of them waits for a turn: a job that must wait is left in its lane."""

    def __init__(self, runtime: Runtime, store: Store, queues: Queues) -> None:
        self.preparer = Preparer(runtime)
        self._runtime, self._store, self._queues = runtime, store, queues
        self._batcher = None if runtime._engine.options.deterministic else Batcher(runtime._engine)

    def start(self, job: Job) -> None:
        """Sees that the job's ticket is finished with its encoded results, or fails; or else raises."""
        snapshot, queues = self._store.snapshot, self._queues
        with self._pinned(job):
            prepared = self._prepare(job, snapshot)
        may_batch = job.seconds >= _WORTH_BATCHING_SECONDS and job.work.weights is not None
        if job.seconds < LANE_BOUNDS_SECONDS[0] and not may_batch:
            return self._answer(job, self._run(job, (snapshot, prepared)))

        lane = queues.lanes.lane_for(job.seconds)
        if not queues.quick.has_tasks and queues.lanes.take_if_free(lane):
            try:
                queues.quick.step_aside()
                computed = self._run(job, (snapshot, prepared))
            finally:
                self._pass_on(lane)
            return self._answer(job, computed)

        if may_batch:
            with suppress(ShunterError):  # Such as a graph that its rewriting makes too long.
                job.query = self._query(job, snapshot)
        job.ticket.stopwatch.lap("compute")
        if queues.lanes.join(lane, job, queues.check_room):
            self._pass_on(
                lane
            )  # The turn comes after the requests that have arrived already, so that they can share it.
        return None

    def _pinned(self, job: Job) -> AbstractContextManager[object]:
        return _UNPINNED if job.backend is None else self._runtime.use(job.backend)

    def _prepare(self, job: Job, snapshot: Snapshot) -> Prepared:
        prepared = job.work.prepare(self.preparer, snapshot)
        if job.store:
            _resident_names(job)
        job.text_bytes = job.answer_bytes(job.work.results, prepared.outputs)
        job.seconds = prepared.seconds
        self._check_time(job)
        return prepared

    def _check_time(self, job: Job) -> None:
        if job.seconds > job.ticket.deadline - time.perf_counter():
            raise TimeLimitError(
                f"the work would take about {duration_text(job.seconds)}, more than is left of the "
                f"{job.ticket.timeout_seconds:g} s that --timeout allows; send it in parts"
            )

    def _query(self, job: Job, snapshot: Snapshot) -> Query | None:
        run = job.work.as_run(snapshot) if self._batcher and not (job.explain or job.store) else None
        query = self._batcher.query(*run, job.backend) if self._batcher and run else None
        return query and replace(query, key=(query.key, job.work.weights))

    def _pass_on(self, lane: Lane) -> None:
        if not self._queues.lanes.leave_if_empty(lane):
            self._queues.quick.submit(lane, self._take_turn, lane)

    def _take_turn(self, lane: Lane) -> None:
        queues = self._queues
        queues.quick.step_aside()
        try:
            done = self._run_all([job for job in queues.lanes.next_turn(lane) if self._is_still_wanted(job)])
        finally:
            self._pass_on(lane)
        for job, computed in done:
            size = job.text_bytes + sum(array.nbytes for array in computed.arrays.values())
            workers = queues.errands if job.store else queues.workers_for(size)
            workers.submit(job.ticket, job.ticket.step, self._answer, job, computed)

    def _is_still_wanted(self, job: Job) -> bool:
        try:
            job.ticket.leave_queue()
            self._check_time(job)
        except Exception as error:
            job.ticket.fail(error)
            return False
        return True

    def _run_all(self, jobs: list[Job]) -> list[tuple[Job, Computed]]:
        """Whatever a batch leaves undone is run alone, so that each error reaches only the request that caused it."""
        done: dict[Job, Computed] = {}
        if len(jobs) > 1:
            try:
                done = self._run_together(jobs)
            except Exception as error:
                _log.log(
                    logging.DEBUG if isinstance(error, ShunterError) else logging.ERROR, "a batch failed: %r", error
                )
        for job in jobs:
            try:
                if job not in done:
                    with stopped_by_all([job.ticket]):
                        done[job] = self._run(job)
            except Exception as error:
                job.ticket.fail(error)
        return list(done.items())

    def _reading(self, jobs: Sequence[Job]) -> AbstractContextManager[Snapshot]:
        names = {name for job in jobs for name in job.work.residents}
        return self._store.reading(names, jobs[0].work.pipeline_name)

    def _run(self, job: Job, earlier: tuple[Snapshot, Prepared] | None = None) -> Computed:
        work = job.work
        if earlier and not (job.backend or work.residents or work.pipeline_name):
            return self._compute(job, earlier[1])
        with self._reading([job]) as snapshot, self._pinned(job):
            return self._compute(
                job, earlier[1] if earlier and earlier[0] is snapshot else self._prepare(job, snapshot)
            )

    def _compute(self, job: Job, prepared: Prepared) -> Computed:
        ticket = job.ticket
        ticket.check_wanted()
        ticket.memory.claim(job.text_bytes)
        ticket.memory.hold(prepared.peak_bytes)
        decision = prepared.explain() if job.explain else None
        with self._clear_of_blas(job, prepared):
            outcome = prepared.run()
        if (outputs := tuple([x._layout for x in outcome.results.values()])) != prepared.outputs:
            # Some sizes depend on values.
            claimed, job.text_bytes = job.text_bytes, job.answer_bytes(job.work.results, outputs)
            ticket.memory.claim(job.text_bytes - claimed)
        arrays = {} if job.store else {name: tensor.numpy() for name, tensor in outcome.results.items()}
        ticket.stopwatch.lap("compute")
        return Computed(arrays or outcome.results, arrays, outcome.backend, outcome.cycles, outcome.seconds, decision)

    def _clear_of_blas(self, job: Job, prepared: Prepared) -> AbstractContextManager[object]:
        """BLAS runs one call at a time, so beside a longer call the runtime's own kernels are used."""
        engine = self._runtime._engine
        if (
            self._queues.lanes.has_longer_running(job.seconds)
            and engine.selector.get() in ("auto", HOST)
            and isinstance(prepared, PreparedCall)
            and not job.explain
            and prepared.may_use_blas
        ):
            return self._runtime.use([x.name for x in engine.hardware.host.backends if x.name != BLAS][-1])
        return _UNPINNED

    def _run_together(self, jobs: list[Job]) -> dict[Job, Computed]:
        assert self._batcher
        with self._reading(jobs) as snapshot, self._pinned(jobs[0]):
            members: dict[Job, Query] = {}
            key = None
            for job in jobs:
                with suppress(ShunterError):  # The tensors may have changed since it was queued.
                    if (query := self._query(job, snapshot)) and query.key == (key := key or query.key):
                        outputs = tuple(x.layout for x in query.form.outputs)
                        job.text_bytes = job.answer_bytes(job.work.results, outputs)
                        members[job] = query
            queries = list(members.values())
            if len(queries) < 2:
                return {}
            linked, inputs = self._batcher.stack(queries)
            prepared = self.preparer.run(linked, inputs)
            share = (prepared.peak_bytes + sum(x._layout.nbytes for x in inputs)) // len(members)
            for job in members:
                job.ticket.memory.hold(share)
            with stopped_by_all([job.ticket for job in members]):
                outcome = prepared.run()
            parts = unstack(queries, {name: tensor.numpy() for name, tensor in outcome.results.items()})
        self._queues.lanes.count_batch(len(members))
        done = {}
        for job, part in zip(members, parts, strict=True):
            job.ticket.batch_size = len(members)
            job.ticket.stopwatch.lap("compute")
            done[job] = Computed(part, part, outcome.backend, outcome.cycles, outcome.seconds)
        return done

    def _answer(self, job: Job, computed: Computed) -> None:
        ticket = job.ticket
        ticket.check_wanted()
        if job.store:
            ticket.commit()
            self._queues.quick.step_aside()
            tensors = cast(Iterable[Tensor], computed.results.values())
            named = dict(zip(_resident_names(job), tensors, strict=True))
            computed.stored = self._store.put(named, job.preconditions)
            ticket.stopwatch.lap("compute")
        elif ticket.batch_size > 1:
            ticket.memory.claim(job.text_bytes)
        ticket.finish(job.encode(computed))


def _resident_names(job: Job) -> list[str]:
    name, results = str(job.store), job.work.results
    return [name] if len(results) == 1 else [checked_name(f"{name}.{result}") for result in results]
