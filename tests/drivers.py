"""SHUNTER_TEST_DRIVERS names the APIs whose drivers and tools are installed. Their tests may not be skipped."""

import os

import pytest


def missing(api, what):
    required = api in os.environ.get("SHUNTER_TEST_DRIVERS", "").split(",")
    (pytest.fail if required else pytest.skip)(f"{api}: {what} is missing")
