"""Fuzzes one parser with Atheris: python -m tests.fuzz TARGET FOLDER -max_total_time=30

An input is saved in FOLDER for each place that fails. Python's coverage guides it; native code is run but not traced.
"""

import gc
import random
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path
from types import FunctionType

import atheris

import shunter._onnx.folding
import shunter._onnx.importer
import shunter._pipeline.loaded
from tests.fuzz.models import models_of_each_operator
from tests.fuzz.mutations import changed_expression, changed_json, changed_model, changed_request
from tests.fuzz.targets import TARGETS

_TRACED = ("shunter._formats", "shunter._graph", "shunter._onnx", "shunter._sizes", "shunter.serving")
_TRACED += ("python_multipart", *(f"shunter_service.http.{module}" for module in ("forms", "decoding", "v2.request")))
# With the share of the inputs whose bytes are changed instead.
_CHANGES = {
    "safetensors": (partial(changed_json, start=8), 0.5),
    "repeats": (changed_request, 0.3),
    "large_json": (changed_request, 0.6),
    "onnx": (changed_model, 0.15),
    "sizes": (changed_expression, 0.3),
    "composed": (changed_json, 0.1),
}


def _mutate(data, max_size, seed):
    rng = random.Random(seed)
    change, share_of_bytes = _CHANGES.get(name, (changed_json, 0.5))
    changed = change(data, rng) if rng.random() > share_of_bytes else None
    return (changed or atheris.Mutate(data, max_size))[:max_size]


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
for number, content in enumerate([*seeds(), *(models_of_each_operator() if name == "onnx" else ())]):
    (corpus / str(number)).write_bytes(content)
# Atheris's import hook never sees the modules of an editable install.
for function in gc.get_objects():
    if type(function) is FunctionType and str(function.__module__).startswith(_TRACED):
        atheris.instrument_func(function)
warnings.simplefilter("error")
flags = ["-max_len=6000", "-timeout=10", f"-artifact_prefix={folder}/{name}-", *sys.argv[3:]]
atheris.Setup([sys.argv[0], str(corpus), *flags], _try, custom_mutator=_mutate)
atheris.Fuzz()
