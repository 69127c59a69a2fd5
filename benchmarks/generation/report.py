"""The tables of generation: speeds, sizes and perplexities."""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.generation.process import WINDOW
from benchmarks.limits import Probe
from benchmarks.report import table
from examples.generate import MODEL
from shunter._table import duration_text

_PEERS = "llama.cpp", "llama.cpp flash"
_BITS = 16, 8, 4
_WINDOWS = 16


def write_tokens(path: Path) -> None:
    """The start of Luke's gospel in the King James Bible, which is in the public domain."""
    if not shutil.which("bible"):
        sys.exit("the text comes from the program bible (Debian: apt install bible-kjv)")
    verses = re.findall(r"(?m)^ +\d+ (.*)", subprocess.check_output(["bible", "-l9999", "Luke1:1-24:53"], text=True))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    np.save(path, tokenizer.encode(" ".join(verses)).ids[: _WINDOWS * WINDOW])


def in_a_process(task: str, runtime: str, bits: int, threads: int, tokens: Path) -> Any:
    command = [sys.executable, "-m", "benchmarks.generation.process", task, runtime, str(bits), str(threads), tokens]
    with tempfile.TemporaryDirectory() as cache:
        return json.loads(subprocess.check_output(command, env=os.environ | {"SHUNTER_CACHE_DIR": cache}))


def _medians(bits: int, threads: int, rounds: int, tokens: Path, probe: Probe) -> list[dict[str, float]]:
    """Ours, and for each figure the better of the peer's two settings."""
    runs = defaultdict(list)
    for runtime in ("Shunter", *_PEERS) * rounds:
        probe.sample()
        start = time.time()
        runs[runtime].append(run := in_a_process("speeds", runtime, bits, threads, tokens))
        run["answered"] -= start
    ours, *peers = ({key: statistics.median(x[key] for x in each) for key in each[0]} for each in runs.values())
    speeds = "short", "long", "prompt"
    return [ours, {key: (max if key in speeds else min)(peer[key] for peer in peers) for key in ours}]


def speed_tables(threads: int, rounds: int, tokens: Path, all_bits: tuple[int, ...] = _BITS) -> str:
    speeds, sizes = [], []
    with closing(Probe(threads)) as probe:
        for bits in all_bits:
            ours, theirs = both = _medians(bits, threads, rounds, tokens, probe)
            bandwidth = probe.median().bytes_per_second
            cells = (
                f"{ours[x]:.0f} / {theirs[x]:.0f}, **{ours[x] / theirs[x]:.2f}**" for x in ("short", "long", "prompt")
            )
            speeds.append([str(bits), *cells, " / ".join(duration_text(x["answered"]) for x in both)])
            shares = " / ".join(f"{x['weights'] * x['short'] / bandwidth:.0%}" for x in both)
            weights = " / ".join(f"{x['weights'] / 1e6:.1f}" for x in both)
            rest = (ours["resident"] - ours["weights"] - ours["cache"]) / 2**20
            sizes.append([str(bits), f"{weights} MB", f"{shares} of {bandwidth / 1e9:.0f} GB/s", f"{rest:.0f} MiB"])
            print(*speeds[-1], *sizes[-1][1:], sep="  ", file=sys.stderr)
    header = ["Bits", "Decoding after 16 tokens", "After 1,000", "A prompt of 128", "Start to first token"]
    size_header = ["Bits", "Weights", "Share of the bandwidth", "Our memory beyond weights and cache"]
    return f"{table(header, speeds)}\n\n{table(size_header, sizes)}"


def perplexity_table(threads: int, tokens: Path) -> str:
    exact = in_a_process("perplexity", "Shunter", 32, threads, tokens)
    rows = [["32", f"{exact:.3f}", ""]]
    for bits in _BITS:
        both = (in_a_process("perplexity", runtime, bits, threads, tokens) for runtime in ("Shunter", _PEERS[0]))
        rows.append([str(bits), *(f"{x:.3f} ({x / exact - 1:+.2%})" for x in both)])
        print(*rows[-1], sep="  ", file=sys.stderr)
    return table(["Bits", "Our perplexity", "llama.cpp's"], rows)


def measure_generation(threads: int, rounds: int = 9) -> str:
    from benchmarks.generation.llama import model_file

    for bits in _BITS:
        model_file(bits)
    with tempfile.TemporaryDirectory() as folder:
        write_tokens(tokens := Path(folder, "tokens.npy"))
        tables = speed_tables(threads, rounds, tokens), perplexity_table(threads, tokens)
    return "\n\n".join([*tables, f"Peer: llama-cpp-python {version('llama-cpp-python')}."])
