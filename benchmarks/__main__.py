"""python -m benchmarks [GROUP...] [--write]"""

import argparse
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import shunter
from benchmarks import report, targets
from benchmarks.budgets import measure_budgets
from benchmarks.cases import CASES, Case
from benchmarks.contenders import PEERS
from benchmarks.everyday.report import SUITES, measure_everyday
from benchmarks.export import measure_export
from benchmarks.generation.report import measure_generation
from benchmarks.host_time import measure_host_time
from benchmarks.http_service import measure_http
from benchmarks.interop import interop_table
from benchmarks.kmeans import measure_kmeans
from benchmarks.limits import Probe, triple_loop_seconds
from benchmarks.models.cold import measure_cold
from benchmarks.models.report import measure_models
from benchmarks.new_shapes_report import measure_new_shapes
from benchmarks.plots import write_plots
from benchmarks.race import Race
from benchmarks.search import measure_search

_PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
_CALLS_PAGE = _PAGE.with_name("performance-calls.md")
_MOST_FLOPS_FOR_NARROW_KERNELS = 1e9


def _contenders(case: Case, simd: list[str], has_blas: bool) -> list[str]:
    narrow = simd[:-1] if case.flops < _MOST_FLOPS_FOR_NARROW_KERNELS else []  # beyond, they cannot be the best
    blas = ["cpu/blas"] * (has_blas and case.op == "matmul" and case.dtype in ("float32", "float64"))
    unpacked = [f"{simd[-1]} unpacked"] * (case.group in ("square", "dtypes", "inference", "search"))
    return [*PEERS, "auto", simd[-1], *unpacked, *blas, *narrow]


def _race(groups: list[str], rounds: int, runtime: shunter.Runtime) -> tuple[report.Run, str]:
    cpu = runtime.devices()["devices"][0]
    simd = [name for name in cpu["backends"] if name != "cpu/blas"]
    results = []
    with closing(Probe(cpu["threads"])) as probe, closing(Race(cpu["threads"], rounds)) as race:
        for case in (case for case in CASES if case.group in groups):
            seconds, chosen = race.run(case, _contenders(case, simd, "cpu/blas" in cpu["backends"]), probe.sample)
            results.append(result := report.Result(case, seconds, chosen, probe.best()))
            print(
                f"{case.group} {case.name}: {result.ratio(simd[-1]):.2f}; auto {result.auto_loss:+.0%}", file=sys.stderr
            )
    gflops, gigabytes = (
        f"{min(values) / 1e9:.0f} to {max(values) / 1e9:.0f}"
        for values in zip(*(result.limits for result in results), strict=True)
    )
    machine = (
        f"{cpu['name']}, {cpu['threads']} threads, {cpu['simd_width']}-bit vectors. "
        f"Its limits, measured beside each case: {gflops} GFLOP/s of float32 FMA, "
        f"and {gigabytes} GB/s of memory reads. "
        f"Peers: {', '.join(f'{peer} {race.runners[peer].version}' for peer in PEERS)}."
    )
    run = report.Run(results, simd[-1], cache_bytes=cpu["caches"]["l3"])
    others = targets.other_targets_table(run, triple_loop_seconds(1024) if "square" in groups else None)
    return run, "\n\n".join([machine, targets.group_table(run), others])


def _write(sections: dict[str, str]) -> None:
    for name, text in sections.items():
        page = _CALLS_PAGE if name.endswith("-calls") else _PAGE
        before, start, rest = page.read_text().partition(f"<!-- {name} -->\n")
        _, end, after = rest.partition("<!-- end -->")
        if not end:
            sys.exit(f"{page} has no place marked for the {name} table")
        page.write_text(f"{before}{start}{text}\n{end}{after}")


def main() -> None:
    case_groups = list(dict.fromkeys(case.group for case in CASES))
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    known = [
        *case_groups,
        "models",
        "cold",
        "generation",
        "shapes",
        *SUITES,
        "kmeans",
        "budgets",
        "http",
        "opencl",
        "gpu-host",
        "export",
    ]
    parser.add_argument("groups", nargs="*", help=f"by default all of {', '.join(known)}")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--calls", default="", help="of large and small, only the calls that match this pattern")
    parser.add_argument("--write", action="store_true", help=f"put the tables and plots into docs/{_PAGE.name}")
    arguments = parser.parse_args()
    if unknown := [group for group in arguments.groups if group not in known]:
        parser.error(f"there is no group {unknown[0]}")
    groups = arguments.groups or known
    races = bool(set(groups) & set(case_groups) - {"search"})  # By itself, search is only its own table.
    if arguments.write and races and not set(case_groups) <= set(groups):
        parser.error("the groups of cases share their tables, so --write takes all of them or none")

    if arguments.write and arguments.calls:
        parser.error("--write takes all of the calls, so leave out --calls")

    # Some hosts set these to hold OpenBLAS to older kernels, which would weaken NumPy.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    sections: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SHUNTER_CACHE_DIR"] = cache
        if races:
            run, sections["targets"] = _race(groups, arguments.rounds, shunter.Runtime())
            sections["cases"] = report.case_table(run)
            if arguments.write:
                write_plots(run, _PAGE.parent)
        threads = shunter.Runtime().devices()["devices"][0]["threads"]
        if "models" in groups:
            sections["models"] = measure_models(threads, arguments.rounds)
        if "cold" in groups:
            sections["cold"] = measure_cold(threads)
        if "generation" in groups:
            sections["generation"] = measure_generation(threads)
        if "shapes" in groups:
            sections["shapes"] = measure_new_shapes(threads)
        for name in (name for name in SUITES if name in groups):
            # There are hundreds of calls, so each gets fewer rounds.
            tables = measure_everyday(SUITES[name], threads, -(-arguments.rounds // 2), arguments.calls)
            sections[name], sections[f"{name}-calls"] = tables
        if "search" in groups:
            sections["search"] = measure_search(threads, arguments.rounds)
        if "kmeans" in groups:
            sections["kmeans"] = measure_kmeans(threads, arguments.rounds)
        if "budgets" in groups:
            sections["budgets"] = report.budget_table(measure_budgets())
        if "http" in groups:
            sections["http"] = measure_http()
        if "opencl" in groups:
            sections["opencl"] = interop_table()
        if "gpu-host" in groups:
            sections["gpu-host"] = measure_host_time()
        if "export" in groups:
            sections["export"] = measure_export()
    print(*sections.values(), sep="\n\n")
    if arguments.write:
        _write(sections)


if __name__ == "__main__":
    main()
