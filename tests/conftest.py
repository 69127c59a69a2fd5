"""Keeps every test away from the user's own options, tuning cache and stored tensors."""

import os
import tempfile
from dataclasses import fields

from hypothesis import HealthCheck, settings

from shunter._options import Options

settings.register_profile(
    "quick", max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("full", settings.get_profile("quick"), max_examples=200)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--builds",
        default="",
        help="run tests/conformance on builds of tests/native/builds.py (asan,neon or all), not the installed one",
    )
    parser.addoption("--backends", default="*", help="run tests/conformance on those that match (cuda:*,cpu/blas)")
    parser.addoption(
        "--cuda-shim", action="store_true", help="run tests/conformance on CUDA's backends, without a card"
    )
    parser.addoption("--sample", type=int, default=1, help="run one in this many of each backend's conformance tests")


def pytest_configure(config):
    for option in fields(Options):
        os.environ.pop(f"SHUNTER_{option.name.upper()}", None)
    cache = tempfile.TemporaryDirectory(prefix="shunter-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["SHUNTER_CACHE_DIR"] = cache.name
    os.environ["SHUNTER_DATA_DIR"] = os.path.join(cache.name, "data")
