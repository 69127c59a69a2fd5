"""The command, the arguments, and what is left out of a file."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shunter
from shunter._export.native_build import kernel_builds
from shunter._export.units import UNITS
from tests.export.programs import answers, build, needs_zig, tool

DOCS = np.random.default_rng(0).standard_normal((50, 8)).astype("f4")
SEARCH = {
    "version": 1,
    "inputs": {"q": {"dtype": "float32", "shape": [-1, 8]}},
    "steps": [
        {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 3, "out": ["best", "index"]},
    ],
    "outputs": ["index", "best"],
}


def test_the_command(tmp_path):
    def export(*words):
        command = [Path(sys.executable).with_name("shunter"), "export", "search.json", "docs=docs.npy", *words]
        return subprocess.run([*command, "--target", "elf"], cwd=tmp_path, capture_output=True, text=True)

    needs_zig()
    (tmp_path / "search.json").write_text(json.dumps(SEARCH))
    np.save(tmp_path / "docs.npy", DOCS)
    np.save(tmp_path / "q.npy", DOCS[:2])
    refused = export("-o", "none")
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "--shape q=1,8" in refused.stderr
    assert "name a file" in export("q=q.npy", "-o", "none/").stderr
    assert "name a file" in export("q=q.npy", "-o", "-").stderr
    assert {file.name for file in tmp_path.iterdir()} == {"search.json", "docs.npy", "q.npy"}
    assert export("--shape", "q=2,8", "-o", "search").returncode == export("q=q.npy", "-o", "same").returncode == 0
    assert (tmp_path / "search").read_bytes() == (tmp_path / "same").read_bytes()
    index, best = answers([tmp_path / "search"], [DOCS[:2]], [("i8", (2, 3)), ("f4", (2, 3))])
    scores = DOCS[:2].astype("f8") @ DOCS.T
    np.testing.assert_array_equal(index, np.argsort(-scores)[:, :3])
    np.testing.assert_allclose(best, -np.sort(-scores)[:, :3], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"target": "efl"}, shunter.ArgumentError, "did you mean 'elf'"),
        ({"mode": "fast"}, shunter.ArgumentError, "no mode 'fast'"),
        ({"mode": "runtime"}, shunter.ArgumentError, "only elf and shared"),
        ({"arch": "vax"}, shunter.ArgumentError, "x86_64 or aarch64"),
        ({"arch": "arm64", "isa": "avx2"}, shunter.ArgumentError, "portable, neon"),
        ({"shapes": {"qq": (1, 8)}}, shunter.ArgumentError, "did you mean 'q'"),
        ({"shapes": {"q": (-1, 8)}}, shunter.ArgumentError, "negative"),
        ({"shapes": {"q": "one"}}, shunter.ArgumentError, "whole number"),
        ({"shapes": {"q": (1, 9)}}, shunter.ShapeError, r"takes float32\[-1, 8\]"),
        ({"shapes": {"q": (10**12, 8)}}, shunter.LimitError, "fix smaller shapes"),
    ],
)
def test_wrong_arguments(rt, tmp_path, options, error, words):
    pipeline = rt.load_pipeline(SEARCH, {"docs": DOCS})
    with pytest.raises(error, match=words):
        pipeline.export(tmp_path / "out", **{"target": "c", "shapes": {"q": (1, 8)}} | options)
    assert not list(tmp_path.iterdir())


def test_a_folder_is_not_replaced(rt, tmp_path):
    with pytest.raises(shunter.ArgumentError, match="name a file"):
        rt.pipeline().exp(rt.tensor(DOCS)).export(tmp_path, "c")


def test_a_library_replaces_only_an_exported_header(rt, tmp_path):
    needs_zig()
    header, library = tmp_path / "model.h", tmp_path / "model.so"
    header.write_text("int mine;\n")
    with pytest.raises(shunter.ArgumentError, match=r"would replace .*model\.h"):
        rt.pipeline().exp(rt.tensor(DOCS)).export(library, "shared")
    assert header.read_text() == "int mine;\n"
    assert not library.exists()
    header.unlink()
    for rows in (2, 3):
        rt.pipeline().exp(rt.tensor(DOCS[:rows])).export(library, "shared")
        assert f"SHUNTER_OUTPUT_0_BYTES {DOCS[:rows].nbytes}" in header.read_text()


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flag", ["-Ofast", "-ffinite-math-only"])
def test_c_refuses_inexact_math(rt, tmp_path, compiler, flag):
    rt.compile(shunter.exp, {"x": {"shape": [8]}}).export(tmp_path / "out.c", "c", isa="portable")
    done = subprocess.run([tool(compiler), flag, "-fsyntax-only", tmp_path / "out.c"], capture_output=True, text=True)
    assert done.returncode
    assert "without -Ofast" in done.stderr


def test_a_step_that_is_pinned_to_a_gpu_is_refused(rt, tmp_path):
    pinned = SEARCH | {"steps": [SEARCH["steps"][0] | {"backend": "vulkan"}, SEARCH["steps"][1]]}
    with pytest.raises(shunter.BackendUnavailableError, match="step 0 is pinned to vulkan"):
        rt.load_pipeline(pinned, {"docs": DOCS}).export(tmp_path / "out.c", "c", shapes={"q": (1, 8)})


def test_the_kernels_flags_are_found_in_their_recipe():
    """Building with them takes minutes, so only the slow tests do."""
    for units in UNITS.values():
        for unit in units:
            build = kernel_builds()[unit.name]
            assert build.vector_bytes == unit.vector_bytes
            assert {"-fwrapv", "-fno-strict-aliasing"} <= set(build.flags)


def test_only_programs_need_the_extra(rt, tmp_path, monkeypatch):
    pipeline = rt.pipeline().exp(rt.tensor(DOCS))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    pipeline.export(tmp_path / "out.c", "c")
    with pytest.raises(shunter.BackendUnavailableError, match=r"shunter\[export\]"):
        pipeline.export(tmp_path / "out", "elf")


@pytest.mark.parametrize("target", ["c", "rust"])
def test_names_stay_in_comments(rt, tmp_path, target):
    names = ["main", "fn", "int", "1-a.b"]
    pipeline = rt.compile(lambda *x: (x[0] - x[1], x[2]), {name: {"shape": [2]} for name in names[1:]}, ["main", "if"])
    inputs = list(np.arange(6, dtype="f4").reshape(3, 2))
    results = answers(build(pipeline, tmp_path, target), inputs, [("f4", (2,))] * 2)
    assert [x.tolist() for x in results] == [[-2, -2], [4, 5]]
    (line,) = (line for line in next(tmp_path.glob("pipeline.*")).read_text().splitlines() if names[-1] in line)
    assert line.startswith("//")


def test_dead_code_is_left_out_and_the_arena_is_reused(rt, tmp_path):
    def chain(x):
        shunter.tanh(x @ DOCS.T)
        for _ in range(20):
            x = shunter.softmax(shunter.relu(x) * 2 + 1)
        return x

    rt.compile(chain, {"x": {"shape": [128, 8]}}).export(tmp_path / "out.c", "c", isa="portable")
    text = (tmp_path / "out.c").read_text()
    assert re.findall(r"// (\S+)\nAPART void group", text) == ["relu+multiply+add", "softmax"]
    assert not re.search("tanh|tile|erf|half", text)
    assert "weights[1]" in text
    assert f"static_arena[{2 * 128 * 8 * 4}]" in text
