"""Answers a question with SmolLM2-135M-Instruct, and streams the text. docs/guides/generate.md walks through it.

    python examples/generate.py [PROMPT] [--bits 32|16|8|4] [--top-p P] [--temperature T] [--max-tokens N]

Needs huggingface-hub and tokenizers 1.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

import shunter
from shunter import Tensor

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


def fetch(name: str) -> str:
    """The path of one of the model's files. Only the first time does this ask the hub."""
    path = try_to_load_from_cache(MODEL, name)
    return path if isinstance(path, str) else hf_hub_download(MODEL, name)


class Model:
    """A Llama-style transformer, with a cache of keys and values for `capacity` tokens."""

    def __init__(self, rt: shunter.Runtime, bits: int, capacity: int) -> None:
        with open(fetch("config.json"), "rb") as file:
            self.config = config = json.load(file)
        if capacity > (longest := config["max_position_embeddings"]):
            sys.exit(f"the prompt and its answer may take {capacity} tokens, and the model takes {longest}")
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.width = width = config["hidden_size"] // self.heads
        stored = rt.load(fetch("model.safetensors"))

        def matrix(*names: str, bits: int = bits) -> Any:
            """Matrices that meet the same vector are joined, so that they are one product."""
            parts = [stored.pop(f"model.{name}.weight") for name in names]
            joined = shunter.concat(parts) if parts[1:] else parts[0]
            return joined if bits == 32 else shunter.quantize(joined, bits)

        # The embedding also scores the next token, where fewer than 8 bits would cost the most.
        self.embedding = matrix("embed_tokens", bits=max(bits, 8))
        self.norm = stored["model.norm.weight"]
        self.layers = [
            {
                "attention_norm": stored[f"model.{layer}.input_layernorm.weight"],
                "qkv": matrix(*(f"{layer}.self_attn.{each}_proj" for each in "qkv")),
                "out": matrix(f"{layer}.self_attn.o_proj"),
                "mlp_norm": stored[f"model.{layer}.post_attention_layernorm.weight"],
                "gate_and_up": matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                "down": matrix(f"{layer}.mlp.down_proj"),
                "cache": rt.zeros((2 * self.kv_heads, capacity, width), "float32" if bits >= 16 else "float16"),
            }
            for layer in (f"layers.{number}" for number in range(config["num_hidden_layers"]))
        ]
        angles = np.outer(np.arange(capacity), config["rope_theta"] ** -(np.arange(0, width, 2) / width))
        self.cos = rt.tensor(np.stack([np.cos(angles), np.cos(angles)], 1)[:, None], "float32")
        self.sin = rt.tensor(np.stack([-np.sin(angles), np.sin(angles)], 1)[:, None], "float32")
        # One plan serves a prompt and each later token, wherever they start.
        self.step = rt.compile(self.next_logits, {"ids": {"dtype": "int64", "shape": ["count"]}}, sizes={"start": 0})

    def next_logits(self, ids: Tensor, start: int) -> Tensor:
        return self.states(ids, start)[-1] @ self.embedding.T

    def states(self, ids: Tensor, start: int) -> Tensor:
        """For tokens that follow the `start` that are in the cache."""
        eps, x = self.config["rms_norm_eps"], shunter.take(self.embedding, ids)
        for layer in self.layers:
            x = x + self.attend(layer, shunter.rms_norm(x, layer["attention_norm"], eps), start) @ layer["out"].T
            both = shunter.rms_norm(x, layer["mlp_norm"], eps) @ layer["gate_and_up"].T
            half = both.shape[1] // 2
            x = x + (shunter.silu(both[:, :half]) * both[:, half:]) @ layer["down"].T
        return shunter.rms_norm(x, self.norm, eps)

    def attend(self, layer: dict[str, Any], x: Tensor, start: int) -> Tensor:
        count, end = x.shape[0], start + x.shape[0]
        heads = (x @ layer["qkv"].T).reshape(count, self.heads + 2 * self.kv_heads, self.width)
        # Queries and keys are turned by their positions, which mixes the two halves of each.
        halves = heads[:, : -self.kv_heads].reshape(count, self.heads + self.kv_heads, 2, self.width // 2)
        turned = halves * self.cos[start:end] + halves[:, :, ::-1] * self.sin[start:end]
        turned = turned.reshape(count, self.heads + self.kv_heads, self.width).swapaxes(0, 1)
        keys, values = layer["cache"][: self.kv_heads], layer["cache"][self.kv_heads :]
        keys[:, start:end] = turned[self.heads :]
        values[:, start:end] = heads[:, -self.kv_heads :].swapaxes(0, 1)
        mixed = shunter.attention(turned[: self.heads], keys[:, :end], values[:, :end], causal="lower_right")
        return mixed.swapaxes(0, 1).reshape(count, self.heads * self.width)


def greedy(logits: Tensor) -> int:
    return int(shunter.argmax(logits))


def top_p(p: float, temperature: float, seed: int | None) -> Callable[[Tensor], int]:
    """Draws from the likeliest tokens that together have the probability p."""
    generator = np.random.default_rng(seed)

    def sample(logits: Tensor) -> int:
        probabilities = shunter.softmax(logits / temperature)
        # Those below this bar cannot add up to 1 - p, so only the others are sorted.
        count = max(1, int(shunter.count_nonzero(probabilities >= (1 - p) / logits.size)))
        likeliest, tokens = shunter.topk(probabilities, count)
        totals = np.cumsum(likeliest.numpy(), dtype=np.float64)
        nucleus = totals[: np.searchsorted(totals, p) + 1]
        return int(tokens[np.searchsorted(nucleus, generator.random() * nucleus[-1])])

    return sample


def generate(model: Model, prompt: Sequence[int], count: int, sample: Callable[[Tensor], int]) -> Iterator[int]:
    ids, start = list(prompt), 0
    for _ in range(count):
        logits = model.step(np.array(ids), start=start)
        ids, start = [sample(logits)], start + len(ids)
        yield ids[0]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a question with SmolLM2-135M-Instruct.")
    parser.add_argument("prompt", nargs="?", default="Explain how a shunting yard works.")
    parser.add_argument("--bits", type=int, choices=[32, 16, 8, 4], default=16, help="16 holds these weights exactly")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--top-p", type=float, help="sample, in place of always taking the likeliest token")
    parser.add_argument("--temperature", type=float, default=1.0, help="with --top-p")
    parser.add_argument("--seed", type=int, help="with --top-p")
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    if not (arguments.temperature >= 0.001 and 0 <= (arguments.top_p or 0) <= 1 and (arguments.seed or 0) >= 0):
        parser.error("--temperature must be at least 0.001, --top-p from 0 to 1, and --seed at least 0")
    if arguments.max_tokens < 1 or arguments.prompt != arguments.prompt.encode(errors="replace").decode():
        parser.error("--max-tokens must be at least 1, and the prompt UTF-8")

    tokenizer = Tokenizer.from_file(fetch("tokenizer.json")).compile()
    turns = f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{arguments.prompt}<|im_end|>\n"
    prompt = tokenizer.encode(f"{turns}<|im_start|>assistant\n").ids
    model = Model(shunter.Runtime(backend=arguments.backend), arguments.bits, len(prompt) + arguments.max_tokens)
    sample = top_p(arguments.top_p, arguments.temperature, arguments.seed) if arguments.top_p else greedy

    answer, shown, moments = [], 0, []
    for token in generate(model, prompt, arguments.max_tokens, sample):
        moments.append(time.perf_counter())
        if token == model.config["eos_token_id"]:
            break
        answer.append(token)
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")  # A character may take several tokens.
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print()
    if moments[1:]:
        print(f"{(len(moments) - 1) / (moments[-1] - moments[0]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that it ends quietly when its reader does
    try:
        main()
    except shunter.ShunterError as error:
        sys.exit(str(error))
