"""all-MiniLM-L6-v2 as each peer runs it: from token ids and their mask to embeddings of unit length."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from examples.minilm import EPS, HEADS, LAYERS, MODEL, ONNX_MODEL, WIDTH

Encoder = Callable[[Any, Any], Any]
_LAYER_WEIGHTS = 12 * WIDTH**2
WEIGHT_BYTES = 4 * LAYERS * _LAYER_WEIGHTS


def flops(batch: int, length: int) -> float:
    return 2.0 * batch * length * LAYERS * (_LAYER_WEIGHTS + 2 * length * WIDTH)


def read_weights() -> dict[str, Any]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(MODEL, "model.safetensors"))


def in_numpy(weights: dict[str, Any]) -> Encoder:
    from scipy.special import erf, softmax

    def layer_norm(x: Any, shape: object, weight: Any, bias: Any, eps: float) -> Any:
        x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight + bias

    def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
        return softmax(np.where(mask, q @ k.mT * q.shape[-1] ** -0.5, -np.inf), -1) @ v

    def linear(x: Any, weight: Any, bias: Any) -> Any:
        return (x.reshape(-1, x.shape[-1]) @ weight.T + bias).reshape(*x.shape[:-1], -1)

    return _encoder(weights, linear, layer_norm, attention, lambda x: x / 2 * (1 + erf(x * 0.5**0.5)))


def in_torch() -> Encoder:
    import torch
    from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

    weights = {name: torch.tensor(x) for name, x in read_weights().items()}
    return _encoder(weights, linear, layer_norm, scaled_dot_product_attention, gelu)


def in_onnx_runtime(open_session: Callable[[bytes], Any]) -> Encoder:
    from huggingface_hub import hf_hub_download

    session = open_session(Path(hf_hub_download(*ONNX_MODEL)).read_bytes())

    def encode(ids: Any, mask: Any) -> Any:
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return _pooled(session.run(None, feeds)[0], mask != 0)

    return encode


def _pooled(states: Any, is_token: Any) -> Any:
    total = (states * is_token[:, :, None]).sum(1)
    return total / (total * total).sum(1)[:, None] ** 0.5


def _encoder(weights: dict[str, Any], linear: Any, layer_norm: Any, attention: Any, gelu: Any) -> Encoder:
    def dense(x: Any, name: str) -> Any:
        return linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return layer_norm(x, (WIDTH,), weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"], EPS)

    def encode(ids: Any, mask: Any) -> Any:
        words, places, types = (
            weights[f"embeddings.{x}_embeddings.weight"] for x in ("word", "position", "token_type")
        )
        x, is_token = norm(words[ids] + places[: ids.shape[1]] + types[0], "embeddings"), mask != 0
        for name in (f"encoder.layer.{layer}" for layer in range(LAYERS)):
            parts = (dense(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value"))
            heads = (part.reshape(*ids.shape, HEADS, -1).swapaxes(1, 2) for part in parts)
            attended = attention(*heads, is_token[:, None, None, :]).swapaxes(1, 2).reshape(x.shape)
            x = norm(dense(attended, f"{name}.attention.output.dense") + x, f"{name}.attention.output")
            x = norm(dense(gelu(dense(x, f"{name}.intermediate.dense")), f"{name}.output.dense") + x, f"{name}.output")
        return _pooled(x, is_token)

    return encode
