"""Runs the commands of docs/guides/search.md, and checks their hits against ONNX Runtime and float64 NumPy."""

import json
import os
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.models.files import model_file
from benchmarks.models.first_answer import onnxruntime_runner
from tests.drivers import missing
from tests.service.conftest import running_service

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "search"
IN_CURL, IN_NODE = (ROOT / "docs" / "guides" / "search.md").read_text().split("\n## In Node\n")
DOWNLOAD = re.compile(r"curl -LO https://huggingface.co/(\S+)/resolve/main/(\S+)")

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


def commands_of(text):
    """Each command, and the output that the comments under it show. An indented line goes on with the one before."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    for command, comments in re.findall(r"^([^\s#].*(?:\n .*)*)((?:\n#.*)*)", blocks, re.MULTILINE):
        yield command, comments.replace("\n# ", "\n").strip()


class Reader:
    """Types the guide's commands. Only the port differs, and downloads come from Hugging Face's cache."""

    def __init__(self, folder, service_stack):
        self.folder, self._service_stack, self._address = folder, service_stack, ""

    def follow(self, text):
        """Each command with what it printed."""
        printed = []
        for command, shown in commands_of(text):
            output = self.run(command)
            assert '"error"' not in output, command
            if shown:
                assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), output.strip()), (command, output)
            printed.append((command, output))
        return printed

    def run(self, command, status=0):
        if download := DOWNLOAD.fullmatch(command):
            (self.folder / Path(download[2]).name).symlink_to(hf_hub_download(*download.groups()))
            return ""
        if data := re.fullmatch(r"shunter serve --data-dir (\S+)", command):
            self._service_stack.close()
            service = running_service(self.folder / "log", "--data-dir", self.folder / data[1])
            self._address = f"127.0.0.1:{self._service_stack.enter_context(service).port}"
            return ""
        env = os.environ | {"SHUNTER_URL": f"http://{self._address}", "no_proxy": "127.0.0.1"}
        command = command.replace("localhost:8000", self._address)
        done = subprocess.run(
            command, shell=True, cwd=self.folder, env=env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, (command, done.stderr)
        return done.stderr if status else done.stdout


@pytest.fixture
def reader(tmp_path):
    if not shutil.which("curl"):
        missing("curl", "curl")
    for file in (*EXAMPLE.glob("*.json"), *EXAMPLE.glob("*.mjs")):
        if file.name != "tokenizer.json":  # a reader's own download
            shutil.copy(file, tmp_path)
    with ExitStack() as stack:
        yield Reader(tmp_path, stack)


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
