"""Runs the commands of docs/guides/search.md, and checks their hits against ONNX Runtime and float64 NumPy."""

import json
import re
import shlex
import shutil
from functools import cache

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.models.files import model_file
from benchmarks.models.first_answer import onnxruntime_runner
from tests.drivers import missing
from tests.examples.reader import DOWNLOAD, ROOT

EXAMPLE = ROOT / "examples" / "search"
IN_CURL, IN_NODE = (ROOT / "docs" / "guides" / "search.md").read_text().split("\n## In Node\n")

NOON, BREAD, HOURLY = "The train leaves at noon.", "She is baking bread.", "Trains run every hour."
CANCELLED, QUERY = "The train is cancelled.", "When is my train?"


@cache
def reference():
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile(), onnxruntime_runner(model_file("minilm"), threads=1)


def tokens_of(text):
    return list(reference()[0].encode_batch([text])[0].ids)


def embedding(text):
    *first, last = tokens_of(text)
    ids = np.array([[*first[:255], last]])
    (states,) = reference()[1]({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
    mean = states[0].astype(np.float64).mean(axis=0)
    return mean / np.linalg.norm(mean)


def best(query, documents, k):
    """Each hit's id and score."""
    scores = {id: embedding(query) @ embedding(text) for id, text in documents.items()}
    return [(id, pytest.approx(scores[id], abs=1e-4)) for id in sorted(scores, key=scores.get, reverse=True)[:k]]


def test_the_guide_shows_the_real_steps_and_tokens():
    (steps,) = re.findall(r"```json\n(.*?)```", IN_CURL, re.DOTALL)
    assert json.loads(steps) == json.loads((EXAMPLE / "search.json").read_text())["steps"]
    listed = {text: json.loads(ids) for text, ids in re.findall(r"\| (.+) \| `(\[101.*)` \|", IN_CURL)}
    assert listed == {text: tokens_of(text) for text in (NOON, BREAD, HOURLY, CANCELLED, QUERY)}


def test_in_curl(reader):
    answers = [json.loads(output)["outputs"] for command, output in reader.follow(IN_CURL) if "/search/run" in command]
    rows = [row for answer in answers for row in zip(answer["hits"], answer["scores"], strict=True)]
    found = [[(id, score) for id, score in zip(*row, strict=True) if id != -1] for row in rows]
    visible = [{11: NOON, 12: BREAD}, {21: HOURLY}, {}, {12: CANCELLED}, {12: CANCELLED}]
    assert found == [best(QUERY, documents, 2) for documents in visible]


def test_in_node(reader):
    if not (shutil.which("node") and shutil.which("npm")):
        missing("node", "Node or npm")

    def hits(output):
        return [(int(id), float(score)) for id, score in map(str.split, output.splitlines())]

    reader.run("cd examples/search")
    reader.run(DOWNLOAD.search(IN_CURL)[0])
    assert [hits(output) for command, output in reader.follow(IN_NODE) if " find " in command] == [
        best("Crème brûlée, fresh from the oven!", {11: NOON, 12: BREAD}, 1),
        [],
        best(QUERY, {12: CANCELLED}, 10),
        best(QUERY, {11: NOON, 12: CANCELLED}, 10),
    ]

    # Another tenant's id is neither deleted nor replaced, and a second setup keeps the rows.
    long_text = f"{BREAD} " * 60 + f"{HOURLY} " * 60
    assert "tenant 1 has no document 21" in reader.run("node search.mjs delete 1 21", status=1)
    reader.run(f"node search.mjs put 4 21 {shlex.quote(long_text)} && node search.mjs setup")
    for tenant, text in ((2, HOURLY), (4, long_text)):
        assert hits(reader.run(f"node search.mjs find {tenant} '{QUERY}'")) == best(QUERY, {21: text}, 10)
    assert "below 2^53" in reader.run("node search.mjs put 1 9007199254740993 text", status=1)
