"""The service from Python. httpx is imported only when a client is made."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shunter._client.bodies import Payload, checked_name, option_text, payload_by_name, payload_of_one
from shunter._client.calls import call_payload
from shunter._dtypes import Array
from shunter._errors import ArgumentError, ShapeError
from shunter._execution.python_data import to_array
from shunter._formats import MEDIA_TYPES, read_path
from shunter._formats.safetensors import read_safetensors
from shunter._native import Handle
from shunter._ops import find_op
from shunter._pipeline import Pipeline

if TYPE_CHECKING:
    import ssl


class Client:
    """Talks to `shunter serve`. Arrays go in and out, and a string in place of one names a resident tensor.

    A 503 is tried again up to `retries` times. `timeout` is the longest silence, in seconds. `tls` is for a private
    authority or a client certificate. One client may be used from many threads.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        *,
        timeout: float | None = 330,
        retries: int = 8,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        from shunter._client.connection import Connection

        self._connection = Connection(url, api_key, timeout, retries, tls)

    def call(self, op: str, /, *args: Any, **options: Any) -> Any:
        """Runs an op, with the arguments of its function. Gives an array, or several as that does."""
        results, decision = self._compute(
            f"/tensor/{find_op(op).name}", call_payload(find_op(op), args, options, self._without_rows), options
        )
        if isinstance(results, dict):
            results = tuple(results.values()) if len(results) > 1 else results["result"]
            results = tuple(results) if op == "nonzero" else results
        return results if decision is None else (results, decision)

    def run(
        self, name: str, inputs: Mapping[str, Any], /, sizes: Mapping[str, int] | None = None, **options: Any
    ) -> Any:
        """Runs a stored pipeline. Gives its outputs by name. `sizes` sets those that it declares."""
        if not isinstance(inputs, Mapping):
            raise ArgumentError(f"run: inputs must be a dict of tensors by name, not {type(inputs).__name__}")
        options |= {f"size.{size}": value for size, value in (sizes or {}).items()}
        payload = payload_by_name(list(inputs.items()), options)
        results, decision = self._compute(f"/pipelines/{checked_name(name)}/run", payload, options)
        return results if decision is None else (results, decision)

    def put(self, name: str, array: Any) -> dict[str, Any]:
        """Makes the array resident. Gives its shape, dtype, bytes, version and location."""
        named = {"input_dtype": array._layout.dtype.name} if isinstance(array, Handle) else {}  # so it is not widened
        payload = payload_of_one(array if isinstance(array, str) else to_array(array), named)
        return self._report("PUT", f"/tensors/{checked_name(name)}", payload)

    def get(self, name: str) -> Array:
        return self._fetch(name, {})

    def patch(self, name: str, rows: Any, row: int | Sequence[int] | None = None) -> dict[str, Any]:
        """Writes `rows` from `row` on, or to each row of a list, or at the end. Gives the row, shape and version."""
        place = {} if row is None else {"rows" if np.ndim(row) else "row": option_text(row)}
        return self._report("PATCH", f"/tensors/{checked_name(name)}", payload_of_one(rows, place))

    def delete(self, name: str) -> None:
        self._report("DELETE", f"/tensors/{checked_name(name)}", Payload())

    def put_pipeline(self, name: str, pipeline: Any) -> dict[str, Any]:
        """Stores a Pipeline with its weights; or JSON, whose refs name resident tensors, as text, a dict or a file."""
        from shunter._pipeline.loaded import json_text

        path = f"/pipelines/{checked_name(name)}"
        if isinstance(pipeline, Pipeline):
            return self._report("PUT", path, Payload(list(pipeline._latest().saved_pieces())))
        return self._report("PUT", path, Payload([json_text(pipeline) or read_path(pipeline, max_bytes=sys.maxsize)]))

    def profile(self) -> dict[str, Any]:
        return self._report("GET", "/profile", Payload())

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _report(self, method: str, path: str, payload: Payload) -> dict[str, Any]:
        report: dict[str, Any] = json.loads(self._connection.ask(method, path, payload, MEDIA_TYPES["json"])[0])
        return report

    def _compute(self, path: str, payload: Payload, options: Mapping[str, Any]) -> tuple[Any, Any]:
        """The arrays by name, or a list that describes those that were stored; and the decision, if asked for."""
        if options.get("store") is not None:
            report = self._report("POST", path, payload)
            return report["stored"], report.get("decision")
        body, headers = self._connection.ask("POST", path, payload, MEDIA_TYPES["safetensors"])
        return _arrays_in(body), json.loads(headers.get("shunter-decision", "null"))

    def _fetch(self, name: str, query: dict[str, str]) -> Array:
        path = f"/tensors/{checked_name(name)}"
        body, _ = self._connection.ask("GET", path, Payload(query=query), MEDIA_TYPES["safetensors"])
        return _arrays_in(body)[name]

    def _without_rows(self, name: str) -> Array:
        try:
            return self._fetch(name, {"count": "0"})
        except ShapeError:  # a scalar
            return self._fetch(name, {})


def _arrays_in(body: bytearray) -> dict[str, Array]:
    return read_safetensors(memoryview(body), max_bytes=sys.maxsize)[0]
