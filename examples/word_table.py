"""The 30,522 x 384 word embeddings of all-MiniLM-L6-v2."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def download_table() -> tuple[list[str], NDArray[np.float32]]:
    """The words, and their embeddings at unit length, so that a dot product is a cosine."""
    words = Path(hf_hub_download(MODEL, "vocab.txt")).read_text(encoding="utf-8").removesuffix("\n").split("\n")
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as weights:
        table = weights.get_tensor("embeddings.word_embeddings.weight")
    return words, table / np.linalg.norm(table, axis=1, keepdims=True)
