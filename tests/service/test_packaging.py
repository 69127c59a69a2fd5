"""What a release says about itself, and where its examples listen."""

import re
import subprocess
from pathlib import Path

import pytest

from shunter import __version__
from shunter_service.cli import version

ROOT = Path(__file__).parents[2]


def test_the_version_of_a_checkout(shunter):
    head = subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True, text=True).stdout.strip()
    printed = shunter("--version").stdout.replace("-dirty", "")
    assert printed == f"shunter {__version__} (commit {head or 'unknown'})\n"


@pytest.mark.parametrize(("recorded", "shown"), [("0123abc\n", "0123abc"), ("", "unknown"), (None, "unknown")])
def test_the_version_of_an_installed_package(tmp_path, monkeypatch, recorded, shown):
    package = tmp_path / "lib" / "shunter_service"
    package.mkdir(parents=True)
    if recorded is not None:
        (package / "commit.txt").write_text(recorded)
    monkeypatch.setattr(version, "_PACKAGE", package)
    assert version.version_text().endswith(f"(commit {shown})")


def test_containers_are_published_on_loopback():
    files = (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("docker/*"))
    text = "\n".join(file.read_text() for file in files)
    by_docker_run = re.findall(r"docker run .*(?:-p|--publish)[ =](\S+)", text)
    by_compose = re.findall(r'ports: \["(.*)"\]', text)
    assert by_docker_run
    assert by_compose
    assert all(port.startswith("127.0.0.1:") for port in by_docker_run + by_compose)
