"""Embeds sentences with all-MiniLM-L6-v2, in this process and stored in a Shunter service.

    python examples/sentence_embeddings.py [SENTENCE...] [--backend SELECTOR] [--url URL | --no-service] [--explain]

minilm.py has the model. Each answer is checked against ONNX Runtime.
Needs httpx, huggingface-hub, onnxruntime and tokenizers 1.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from local_service import connect, send
from minilm import MODEL, ONNX_MODEL, compile_encoder
from numpy.typing import ArrayLike, NDArray
from tokenizers import Padding, Tokenizer

import shunter

SENTENCES = [
    "The train leaves at noon.",
    "A locomotive departs from the station in the middle of the day, with twelve wagons behind it.",
    "She is baking bread.",
    "The loaf is in the oven, and the kitchen smells good.",
]
TOLERANCE = 1e-4


def tokenize(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = Padding()  # to the longest
    encoded = tokenizer.compile().encode_batch(sentences)
    return {
        "input_ids": np.array([each.ids for each in encoded], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encoded], np.int64),
    }


def by_onnx_runtime(tokens: dict[str, NDArray[np.int64]]) -> NDArray[Any]:
    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX_MODEL))
    states = session.run(None, {**tokens, "token_type_ids": np.zeros_like(tokens["input_ids"])})[0]
    mask = tokens["attention_mask"][:, :, None]
    mean = (states * mask).sum(axis=1) / mask.sum(axis=1)
    return mean / np.linalg.norm(mean, axis=1, keepdims=True)


def check(where: str, embeddings: ArrayLike, expected: NDArray[Any]) -> None:
    difference = np.abs(np.asarray(embeddings) - expected).max()
    if not difference <= TOLERANCE:
        sys.exit(f"{where}: the embeddings differ from ONNX Runtime's by {difference:.1e}.")
    print(f"{where}: within {difference:.1e} of ONNX Runtime.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Embeds sentences with all-MiniLM-L6-v2.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--url", help="a running service; by default one is started")
    parser.add_argument("--no-service", action="store_true")
    parser.add_argument("--explain", action="store_true", help="print the plan")
    arguments = parser.parse_args()
    tokens = tokenize(arguments.sentences)
    expected = by_onnx_runtime(tokens)

    encode = compile_encoder(shunter.Runtime(backend=arguments.backend))
    embeddings = encode(**tokens)
    check(f"In Python, on {embeddings.backend}", embeddings, expected)
    if arguments.explain:
        print(encode.explain(**tokens))
    for sentence, cosines in zip(arguments.sentences, (embeddings @ embeddings.T).numpy(), strict=True):
        print(*(f"{cosine:5.2f}" for cosine in cosines), sentence)
    if arguments.no_service:
        return

    with tempfile.TemporaryDirectory() as folder, connect(arguments.url) as client:
        encode.save(path := Path(folder, "minilm.safetensors"))
        with path.open("rb") as file:
            send(client, "PUT", "/pipelines/minilm", content=file)
        # The stored pipeline takes any batch and length.
        for rows, part in ((slice(None), tokens), (slice(1), tokenize(arguments.sentences[:1]))):
            request = {"inputs": {name: x.tolist() for name, x in part.items()}, "backend": arguments.backend}
            answer = send(client, "POST", "/pipelines/minilm/run", json=request)
            batch, length = part["input_ids"].shape
            check(f"In the service, {batch} x {length} tokens", answer["outputs"]["embeddings"], expected[rows])
        send(client, "DELETE", "/pipelines/minilm")


if __name__ == "__main__":
    try:
        main()
    except shunter.ShunterError as error:
        sys.exit(str(error))
