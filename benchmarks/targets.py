"""The speed that Shunter aims for, against what a run found."""

import statistics
from collections.abc import Iterator

from benchmarks.report import Result, Run, table

# What a group's worst case must reach.
_LEAST_RATIO = 0.95
_OTHER_LEAST_RATIOS = {"call": 0.0, "odd": 1.0, "dot": 1.0, "tiny": 1.0}
# Each group's title, and its target for the geometric mean.
GROUPS = {
    "call": ("A 4x4 matmul, call and all", None),
    "square": ("Square matmul, 64 to 2048", 1.0),
    "odd": ("Matmul of odd sizes, 64 to 512", 1.0),
    "dot": ("Dot products", 1.0),
    "tiny": ("Batches of tiny matrices", 1.0),
    "dtypes": ("1024 matmul in float64, float16 and int8", 0.95),
    "inference": ("Inference matmul on resident weights", 1.15),
    "search": ("Search of 200,000 x 384", 1.3),
    "softmax": ("Softmax", 1.3),
    "add": ("Add", 1.0),
    "attention": ("Attention", 1.15),
    "chain": ("A fused elementwise chain", 2.5),
    "cached": ("The same where it fits the cache", 1.6),
    "layer": ("Matmul, bias, relu and softmax", None),
    "MiniLM": ("all-MiniLM-L6-v2", 1.1),
}


def _verdict(is_met: bool) -> str:
    return "yes" if is_met else "**no**"


def group_table(run: Run) -> str:
    def rows() -> Iterator[list[str]]:
        for group, (title, target) in GROUPS.items():
            if ratios := [result.ratio(run.own) for result in run.results if result.case.group == group]:
                mean = statistics.geometric_mean(ratios)
                is_met = mean >= (target or 0) and min(ratios) >= _OTHER_LEAST_RATIOS.get(group, _LEAST_RATIO)
                yield [title, f"{mean:.2f}", f"{min(ratios):.2f}", str(target or ""), _verdict(is_met)]

    return table(["Group", "Times as fast as the best peer", "Worst case", "Target", "Met"], rows())


def other_targets_table(run: Run, triple_loop_seconds: float | None) -> str:
    found = {f"{result.case.group} {result.case.name}": result for result in run.results}

    def seconds(result: Result) -> float:
        return result.seconds[run.own]

    def row(what: str, value: float, form: str, least: float | None = None, most: float | None = None) -> list[str]:
        target = f"at least {least:{form}}" if least else f"at most {most:{form}}"
        return [what, f"{value:{form}}", target, _verdict((least or value) <= value <= (most or value))]

    def rows() -> Iterator[list[str]]:
        for name in ("square 1024", "square 2048"):
            if name in found:
                yield row(f"Share of the FMA peak, {name}", run.fma_share(found[name]), ".1%", least=0.9)
        for name in ("search 1 x 200000 x 384", "add 10 million"):
            if name in found:
                yield row(f"Share of memory bandwidth, {name}", run.memory_share(found[name]), ".0%", least=0.9)
        if square := found.get("square 1024"):
            for dtype in ("float16", "int8"):
                if narrow := found.get(f"dtypes 1024 {dtype}"):
                    yield row(
                        f"Time of {dtype} over float32, at 1024", seconds(narrow) / seconds(square), ".2f", most=1.1
                    )
            if triple_loop_seconds:
                what = "Times as fast as a triple loop in C++ on one thread, at 1024"
                yield row(what, triple_loop_seconds / seconds(square), ".0f", least=100)
        if call := found.get("call 4x4"):
            yield row("Time of a 4x4 call over PyTorch's", seconds(call) / call.seconds["torch"], ".2f", most=1.5)
        losses = [result.auto_loss for result in run.results]
        yield row(
            "Time of `auto` beyond the best pinned backend, on average", statistics.mean(losses), "+.1%", most=0.03
        )
        worst = max(found, key=lambda name: found[name].auto_loss)
        yield row(f"The same at worst: {worst}", max(losses), "+.1%", most=0.15)

    return table(["Measure", "Found", "Target", "Met"], rows())
