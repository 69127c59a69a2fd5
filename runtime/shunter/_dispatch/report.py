"""What `GET /tuning` shows of the measurements."""

from typing import Any

from shunter._dispatch.measurements import Measurements, fastest


def tuning_entries(device: str, known: Measurements) -> list[dict[str, Any]]:
    entries = []
    for key, results in sorted(known.items(), key=lambda item: item[0]):
        winner = fastest(results)
        candidates = [
            {
                "backend": entrant.backend,
                "variant": entrant.variant,
                "seconds": result.seconds,
                "work": result.work,
                "relative_time": result.seconds / result.work / (results[winner].seconds / results[winner].work)
                if winner
                else 1.0,
                "rejected": result.rejected,
            }
            for entrant, result in results.items()
        ]
        entries.append(
            {
                "device": device,
                "op": key.op,
                "dtypes": key.dtypes,
                "layout": key.layout.strip(),
                "sizes_up_to": list(key.buckets),
                "winner": winner.backend if winner else None,
                "candidates": sorted(candidates, key=lambda row: (row["rejected"], row["relative_time"])),
            }
        )
    return entries
