"""From a request's body to its answer, for ops and pipelines alike."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

from shunter.serving import Array, Format, Layout, Tensor, check_text_size
from shunter_service.admission.scheduler import AnswerBytes, Job
from shunter_service.http.answers import Answer, file_answer, json_answer
from shunter_service.http.decoding import DecodedCall
from shunter_service.http.exchange import Exchange
from shunter_service.http.negotiation import accepted_format
from shunter_service.http.options import CallOptions
from shunter_service.preconditions import read_preconditions
from shunter_service.work import Computed, OpWork, PipelineWork

Describe: TypeAlias = Callable[[Mapping[str, Tensor | Array]], dict[str, Any]]
Encode: TypeAlias = Callable[[Computed], Answer]


def compute(exchange: Exchange, decode: Callable[..., None], *arguments: Any) -> Awaitable[Answer]:
    """`decode` runs in a worker, and ends by calling `schedule`."""
    return exchange.ticket.hand_to(
        exchange.service.admission.queues.workers_for(exchange.body_bytes), decode, *arguments
    )


def schedule(
    exchange: Exchange, work: OpWork | PipelineWork, options: CallOptions, encode: Encode, answer_bytes: AnswerBytes
) -> None:
    exchange.stopwatch.lap("decode")
    job = Job(exchange.ticket, work, encode, answer_bytes, options.backend, options.explain, options.store)
    if options.store:
        exchange.refuse_read_key("store a result")
        job.preconditions = read_preconditions(exchange.scope["headers"])
    exchange.service.scheduler.start(job)


def with_timings(exchange: Exchange, answer: Answer, backend: str, vary: bytes = b"Accept") -> Answer:
    """Finishes the answer of an op or a run. `vary` names the header that chose its form."""
    exchange.stopwatch.lap("encode")
    answer.raw_headers += (
        (b"shunter-backend", backend.encode()),
        (b"server-timing", exchange.stopwatch.server_timing()),
        (b"vary", vary),
    )
    if exchange.ticket.batch_size > 1:
        answer.add_header("shunter-batch", str(exchange.ticket.batch_size))
    return answer


def schedule_run(
    exchange: Exchange, name: str, decoded: DecodedCall, encode: Encode, answer_bytes: AnswerBytes
) -> None:
    service = exchange.service
    # With store, they are about the tensors that it writes.
    preconditions = None if decoded.options.store else read_preconditions(exchange.scope["headers"])
    work = PipelineWork(
        service.runtime, name, decoded.arguments, decoded.options.input_dtype, preconditions, decoded.sizes
    )
    work.as_run(service.store.snapshot)  # which parses its text
    schedule(exchange, work, decoded.options, encode, answer_bytes)


class Encoder:
    """Answers in the format that the client accepts.

    In JSON, `describe` gives the fields about the results, and `within` names the member that holds their values.
    """

    def __init__(
        self, exchange: Exchange, options: CallOptions, notes: list[str], describe: Describe, within: str | None = None
    ) -> None:
        self._accept = None if options.store else exchange.header(b"accept")
        self._exchange = exchange
        self._notes, self._describe, self._within = notes, describe, within
        self.format: Format = "json"

    def answer_bytes(self, results: tuple[str, ...], layouts: tuple[Layout, ...]) -> int:
        if self._accept is None:
            return 0
        self.format = accepted_format(self._accept, results)
        return check_text_size(layouts, self.format, self._exchange.service.memory_limit)

    def encode(self, computed: Computed) -> Answer:
        return with_timings(self._exchange, self._answer(computed), computed.backend)

    def _answer(self, computed: Computed) -> Answer:
        arrays = computed.arrays
        if self.format != "json":
            answer = file_answer(arrays, self.format)
            if computed.decision:
                answer.add_decision(computed.decision)
            if self._notes:
                answer.add_notes(self._notes)
            return answer
        fields = self._describe(computed.results)
        fields["backend"], fields["cycles"], fields["seconds"] = computed.backend, computed.cycles, computed.seconds
        if computed.stored:
            fields["stored"] = [each.describe() for each in computed.stored]
        if computed.decision:
            fields["decision"] = computed.decision
        if self._notes:
            fields["notes"] = self._notes
        return json_answer(fields, {self._within: arrays} if self._within and arrays else arrays)
