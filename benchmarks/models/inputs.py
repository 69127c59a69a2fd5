"""Each model's inputs, at several sizes. The first size is the one for the time to a first answer."""

import numpy as np


def tokens(batch, length, names=("input_ids", "attention_mask")):
    """Later rows are padded, as in a real batch."""
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = (np.arange(length) < length - np.arange(batch)[:, None] * length // (2 * batch)).astype(np.int64)
    return dict(zip(names, (ids, mask, np.zeros_like(ids)), strict=False))


def sentences(batch, length):
    return tokens(batch, length, ("input_ids", "attention_mask", "token_type_ids"))


def normal(name, *shape):
    return {name: np.random.default_rng(0).standard_normal(shape, np.float32)}


def with_past(batch, length, past):
    inputs = tokens(batch, length) | {
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
    }
    for layer in range(6):
        for part in ("key", "value"):
            inputs |= normal(f"past_key_values.{layer}.{part}", batch, 12, past, 64)
    return inputs


def phonemes(length):
    """Without noise, so that the answers can be compared."""
    ids = np.random.default_rng(0).integers(14, 60, (1, length))
    ids[:, 1::2] = 0  # the blank that follows each
    return {"input": ids, "input_lengths": np.array([length]), "scales": np.array([0, 1, 0], np.float32)}


TEXTS = {"1 x 128": (1, 128), "1 x 16": (1, 16), "8 x 64": (8, 64)}
CASES = {
    "minilm": (sentences, TEXTS),
    "minilm-int8": (sentences, TEXTS),
    "distilbert": (tokens, {"1 x 32": (1, 32), "1 x 128": (1, 128), "8 x 64": (8, 64)}),
    "distilbert-dynamo": (tokens, {"1 x 32": (1, 32), "1 x 128": (1, 128), "8 x 64": (8, 64)}),
    "resnet50": (
        lambda *shape: normal("pixel_values", *shape),
        {"1 x 224²": (1, 3, 224, 224), "4 x 224²": (4, 3, 224, 224), "1 x 320 x 480": (1, 3, 320, 480)},
    ),
    "vit": (lambda batch: normal("pixel_values", batch, 3, 224, 224), {"1 image": (1,), "3 images": (3,)}),
    "whisper": (lambda batch: normal("input_features", batch, 80, 3000), {"30 s": (1,), "2 x 30 s": (2,)}),
    "distilgpt2": (with_past, {"1 after 128": (1, 1, 128), "64 after 0": (1, 64, 0), "4 x 1 after 32": (4, 1, 32)}),
    "piper": (phonemes, {"60 phonemes": (60,), "180 phonemes": (180,)}),
}


def batches_of_text(count):
    """Batches of 1 to 8 sentences, most of them short, each batch as long as its longest."""
    random = np.random.default_rng(0)
    batches = random.integers(1, 9, count).tolist()
    return [(batch, int(np.clip(random.lognormal(3.0, 0.6, batch).max(), 4, 96))) for batch in batches]


def between(low, high, *shape):
    return np.random.default_rng(0).integers(low, high + 1, shape).tolist()


# The sizes of a first pass, which takes a few seconds. ViT and Whisper can vary only in their batch.
PASSES = {
    "minilm": batches_of_text(100),
    "minilm-int8": batches_of_text(100),
    "distilbert": batches_of_text(32),
    "distilbert-dynamo": batches_of_text(32),
    "resnet50": [(1, 3, height, width) for height, width in between(160, 352, 48, 2)],
    "vit": [(batch,) for batch in (2, 1, 4, 3, 1, 2)],
    "whisper": [(batch,) for batch in (2, 1, 4, 3, 1, 2)],
    "distilgpt2": [size for prompt in (24, 90) for size in [(1, prompt, 0), *((1, 1, prompt + n) for n in range(100))]],
    "piper": [(length,) for length in between(30, 200, 24)],
}


def inputs_of(model: str, size: str) -> dict[str, np.ndarray]:
    make, sizes = CASES[model]
    return make(*sizes[size])
