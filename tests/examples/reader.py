"""Follows a page of the manual as its reader would. docs/contributing/checks.md says how a page is written for this."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, chdir, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from markdown_it import MarkdownIt
from packaging.requirements import Requirement

from tests.drivers import missing
from tests.service.conftest import running_service

ROOT = Path(__file__).parents[2]
DOWNLOAD = re.compile(r"curl -LO https://huggingface.co/(\S+)/resolve/main/(\S+)")
# Takes a statement on each line, and answers with what it printed.
INTERPRETER = """
import contextlib, io, json, sys
names = {"__name__": "__main__"}
for line in sys.stdin:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(json.loads(line), names)
    print(json.dumps(output.getvalue()), flush=True)
"""


class Step(NamedTuple):
    """A command or a Python statement, and the output that the comments under it show."""

    language: str
    code: str
    shown: str


def steps_of(text):
    before = ""
    for token in MarkdownIt().parse(text):
        if token.type == "fence" and token.info in ("sh", "python") and not before.startswith("<!-- not run: "):
            lines = token.content.splitlines()
            if token.info == "python":
                starts = [
                    min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())]) - 1
                    for statement in ast.parse(token.content).body
                ]
            else:  # An indented line goes on with the one before.
                starts = [at for at, line in enumerate(lines) if re.match(r"[^\s#]", line)]
            assert starts[0] == 0, f"a comment shows output, so it cannot come first: {lines[0]}"
            for start, stop in zip(starts, [*starts[1:], None], strict=True):
                code = [line for line in lines[start:stop] if not line.startswith("#")]
                shown = [line[1:] for line in lines[start:stop] if line.startswith("#")]
                yield Step(token.info, "\n".join(code).strip(), "\n".join(shown))
        before = token.content


def matches(shown, output):
    """`...` stands for any text. Runs of white space are all alike, since columns are as wide as their figures."""
    parts = " ".join(shown.split()).split("...")
    pattern = ".*".join(re.escape(part.strip()) for part in parts)
    return bool(re.fullmatch(pattern, " ".join(output.split())))


class Reader:
    """One terminal, one Python session and one service at a time. Only the port differs from the page's."""

    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        self._service, self._address, self._python = stack.enter_context(ExitStack()), None, None
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._env = os.environ | {"PATH": path, "PWD": str(folder), "no_proxy": "127.0.0.1"}

    def follow(self, text):
        """Runs and checks each step. Gives each one's code with what it printed."""
        printed = []
        for language, code, shown in steps_of(text):
            output = self.run(code) if language == "sh" else self._run_python(code)
            # curl succeeds whatever the service answers.
            assert matches(shown, output) if shown else '"error"' not in output, f"{code}\nprinted\n{output}"
            printed.append((code, output))
        return printed

    def run(self, command, status=0):
        if download := DOWNLOAD.fullmatch(command):
            Path(self._env["PWD"], Path(download[2]).name).symlink_to(hf_hub_download(*download.groups()))
        elif serve := re.fullmatch(r"make serve( +#.*)?|shunter serve(.*)", command, re.DOTALL):
            self._serve(shlex.split((serve[2] or "").replace("\\\n", ""), comments=True))
        elif command.startswith("pip install "):
            check_installed(shlex.split(command, comments=True)[2:])
        else:
            return self._run_shell(command, status)
        return ""

    def _serve(self, flags):
        self._service.close()
        with chdir(self._env["PWD"]):
            service = self._service.enter_context(running_service(self._folder / "log", *flags, env=self._env))
        self._address = f"127.0.0.1:{service.port}"
        self._env["SHUNTER_URL"] = f"http://{self._address}"

    def _addressed(self, code):
        """So that no step reaches a service of the developer's own."""
        assert self._address or "localhost:8000" not in code, f"the page has started no service for {code}"
        return code.replace("localhost:8000", self._address or "")

    def _run_shell(self, command, status):
        # The environment is read back, so that `cd` and `export` last.
        saved = self._folder / "environment"
        script = f"trap {shlex.quote(f'env -0 > {shlex.quote(str(saved))}')} EXIT\n{self._addressed(command)}"
        done = subprocess.run(
            ["bash", "-c", script], cwd=self._env["PWD"], env=self._env, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == status, f"{command}\nended with {done.returncode}\n{done.stderr}"
        self._env = dict(entry.split("=", 1) for entry in saved.read_text().split("\0") if entry)
        return done.stderr if status else done.stdout

    def _run_python(self, code):
        if self._python is None:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(
                [sys.executable, "-c", INTERPRETER], cwd=self._env["PWD"], env=self._env, **pipes
            )
            self._python = self._stack.enter_context(process)
        print(json.dumps(self._addressed(code)), file=self._python.stdin, flush=True)
        answer = self._python.stdout.readline()
        assert answer, f"{code}\nfailed; stderr has the traceback"
        return json.loads(answer)


def check_installed(requirements):
    """In place of `pip install`: the tests' environment has each package, and Shunter has each extra."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for text in requirements:
        requirement = Requirement(re.sub(r"^\.", "shunter", text))
        assert requirement.specifier.contains(version(requirement.name), prereleases=True), text
        assert requirement.name != "shunter" or requirement.extras <= extras.keys(), text


@contextmanager
def reader_in(folder):
    """The folder stands for a clone, of which the pages use only the examples."""
    if not shutil.which("curl"):
        missing("curl", "curl")
    # What a developer who has followed the search guide has left there.
    leftovers = shutil.ignore_patterns("*.onnx", "*.tar", "tokenizer.json", "node_modules", "data*", "restored*")
    shutil.copytree(ROOT / "examples", folder / "examples", ignore=leftovers)
    with ExitStack() as stack:
        yield Reader(folder, stack)
