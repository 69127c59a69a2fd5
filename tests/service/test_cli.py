"""The command line."""

import io
import json
import os
import signal
import subprocess
import sys
from importlib.metadata import requires

import numpy as np
import pytest

from shunter_service.cli.bench import find_crossovers
from shunter_service.cli.workloads import Timing

A = np.array([[1.5, 2.25], [3.0, -4.5], [0.5, 8.0]])
RUN = [sys.executable, "-m", "shunter_service", "run"]


@pytest.fixture(autouse=True)
def files(tmp_path):
    np.save(tmp_path / "a.npy", A)
    np.savetxt(tmp_path / "[bold]a.csv", A, delimiter=";", header="x;y", comments="")
    np.savez(tmp_path / "ab.npz", b=A.T, a=A)
    (tmp_path / "eye.json").write_text(json.dumps(np.eye(3).tolist()))


def matrix(text):
    return np.loadtxt(io.StringIO(text), delimiter=",", ndmin=2)


def test_run_prints_csv_with_notes_and_the_decision_on_stderr(shunter):
    done = shunter("run", "matmul", "a.npy", "[bold]a.csv", "--transpose-b", "--explain", "--backend", "cpu/scalar")
    np.testing.assert_array_equal(matrix(done.stdout), A @ A.T)
    assert "[bold]a.csv: skipped" in done.stderr
    assert "pinned to cpu/scalar" in done.stderr


def test_run_saves_files(shunter, tmp_path):
    assert not shunter("run", "matmul", "ab.npz", "-o", "c.npy").stdout
    np.testing.assert_array_equal(np.load(tmp_path / "c.npy"), A @ A.T)
    shunter("run", "topk", "a.npy", "-k", "1", "--axis", "-2", "--largest", "false", "-o", "best.npz")
    assert np.load(tmp_path / "best.npz")["indices"].tolist() == [[2, 1]]


def test_run_takes_optional_operands_and_numbers(shunter):
    done = shunter("run", "attention", "a.npy", "a.npy", "a.npy", "--causal", "--scale", "0")
    np.testing.assert_allclose(matrix(done.stdout), A.cumsum(0) / [[1], [2], [3]])
    last = ",".join(map(str, A[-1]))
    done = shunter("run", "attention", "--causal", "lower_right", "-", "a.npy", "a.npy", "--scale", "0", input=last)
    np.testing.assert_allclose(matrix(done.stdout), [A.mean(0)])
    done = shunter("run", "layer_norm", "a.npy", "-", "--eps", "0", input="2,3\n")
    np.testing.assert_allclose(matrix(done.stdout), [[-2, 3], [2, -3], [-2, 3]])


def test_run_takes_standard_input_lists_and_reading_options(shunter):
    done = shunter("run", "concat", "-", "a.npy", "--header=true", "--decimal", ",", input="0;1\n1,5;2\n")
    np.testing.assert_array_equal(matrix(done.stdout), [[1.5, 2], *A])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("run matmul a.npy a.npy", 1, "inner sizes 2 and 3"),
        ("run abs absent.npy", 1, "cannot read absent.npy"),
        ("run abs a.npy -o absent/c.npy", 1, "cannot write"),
        ("run abs a.npy --backend cpu/blas", 1, "cannot run it"),
        ("run matmull a.npy", 2, "'matmul'?"),
        ("run matmul a.npy", 2, "b must be given"),
        ("run abs a.npy a.npy", 2, "one file too many"),
        ("run softmax a.npy --keepdims", 2, "it takes --axis"),
        ("run topk a.npy -k 1 -o c.npy", 2, ".npz"),
        ("run abs a.npy --threads many", 2, "threads must be a whole number"),
        ("serve --max-body much", 2, "--max-body"),
        ("serve --api-key k --no-auth", 2, "--no-auth"),
        ("tune --tuning off", 2, "--tuning online"),
        ("bench --size 0", 2, "--size"),
    ],
)
def test_errors_are_short(shunter, words, status, message):
    done = shunter(*words.split(), status=status)
    assert message in done.stderr
    assert not done.stdout


def test_a_closed_pipe_is_quiet():
    with subprocess.Popen([*RUN, "arange", "--stop", "1000000"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"0\n"
        run.stdout.close()
        assert (run.stderr.read(), run.wait()) == (b"", 1)


def test_ctrl_c_gives_no_traceback():
    def heed_ctrl_c():  # a background job's children are born ignoring it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*RUN, "add", "-", "-"], **pipes, preexec_fn=heed_ctrl_c) as run:
        run.stdin.write(b"1\n" * (1 << 17))  # More than a pipe holds, so the command is reading by now.
        run.stdin.flush()
        run.send_signal(signal.SIGINT)
        run.stdin.close()
        assert (run.stderr.read(), run.wait()) == (b"shunter: interrupted\n", 1)


@pytest.fixture
def without(tmp_path):
    """An environment in which these packages cannot be imported."""

    def environment(*packages):
        (tmp_path / "absent").mkdir()
        for package in packages:
            (tmp_path / "absent" / f"{package}.py").write_text(f"raise ModuleNotFoundError('no {package}')")
        path = os.pathsep.join([str(tmp_path / "absent"), *filter(None, [os.environ.get("PYTHONPATH")])])
        return os.environ | {"PYTHONPATH": path, "SHUNTER_CACHE_DIR": str(tmp_path / "cache")}

    return environment


def test_only_serve_needs_the_web_libraries(shunter, without):
    # Newer releases of typer bring pydantic along for themselves.
    pydantic = [] if any(each.startswith("pydantic") for each in requires("typer")) else ["pydantic"]
    env = without("fastapi", "starlette", "uvicorn", "python_multipart", "matplotlib", "cpuinfo", *pydantic)
    assert "bench" in shunter("--help", env=env).stdout
    assert shunter("run", "sum", "a.npy", env=env).stdout == f"{A.sum()}\n"
    assert "cpu/scalar" in shunter("devices", env=env).stdout
    assert "winner" in shunter("bench", "--op", "add", "--size", "8", env=env).stdout
    assert "no uvicorn" in shunter("serve", "--port", "0", env=env, status=1).stderr

    assert "matmul" in shunter("tune", "--op", "matmul", "--size", "3", "--dtype", "float64", env=env).stdout
    words = ("run", "matmul", "-", "eye.json", "--input-dtype", "float64", "--tuning", "frozen", "--explain")
    assert "measured" in shunter(*words, env=env, input="1,2,3\n4,5,6\n7,8,9\n").stderr


def test_devices_as_json_has_details(shunter):
    cpu = json.loads(shunter("devices", "--json", "--threads", "1").stdout)["devices"][0]
    assert "cpu/scalar" in cpu["backends"]
    assert cpu["details"]["architecture"]


def test_bench_names_winners_and_plots(shunter, tmp_path):
    words = ("--op", "matmul", "--op", "softmax", "--size", "32", "--json", "--plot", "bench.png")
    report = json.loads(shunter("bench", *words).stdout)
    for winner in report["winners"]:
        assert winner["gflops"] == max(row["gflops"] for row in report["results"] if row["op"] == winner["op"])
    assert {row["op"] for row in report["winners"]} == {"matmul", "softmax"}
    devices = {row["backend"].split("/")[0] for row in report["results"]} - {"cpu"}
    assert {row["device"] for row in report["crossovers"]} == devices
    assert ("softmax", "cpu/blas") in [(row["op"], row["backend"]) for row in report["skipped"]]
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_crossover_is_where_a_device_starts_to_win_for_good():
    # size: the CPU's seconds, and the card's on resident and on host data
    seconds = {16: (2, 1, 9), 64: (2, 3, 9), 256: (5, 4, 9), 1024: (50, 5, 20)}
    timings = [Timing("matmul", size, "cpu/scalar", 99, 0, 99) for size in seconds]
    for size, (cpu, resident, host) in seconds.items():
        timings += [
            Timing("matmul", size, "cpu/avx2", cpu, 0, cpu),
            Timing("matmul", size, "cuda:0/tiled", resident, 0, host),
        ]
    timings.append(Timing("matmul", 16, "vulkan:0/tiled", 3, 0, 3))
    assert [list(row.values()) for row in find_crossovers(timings)] == [
        ["matmul", "cuda:0", 1024, 256],
        ["matmul", "vulkan:0", None, None],
    ]


def test_bench_skips_what_would_take_too_long(shunter):
    words = ("--op", "matmul", "--size", "16", "--size", "4096", "--backend", "cpu/scalar", "--threads", "1", "--json")
    report = json.loads(shunter("bench", *words).stdout)
    assert ([row["size"] for row in report["results"]], [row["size"] for row in report["skipped"]]) == ([16], [4096])


def test_help_lists_the_ops_by_family_and_shows_one(shunter):
    listing = shunter("run", "--help").stdout
    assert listing.index(" matmul softmax ") < listing.index(" einsum ")
    assert "--keepdims" not in listing
    assert "--side TEXT" in shunter("run", "searchsorted", "--help").stdout


def test_run_has_the_ops_of_the_standard(shunter):
    assert shunter("run", "bincount", "-", "--minlength", "4", input="1\n1\n2\n").stdout.split() == ["0", "2", "1", "0"]
    assert matrix(shunter("run", "linspace", "--start", "1", "--stop", "2", "--num", "3").stdout).ravel().tolist() == [
        1,
        1.5,
        2,
    ]
    assert "bincount in" in shunter("bench", "--op", "bincount", "--size", "4", "--backend", "cpu").stdout
    product = shunter("run", "einsum", "a.npy", "a.npy", "--subscripts", "ij,kj->ik").stdout
    np.testing.assert_array_equal(matrix(product), A @ A.T)
