"""POST /tensor/{op}."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shunter.serving import (
    MEDIA_TYPES,
    ArgumentError,
    Array,
    Format,
    Op,
    Repeat,
    ShunterError,
    Tensor,
    find_op,
    outline_of,
)
from shunter_service.errors import NotFoundError
from shunter_service.http.answers import Answer, file_answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.decoding import NO_OPTIONS, Decoder, decode_call
from shunter_service.http.exchange import Exchange
from shunter_service.http.routing import Admitted
from shunter_service.http.running import Encoder, compute, schedule, with_timings
from shunter_service.work import OpWork

_MOST_REPEATS = 256


async def run_op(exchange: Admitted) -> Answer:
    try:
        op = find_op(exchange.scope["path_params"]["op"])
    except ArgumentError as error:
        raise NotFoundError(str(error)) from None
    exchange.route = f"POST /tensor/{op.name}"
    return await compute(exchange, _decode, exchange, op, await receive_body(exchange))


def _decode(exchange: Exchange, op: Op, body: Body) -> None:
    repeats, header = exchange.service.repeats, exchange.headers.get
    head = op, exchange.scope["query_string"], header(b"accept"), header(b"content-type"), header(b"content-encoding")
    outline = outline_of(body.data)
    if outline and (known := repeats.get((head, outline.key))):
        repeat, format = known
        if operands := repeat.decode(outline):
            return exchange.ticket.finish(_run_again(exchange, repeat, operands, format))

    decoder = Decoder(exchange, body)
    decoded = decode_call(decoder, op)
    work = OpWork(exchange.service.runtime, op, decoded.arguments, decoded.options.input_dtype)
    encoder = Encoder(exchange, decoded.options, decoder.notes, _describe)
    schedule(exchange, work, decoded.options, encoder.encode, encoder.answer_bytes)

    # A request with an option such as `store` is never kept, so it is checked every time.
    if outline and decoded.options is NO_OPTIONS and not work.residents:
        with suppress(ShunterError):  # The request has been answered.
            if repeat := Repeat.learn(exchange.service.runtime, outline, op, decoded.arguments, work.parsed):
                if len(repeats) >= _MOST_REPEATS:
                    repeats.clear()
                repeats[head, outline.key] = repeat, encoder.format
    return None


def _run_again(exchange: Exchange, repeat: Repeat, operands: tuple[Any, ...], format: Format) -> Answer:
    exchange.stopwatch.lap("decode")
    results = repeat.run(operands)
    exchange.stopwatch.lap("compute")
    if format == "json":
        answer = Answer((repeat.as_json(results),), MEDIA_TYPES["json"])
    else:
        answer = file_answer(repeat.as_arrays(results), format)
    return with_timings(exchange, answer, str(results[0].backend))


def _describe(results: Mapping[str, Tensor | Array]) -> dict[str, Any]:
    first = next(iter(results.values()))
    return {"shape": first.shape, "dtype": first.dtype.name}
