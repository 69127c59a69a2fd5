"""What each kind of file is, how small, and how a program speaks."""

import ctypes
import os
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import shunter
from tests.conformance.operands import DTYPES
from tests.drivers import missing
from tests.export.programs import BASELINE, HOST, OTHER, answers, build, declared, needs_zig, record, run, tool

RUNTIME_MODE = {"mode": "runtime", "isa": BASELINE}
_random = np.random.default_rng(0)
LAYERS = [
    ((_random.standard_normal((rows, columns)) / rows**0.5).astype("f4"), _random.standard_normal(columns).astype("f4"))
    for rows, columns in ((784, 256), (256, 100), (100, 10))
]
X = _random.standard_normal((1, 784)).astype("f4")


def layers(x, relu, softmax):
    for weight, bias in LAYERS[:-1]:
        x = relu(x @ weight + bias)
    return softmax(x @ LAYERS[-1][0] + LAYERS[-1][1], -1)


def check_mlp(command, x=X):
    (got,) = answers(command, [x], [("f4", (len(x), 10))])
    np.testing.assert_allclose(got, layers(x.astype("f8"), lambda x: np.maximum(x, 0), softmax), atol=1e-6)


@pytest.fixture(scope="module")
def mlp(rt):
    return rt.compile(lambda x: layers(x, shunter.relu, shunter.softmax), inputs=declared([X]))


@pytest.fixture(scope="module")
def x86_mlp(mlp, tmp_path_factory):
    return build(mlp, tmp_path_factory.mktemp("mlp"), "elf", arch="x86_64")[-1]


@pytest.mark.parametrize(("arch", "isa"), [("x86_64", "sse2"), ("x86_64", "avx2"), ("aarch64", "neon")])
def test_an_add_is_under_1_kib(rt, tmp_path, arch, isa):
    a, b = _random.standard_normal((2, 1001)).astype("f4")
    command = build(rt.compile(shunter.add, inputs=declared([a, b])), tmp_path, "elf", arch=arch, isa=isa)
    assert command[-1].stat().st_size < 1024
    np.testing.assert_array_equal(answers(command, [a, b], [("f4", (1001,))])[0], a + b)


def test_an_mlp_is_under_16_kib_and_its_weights(x86_mlp):
    assert x86_mlp.stat().st_size < 16 * 1024 + sum(weight.nbytes + bias.nbytes for weight, bias in LAYERS)


@pytest.mark.parametrize(("cpu", "is_wide"), [("qemu64", False), ("Haswell,-xsave", False), ("Haswell", True)])
def test_a_program_takes_the_widest_path_that_it_can(x86_mlp, tmp_path, cpu, is_wide):
    log = tmp_path / "log"
    emulator = [tool("qemu-x86_64"), "-cpu", f"{cpu},check=off", "-d", "in_asm", "-D", log]
    check_mlp([*emulator, x86_mlp])
    assert ("vfmadd231ps" in log.read_text()) == is_wide


def test_it_runs_in_an_empty_chroot(mlp, tmp_path):
    (program,) = build(mlp, tmp_path, "elf")
    assert list(tmp_path.iterdir()) == [program]
    as_root = [tool("unshare"), "--map-root-user"] if os.geteuid() else []
    chroot = [*as_root, tool("/usr/sbin/chroot")]
    if subprocess.run([*chroot, "/", "true"]).returncode:
        missing("export", "the right to chroot")
    check_mlp([*chroot, tmp_path, f"/{program.name}"])


@pytest.mark.parametrize("arch", [HOST, OTHER])
def test_raw_code_runs_from_a_loader(mlp, tmp_path, arch):
    needs_zig()
    mlp.export(tmp_path / "code", "raw", arch=arch)
    compiler = ["cc"] if arch == HOST else [tool(f"{arch}-linux-gnu-gcc"), "-static"]
    subprocess.run([*compiler, Path(__file__).with_name("load_raw.c"), "-o", tmp_path / "load"], check=True)
    check_mlp([*([] if arch == HOST else [tool(f"qemu-{arch}")]), tmp_path / "load", tmp_path / "code", "3136", "40"])


@pytest.mark.parametrize("mode", ["pure", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_a_library_links_by_its_header(mlp, tmp_path, mode):
    needs_zig()
    mlp.export(tmp_path / "libmlp.so", "shared", mode=mode, isa=BASELINE)
    (tmp_path / "user.c").write_text("""
        #include <stdio.h>
        #include "libmlp.h"
        static _Alignas(64) char x[SHUNTER_INPUT_0_BYTES], y[SHUNTER_OUTPUT_0_BYTES], arena[SHUNTER_ARENA_BYTES];
        int main(void) {
          const void *inputs[SHUNTER_INPUTS] = {x};
          void *outputs[SHUNTER_OUTPUTS] = {y};
          for (int turn = 0; fread(x, sizeof x, 1, stdin); ++turn) {
            if (turn ? shunter_run_in(inputs, outputs, arena) : shunter_run(inputs, outputs)) return 1;
            fwrite(y, sizeof y, 1, stdout);
          }
        }""")
    subprocess.run(["cc", "-Wall", "-Werror", "user.c", tmp_path / "libmlp.so", "-o", "user"], cwd=tmp_path, check=True)
    check_mlp([tmp_path / "user"])


def test_rust_builds_as_a_cdylib(rt, tmp_path):
    x, out = np.arange(6, dtype="i4"), np.zeros(6, "i4")
    rt.compile(lambda x: x * x - 1, inputs=declared([x])).export(tmp_path / "square.rs", "rust")
    subprocess.run(
        [tool("rustc"), "--edition", "2021", "--crate-type", "cdylib", "square.rs"], cwd=tmp_path, check=True
    )
    pointers = [(ctypes.c_void_p * 1)(each.ctypes.data) for each in (x, out)]
    assert ctypes.CDLL(tmp_path / "libsquare.so").shunter_run(*pointers) == 0
    assert out.tolist() == [-1, 0, 3, 8, 15, 24]


@pytest.mark.parametrize(("arch", "machine"), [("x86_64", 0x8664), ("aarch64", 0xAA64)])
def test_a_pe_is_a_console_program_of_kernel32_alone(mlp, tmp_path, arch, machine):
    needs_zig()
    mlp.export(tmp_path / "mlp.exe", "pe", arch=arch)
    image = (tmp_path / "mlp.exe").read_bytes()
    (start,) = struct.unpack_from("<I", image, 60)
    assert (image[:2], *struct.unpack_from("<4sH", image, start)) == (b"MZ", b"PE\0\0", machine)
    assert struct.unpack_from("<H", image, start + 92) == (3,)
    assert image.count(b".dll\0") == image.count(b"kernel32.dll\0") == 1


@pytest.mark.parametrize(("arch", "cpu"), [("x86_64", 0x1000007), ("aarch64", 0x100000C)])
def test_a_macho_has_the_structure_of_a_program(mlp, tmp_path, arch, cpu):
    needs_zig()
    mlp.export(tmp_path / "mlp", "macho", arch=arch)
    image = (tmp_path / "mlp").read_bytes()
    magic, own_cpu, _, kind, count = struct.unpack_from("<5I", image)
    assert (magic, own_cpu, kind) == (0xFEEDFACF, cpu, 2)
    commands, start = [], 32
    for _ in range(count):
        command, size = struct.unpack_from("<2I", image, start)
        commands.append((command, image[start : start + size]))
        start += size
    main, library, signature = 0x80000028, 0xC, 0x1D
    assert {main, *[signature] * (arch == "aarch64")} <= dict(commands).keys()
    assert [b"libSystem" in text for command, text in commands if command == library] == [True]
    assert LAYERS[0][1].tobytes() in image


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("c", {}),
        ("rust", {}),
        ("elf", {}),
        pytest.param("elf", RUNTIME_MODE, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_protocol_and_bad_input(rt, tmp_path, target, options):
    table, index, power = np.array([2, 3, 5], "i4"), np.array([2, -3]), np.array(2, "i4")
    pipeline = rt.compile(lambda i, n: (shunter.take(table, i) ** n, i), inputs=declared([index, power]))
    command, good = build(pipeline, tmp_path, target, **options), record([index, power])
    answer = record([np.array([25, 4], "i4"), index])
    for bad, message in [
        (b"", b""),
        (good[:3], b"input ends inside a record\n"),
        (good[:16], b"input ends inside a record\n"),
        (record([np.array([0, 3]), power]), b"an index is out of range\n"),
        (record([np.array([-(2**63), 0]), power]), b"an index is out of range\n"),
        (
            record([np.array([0, -(2**31)]), power]),
            b"an index is NO_INDEX, a place that topk could not fill; use take with fill\n",
        ),
        (record([index, -power]), b"pow: integers have no negative powers\n"),
    ]:
        done = run(command, good + bad)
        assert (done.returncode, done.stdout, done.stderr) == (int(bool(bad)), answer, message)

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(2):  # each is answered before the input ends, however it is cut up
            for byte in good:
                os.write(process.stdin.fileno(), bytes([byte]))
            assert process.stdout.read(len(answer)) == answer
    with open("/dev/full", "wb") as full:
        done = subprocess.run(command, input=good, stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (1, b"cannot write output\n")


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("c", {"isa": "portable"}),
        ("rust", {"isa": "portable"}),
        pytest.param("elf", RUNTIME_MODE, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_every_op_checks_its_indices(rt, tmp_path, target, options):
    table = np.array([2, 3, 5], "i4")

    def look_up(*indices):
        ops = (shunter.take, shunter.take_along_axis, lambda x, at: shunter.scatter(x, at, 7))
        return [op(table, at) for op, at in zip(ops * 2, indices, strict=True)]

    good = [np.array([2, 0], dtype) for dtype in ("i8", "u8") for _ in range(3)]
    command = build(rt.compile(look_up, inputs=declared(good)), tmp_path, target, **options)
    assert run(command, record(good)).stdout == np.array([5, 2, 5, 2, 7, 3, 7] * 2, "i4").tobytes()
    for number, x in enumerate(good):
        for index in (3, -4, -(2**31)) if x.dtype == "i8" else (3, 2**64 - 1, 2**64 - 2**31):
            done = run(command, record([*good[:number], np.array([0, index], x.dtype), *good[number + 1 :]]))
            assert (done.returncode, done.stdout) == (1, b"")
            assert (b"NO_INDEX" if index == -(2**31) else b"out of range") in done.stderr


def test_a_header_names_each_dtype(rt, tmp_path):
    needs_zig()
    inputs = [np.zeros(3, dtype) for dtype in DTYPES]
    rt.compile(lambda *x: x, inputs=declared(inputs)).export(tmp_path / "same.so", "shared", isa=BASELINE)
    listed = re.findall(r"puts\[\d+\] is \S+: (\w+)\[3\], (\d+) bytes", (tmp_path / "same.h").read_text())
    assert listed == [(x.dtype.name, str(x.nbytes)) for x in inputs] * 2


def test_a_pipeline_without_inputs_answers_once(rt, tmp_path):
    chain = rt.pipeline().matmul(rt.tensor(X), rt.tensor(LAYERS[0][0])).relu()
    (got,) = answers(build(chain, tmp_path, "elf"), [], [("f4", (1, 256))])
    np.testing.assert_allclose(got, np.maximum(X.astype("f8") @ LAYERS[0][0], 0), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pure", "runtime"])
def test_a_cosine_search_with_a_filter(rt, tmp_path, mode):
    rows, queries = (np.random.default_rng(n).standard_normal((n, 64)).astype("f4") for n in (30_000, 2))
    table, visible = rt.tensor(rows), np.arange(30_000) % 90 == 0

    def function(q, visible):
        return shunter.topk(shunter.where(visible, q @ table.T / shunter.norm(table, axis=1), -np.inf), 3)[1]

    command = build(rt.compile(function, inputs=declared([queries, visible])), tmp_path, "elf", mode=mode)
    scores = queries.astype("f8") @ rows.T / np.linalg.norm(rows, axis=1)
    for mask in (visible, ~visible):
        (got,) = answers(command, [queries, mask], [("i8", (2, 3))])
        np.testing.assert_array_equal(got, np.argsort(-np.where(mask, scores, -np.inf))[:, :3])


@pytest.mark.slow
def test_a_search_keeps_its_rows_beside_their_sketch(rt, tmp_path):
    rows, queries = (np.random.default_rng(n).standard_normal((n, 64)).astype("f4") for n in (30_000, 2))
    table = rt.tensor(rows)
    search = rt.compile(lambda q: shunter.topk(q @ table.T, 3)[1], inputs=declared([queries]))
    (got,) = answers(build(search, tmp_path, "elf", mode="runtime"), [queries], [("i8", (2, 3))])
    np.testing.assert_array_equal(got, np.argsort(-(queries.astype("f8") @ rows.T))[:, :3])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pure", "runtime", "hybrid"])
def test_minilm_gives_the_runtimes_embeddings(rt, tmp_path, mode):
    from examples.minilm import compile_encoder

    ids = np.random.default_rng(1).integers(1000, 30000, (2, 24))
    mask = (np.arange(24) < np.array([[24], [9]])).astype("i8")
    encoder = compile_encoder(rt)
    command = build(encoder, tmp_path, "elf", shapes={"input_ids": ids.shape}, mode=mode)
    (got,) = answers(command, [ids, mask], [("f4", (2, 384))])
    np.testing.assert_allclose(got, encoder(ids, mask).numpy(), atol=1e-6)
