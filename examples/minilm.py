"""The sentence encoder all-MiniLM-L6-v2 written in Python, as one pipeline over the weights in its safetensors file."""

import numpy as np

import shunter
from shunter import Tensor

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
LAYERS, HEADS, WIDTH, EPS = 6, 12, 384, 1e-12
INPUTS = {name: {"dtype": "int64", "shape": ["batch", "length"]} for name in ("input_ids", "attention_mask")}


def pool(states: Tensor, attention_mask: Tensor) -> Tensor:
    """The mean over each sentence's tokens, at unit length. The mean's divisor would cancel."""
    total = shunter.where(attention_mask[:, :, None] != 0, states, 0).sum(axis=1)
    return total / shunter.norm(total, axis=-1, keepdims=True)


def compile_encoder(rt: shunter.Runtime) -> shunter.Pipeline:
    """Takes token ids and a mask that is 0 for padding, and gives each sentence's embedding, at unit length."""
    from huggingface_hub import hf_hub_download

    weights = rt.load(hf_hub_download(MODEL, "model.safetensors"))
    for layer in range(LAYERS):
        # Queries, keys and values come from one matmul.
        for kind in ("weight", "bias"):
            name = f"encoder.layer.{layer}.attention.self"
            parts = [weights.pop(f"{name}.{part}.{kind}").numpy() for part in ("query", "key", "value")]
            weights[f"{name}.{kind}"] = rt.tensor(np.concatenate(parts))
    # Every token is of type 0.
    positions = weights["embeddings.position_embeddings.weight"] + weights["embeddings.token_type_embeddings.weight"][0]

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x: Tensor, name: str) -> Tensor:
        return shunter.layer_norm(x, weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"], EPS)

    def encode(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        batch, length = input_ids.shape
        is_token = attention_mask != 0
        x = shunter.take(weights["embeddings.word_embeddings.weight"], input_ids) + positions[:length]
        x = norm(x, "embeddings")
        for name in (f"encoder.layer.{layer}" for layer in range(LAYERS)):
            heads = linear(x, f"{name}.attention.self").reshape((batch, length, 3 * HEADS, -1)).transpose((0, 2, 1, 3))
            q, k, v = (heads[:, start : start + HEADS] for start in range(0, 3 * HEADS, HEADS))
            attended = shunter.attention(q, k, v, is_token[:, None, None, :])
            joined = attended.transpose((0, 2, 1, 3)).reshape((batch, length, WIDTH))
            x = norm(linear(joined, f"{name}.attention.output.dense") + x, f"{name}.attention.output")
            hidden = shunter.gelu(linear(x, f"{name}.intermediate.dense"))
            x = norm(linear(hidden, f"{name}.output.dense") + x, f"{name}.output")
        return pool(x, attention_mask)

    return rt.compile(encode, inputs=INPUTS, outputs=["embeddings"])
