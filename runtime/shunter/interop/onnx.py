"""ONNX's backend interface, as `onnx.backend.test` and other tools call it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper
from onnx.backend.base import BackendRep, namedtupledict

from shunter._dtypes import FLOAT32
from shunter._errors import ArgumentError, ShunterError
from shunter._runtime import Runtime, default_runtime

__all__ = ["PreparedModel", "prepare", "run_model", "supports_device"]
_BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


class PreparedModel(BackendRep):
    """`pipeline` is the model as `load_pipeline` gives it."""

    def __init__(self, model: ModelProto, runtime: Runtime, selector: str | None) -> None:
        self.pipeline = runtime.load_pipeline(model.SerializeToString())
        self._runtime, self._selector = runtime, selector
        self._outputs = [(x.name, x.type.tensor_type.elem_type == TensorProto.BFLOAT16) for x in model.graph.output]
        self._results = namedtupledict("Outputs", [name for name, _ in self._outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """From a list of arrays, a dict of them by name, or one. The outputs are found by position or by name."""
        listed = [] if isinstance(inputs, Mapping) else inputs if isinstance(inputs, list | tuple) else [inputs]
        named = {name: _readable(x) for name, x in inputs.items()} if isinstance(inputs, Mapping) else {}
        with self._runtime.use(self._selector or self._runtime._engine.selector.get()):
            results = self.pipeline(*map(_readable, listed), **named)
        return self._results(
            *(np.array(results[name].numpy(), _BFLOAT16 if narrow else None) for name, narrow in self._outputs)
        )


def _readable(x: Any) -> Any:
    return x.astype(FLOAT32) if getattr(x, "dtype", None) == _BFLOAT16 else x


def _selector_for(device: str | None) -> str | None:
    if device is None:
        return None
    kind, _, number = device.lower().partition(":")
    if kind not in ("cpu", "cuda"):
        raise ArgumentError(f"device must be CPU, CUDA or CUDA:number, not {device!r:.80}")
    return kind if kind == "cpu" else f"cuda:{number or 0}"


def prepare(
    model: ModelProto, device: str | None = None, *, runtime: Runtime | None = None, **kwargs: Any
) -> PreparedModel:
    """Without a device, it runs wherever that is quickest."""
    return PreparedModel(model, runtime or default_runtime(), _selector_for(device))


def run_model(model: ModelProto, inputs: Any, device: str | None = None, **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def supports_device(device: str) -> bool:
    try:
        return bool(default_runtime()._engine.dispatcher.select(_selector_for(device) or "auto"))
    except ShunterError:
        return False
