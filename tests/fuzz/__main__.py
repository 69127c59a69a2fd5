"""Fuzzes one parser with Atheris: python -m tests.fuzz TARGET FOLDER -max_total_time=30

An input is saved in FOLDER for each place that fails. Python's coverage guides it; native code is run but not traced.
"""

import gc
import json
import random
import sys
import traceback
import warnings
from pathlib import Path
from types import FunctionType

import atheris

import shunter._pipeline.loaded
from tests.fuzz.targets import TARGETS

_SERVICE_PARSERS = ("forms", "v2.request")
_TRACED = ("shunter._formats", "shunter.serving.repeats", "shunter._graph", "python_multipart")
_TRACED += tuple(f"shunter_service.http.{module}" for module in _SERVICE_PARSERS)
_NUMBERS = [0, 1, -1, 2, -2, 3, 33, 0.5, 2**31, 2**62, 2**63, -(2**63), 10**30, 10**400, 1e308, float("nan")]
_ODD = [*_NUMBERS, None, True, "", "n", "x", "-", "NaN", "\ud800", "\0", "int8", "bool", "float16", "BF16", [], {}]


def _with_one_value_changed(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.04:
            del value[key]
        else:
            value[key] = _with_one_value_changed(value[key], rng)
        return value
    odd = rng.choice(_ODD)
    return rng.choice([odd, odd, odd, [odd], [value, odd], {"shape": [0, odd], "data": []}, {"ref": odd}])


def _mutate(data, max_size, seed):
    rng = random.Random(seed)
    if name in ("repeats", "large_json"):
        target, line_end, body = data.partition(b"\n")
        return (target + line_end + _mutate_json(body, max_size, rng, 0))[:max_size]
    return _mutate_json(data, max_size, rng, 8 if name == "safetensors" else 0)


def _mutate_json(data, max_size, rng, start):
    """Changed bytes seldom leave JSON valid, so half of the time a value in it is changed instead."""
    try:
        value, length = json.JSONDecoder().raw_decode(data[start:].decode("latin-1"))
    except (ValueError, RecursionError):
        value = None
    if value is None or rng.random() < 0.5:
        return atheris.Mutate(data, max_size)
    text = json.dumps(_with_one_value_changed(value, rng)).encode()
    prefix, rest = len(text).to_bytes(8, "little")[:start], data[start + length :].lstrip(b" ")
    return (prefix + text + rest)[:max_size]


def _try(data):
    try:
        parse(data)
    except shunter.ShunterError:
        pass
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        saved = folder / f"{name}-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if not saved.exists():
            saved.write_bytes(data)
            traceback.print_exc()


name, folder = sys.argv[1], Path(sys.argv[2])
parse, seeds = TARGETS[name]
(corpus := folder / name).mkdir(parents=True, exist_ok=True)
for number, content in enumerate(seeds()):
    (corpus / str(number)).write_bytes(content)
# Atheris's import hook never sees the modules of an editable install.
for function in gc.get_objects():
    if type(function) is FunctionType and str(function.__module__).startswith(_TRACED):
        atheris.instrument_func(function)
warnings.simplefilter("error")
flags = ["-max_len=6000", "-timeout=10", f"-artifact_prefix={folder}/{name}-", *sys.argv[3:]]
atheris.Setup([sys.argv[0], str(corpus), *flags], _try, custom_mutator=_mutate)
atheris.Fuzz()
