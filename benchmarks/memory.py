"""Time and memory as the clients, the rounds and the runs grow in number."""

import resource
import tempfile
import time
from typing import Any

import numpy as np
import psutil

from benchmarks.timing import Laps, alone, print_header, print_row

ROWS_EACH, FEATURES, PER_ROUND = 5, 8, 1000
QUIET = {"output.report": False}


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


def large_federation(clients: int, strategy: str) -> tuple[float, float, float]:
    """Seconds to the end of the first round, seconds a round, and peak MB beyond the data."""
    import fedens

    rng, rows = np.random.default_rng(0), clients * ROWS_EACH
    x = rng.standard_normal((rows, FEATURES), dtype=np.float32)
    data = {"x": x, "y": (x[:, 0] * x[:, 1] > 0).astype(np.int8)}
    settings = QUIET | {"schedule.clients_per_round": PER_ROUND, "evaluation.every": 0}
    laps, began = Laps(), time.perf_counter()
    with tempfile.TemporaryDirectory() as out:
        options = {"clients": clients, "strategy": strategy, "rounds": 10**6}
        fedens.run(data=data, out=out, callback=laps, settings=settings, **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return laps.ends[0] - began, laps.median(), (peak - x.nbytes - rows) / 1e6


def resident_over(rounds: int, runs: int, settings: dict[str, Any]) -> tuple[float, float]:
    """MB after the first quarter of all rounds, and after the last."""
    import fedens

    sizes: list[float] = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as out:
            fedens.run(
                rounds=rounds,
                out=out,
                callback=lambda _: sizes.append(resident_mb()),
                settings=QUIET | settings,
            )
    return sizes[len(sizes) // 4], sizes[-1]


def main() -> None:
    print_header("strategy", "clients", "set-up and first round, s", "round, ms", "peak MB")
    for strategy in ("fedavg", "consensus"):
        for clients in (PER_ROUND, 1_000_000):
            setup, lap, peak = alone(large_federation, clients, strategy)
            print_row(strategy, f"{clients:,}", f"{setup:.1f}", f"{lap * 1e3:.1f}", f"{peak:,.0f}")

    print_header("resident MB on digits", "a quarter of the way", "at the end")
    adaptive = {"model.solver": "dopri5", "partition.clients": 4, "local.batch_size": 100}
    for name, case in {
        "2,000 rounds": (2000, 1, {}),
        "100 rounds of `dopri5`": (100, 1, adaptive),
        "100 runs in one process": (5, 100, {}),
    }.items():
        print_row(name, *(f"{size:.0f}" for size in alone(resident_over, *case)))


if __name__ == "__main__":
    main()
