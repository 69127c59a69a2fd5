"""POST /tensor/{op}."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shunter import ArgumentError, ShunterError, Tensor
from shunter._dtypes import Array
from shunter._ops import find_op
from shunter._ops.base import Op
from shunter_service.errors import NotFoundError
from shunter_service.http.answers import Answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.decoding import NO_OPTIONS, Decoder, decode_call
from shunter_service.http.exchange import Exchange
from shunter_service.http.repeats import learn, outline_of
from shunter_service.http.running import Encoder, compute, schedule
from shunter_service.work import OpWork


async def post_op(exchange: Exchange) -> Answer:
    try:
        op = find_op(exchange.scope["path_params"]["op"])
    except ArgumentError as error:
        raise NotFoundError(str(error)) from None
    exchange.route = f"POST /tensor/{op.name}"
    return await compute(exchange, _decode, exchange, op, await receive_body(exchange))


def _decode(exchange: Exchange, op: Op, body: Body) -> None:
    outline = outline_of(exchange, op, body.data)
    repeat = outline and exchange.service.repeats.get(outline.key)
    if repeat and (answer := repeat.answer(exchange, outline)):
        return exchange.ticket.finish(answer)
    decoder = Decoder(exchange, body)
    decoded = decode_call(decoder, op)
    work = OpWork(exchange.service.runtime, op, decoded.arguments, decoded.options.input_dtype)
    encoder = Encoder(exchange, decoded.options, decoder.notes, _describe)
    schedule(exchange, work, decoded.options, encoder.encode, encoder.answer_bytes)
    if outline and decoded.options is NO_OPTIONS and encoder.format == "json" and not work.residents:
        with suppress(ShunterError):  # The request has been answered.
            learn(exchange.service, outline, op, decoded.arguments, work.parsed)
    return None


def _describe(results: Mapping[str, Tensor | Array]) -> dict[str, Any]:
    first = next(iter(results.values()))
    return {"shape": first.shape, "dtype": first.dtype.name}
