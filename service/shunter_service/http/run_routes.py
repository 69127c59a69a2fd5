"""POST /pipelines/{name}/run. The route's docstring is its summary in the API's docs."""

from collections.abc import Mapping
from typing import Any

from shunter import Tensor
from shunter._dtypes import Array
from shunter_service.http.answers import Answer
from shunter_service.http.body import Body, receive_body
from shunter_service.http.decoding import Decoder, decode_run
from shunter_service.http.exchange import Exchange
from shunter_service.http.running import Encoder, compute, schedule_run


async def run_pipeline(exchange: Exchange) -> Answer:
    """Runs the pipeline on inputs by name, with the resident tensors as they are now."""
    name = exchange.scope["path_params"]["name"]
    exchange.service.store.snapshot.find_pipeline(name)
    exchange.route = f"POST /pipelines/{name}/run"
    return await compute(exchange, _decode, exchange, name, await receive_body(exchange))


def _decode(exchange: Exchange, name: str, body: Body) -> None:
    decoder = Decoder(exchange, body)
    decoded = decode_run(decoder, decoder.snapshot.find_pipeline(name).graph)
    encoder = Encoder(exchange, decoded.options, decoder.notes, _describe, within="outputs")
    schedule_run(exchange, name, decoded, encoder.encode, encoder.answer_bytes)


def _describe(results: Mapping[str, Tensor | Array]) -> dict[str, Any]:
    return {
        "shapes": {name: tensor.shape for name, tensor in results.items()},
        "dtypes": {name: tensor.dtype.name for name, tensor in results.items()},
    }
