"""all-MiniLM-L6-v2's architecture with seeded random weights, for a host that has no model files."""

import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import shunter
from benchmarks import minilm
from benchmarks.cases import Array
from examples.minilm import LAYERS, WIDTH, compile_encoder

VOCABULARY, _POSITIONS, _TOKEN_TYPES = 30_522, 512, 2


@cache
def random_weights() -> dict[str, Array]:
    """By the names of the real file. Each layer keeps the scale of its input, so that all of them affect the result."""
    generator = np.random.default_rng(0)
    weights: dict[str, Array] = {}

    def draw(*shape: int, scale: float) -> Array:
        return generator.standard_normal(shape, np.float32) * scale

    def add_linear(name: str, outputs: int, inputs: int) -> None:
        weights[f"{name}.weight"] = draw(outputs, inputs, scale=inputs**-0.5)
        weights[f"{name}.bias"] = draw(outputs, scale=0.1)

    def add_norm(name: str) -> None:
        weights[f"{name}.LayerNorm.weight"] = 1 + draw(WIDTH, scale=0.1)
        weights[f"{name}.LayerNorm.bias"] = draw(WIDTH, scale=0.1)

    for table, rows in (("word", VOCABULARY), ("position", _POSITIONS), ("token_type", _TOKEN_TYPES)):
        weights[f"embeddings.{table}_embeddings.weight"] = draw(rows, WIDTH, scale=0.05)
    add_norm("embeddings")
    for name in (f"encoder.layer.{layer}" for layer in range(LAYERS)):
        for part in ("self.query", "self.key", "self.value", "output.dense"):
            add_linear(f"{name}.attention.{part}", WIDTH, WIDTH)
        add_norm(f"{name}.attention.output")
        add_linear(f"{name}.intermediate.dense", 4 * WIDTH, WIDTH)
        add_linear(f"{name}.output.dense", WIDTH, 4 * WIDTH)
        add_norm(f"{name}.output")
    return weights


def in_shunter(runtime: shunter.Runtime) -> shunter.Pipeline:
    """The example's own pipeline. It asks the hub for its file, and is given ours."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        shunter.save(path, random_weights())
        hub = ModuleType("huggingface_hub")
        vars(hub)["hf_hub_download"] = lambda repository, file: path
        real_hub = sys.modules.get(hub.__name__)
        sys.modules[hub.__name__] = hub
        try:
            return compile_encoder(runtime)
        finally:
            del sys.modules[hub.__name__]
            if real_hub:
                sys.modules[hub.__name__] = real_hub


def in_torch(device: str) -> Any:
    import torch
    from torch.nn.functional import gelu, layer_norm, linear, scaled_dot_product_attention

    weights = {name: torch.tensor(x, device=device) for name, x in random_weights().items()}
    return minilm._encoder(weights, linear, layer_norm, scaled_dot_product_attention, gelu)
