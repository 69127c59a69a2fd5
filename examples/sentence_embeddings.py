"""Embeds sentences with all-MiniLM-L6-v2, from its ONNX file, and prints how alike they are.

    python examples/sentence_embeddings.py [SENTENCE...] [--backend SELECTOR] [--from-python] [--url URL] [--explain]

Needs the onnx extra, huggingface-hub and tokenizers 1. A service that needs a key gets SHUNTER_API_KEY.
"""

import argparse
import os
import sys

import minilm
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer

import shunter
from shunter import Tensor

SENTENCES = [
    "The train leaves at noon.",
    "A locomotive departs from the station in the middle of the day, with twelve wagons behind it.",
    "She is baking bread.",
    "The loaf is in the oven, and the kitchen smells good.",
]


def tokenize(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(minilm.MODEL, "tokenizer.json"))
    tokenizer.padding = Padding()  # to the longest
    encoded = tokenizer.compile().encode_batch(sentences)
    return {
        "input_ids": np.array([each.ids for each in encoded], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encoded], np.int64),
    }


def compile_encoder(rt: shunter.Runtime) -> shunter.Pipeline:
    """The file gives a vector for each token. Their pooling joins its steps, in one plan."""
    model = rt.load_pipeline(hf_hub_download(*minilm.ONNX_MODEL))

    def encode(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        outputs = model(input_ids, attention_mask, token_type_ids=shunter.zeros_like(input_ids))
        return minilm.pool(outputs["last_hidden_state"], attention_mask)

    return rt.compile(encode, inputs=minilm.INPUTS, outputs=["embeddings"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Embeds sentences with all-MiniLM-L6-v2.")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--from-python", action="store_true", help="run the model as minilm.py writes it")
    parser.add_argument("--url", help="store the encoder in this service, as minilm, and run it there")
    parser.add_argument("--explain", action="store_true", help="print the plan")
    arguments = parser.parse_args()
    tokens, rt = tokenize(arguments.sentences), shunter.Runtime(backend=arguments.backend)
    encode = minilm.compile_encoder(rt) if arguments.from_python else compile_encoder(rt)

    if arguments.url:
        with shunter.Client(arguments.url, api_key=os.environ.get("SHUNTER_API_KEY")) as client:
            client.put_pipeline("minilm", encode)
            embeddings = rt.tensor(client.run("minilm", tokens, backend=arguments.backend)["embeddings"])
    else:
        embeddings = encode(**tokens)
    print(f"Cosines, from {arguments.url or embeddings.backend}:")
    for sentence, cosines in zip(arguments.sentences, (embeddings @ embeddings.T).numpy(), strict=True):
        print(*(f"{cosine:7.4f}" for cosine in cosines), sentence)
    if arguments.explain:
        print(encode.explain(**tokens))


if __name__ == "__main__":
    try:
        main()
    except shunter.ShunterError as error:
        sys.exit(str(error))
