"""Whole commands, from the shell's prompt to the next."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import print_header, print_row

STRATEGIES = "fedavg,fedprox,scaffold,fedadam,consensus"
COMMANDS = (
    "--help",
    "run --rounds 1 --set output.report=false",
    "run --rounds 1 --set output.report=false --set model.dim=19 --set model.width=77",
    "run --out digits",
    "run --backend ray",
    "run --backend flower",
    "run --data fashion-mnist --clients 100",
    "resume digits --rounds 100",
    "report digits",
    "stability",
    "audit",
    "split --clients 3 --out sites",
    f"compare --strategies {STRATEGIES}",
    *(f"inspect --data {rows}.{kind}" for kind in ("csv", "parquet") for rows in (10**5, 10**6)),
    "run --data 100000.csv --rounds 5 --out table",
    *(f"predict table {rows}.csv --out labels.csv" for rows in (10**5, 10**6)),
)


def write_tables(folder: Path) -> None:
    import pyarrow as pa
    from pyarrow import csv, parquet

    rng = np.random.default_rng(0)
    for rows in (10**5, 10**6):
        columns = {f"x{index}": rng.normal(size=rows).round(3) for index in range(8)}
        columns |= {name: rng.choice(["red", "green", "blue"], rows) for name in ("kind", "label")}
        csv.write_csv(pa.table(columns), folder / f"{rows}.csv")
        parquet.write_table(pa.table(columns), folder / f"{rows}.parquet")


def seconds(command: str, folder: Path) -> str:
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "cache")}
    words, began = [sys.executable, "-m", "fedens", *shlex.split(command)], time.perf_counter()
    subprocess.run(words, cwd=folder, env=environment, check=True, capture_output=True)
    return f"{time.perf_counter() - began:.2f}"


def main() -> None:
    print_header("`fedens …`", "seconds")
    with tempfile.TemporaryDirectory() as name:
        write_tables(folder := Path(name))
        print_row("`run`, the first time: it compiles", seconds("run", folder))
        for command in COMMANDS:
            print_row(f"`{command}`", seconds(command, folder))


if __name__ == "__main__":
    main()
