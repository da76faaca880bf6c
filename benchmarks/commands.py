"""Whole commands, from the shell's prompt to the next, at a usual size and at ten times it."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from pyarrow import csv, parquet

from benchmarks.timing import print_header, print_row
from benchmarks.workloads import table

SCALES = (1, 10)
ARRAY_ROWS, CLIENTS, TABLE_ROWS = 2000, 20, 100_000
STRATEGIES = "fedavg,fedprox,scaffold,fedadam,consensus"
UNSIZED = (
    "--help",
    "list",
    "run --rounds 1 --set output.report=false",
    "run --rounds 1 --set output.report=false --set model.dim=19 --set model.width=77",
    "run",
    "run --data fashion-mnist --clients 100",
)
SIZED = (
    "run a.toml --out a",
    "run a.toml --backend ray",
    "run a.toml --backend flower",
    "resume a --rounds 100",
    "report a",
    "stability a.toml",
    "audit a.toml",
    "split a.toml --out sites",
    f"compare a.toml --strategies {STRATEGIES} --seeds 2",
    "inspect --data t.csv",
    "inspect --data t.parquet",
    "run --data t.csv --rounds 2 --out t",
    "predict t t.csv --out labels.csv",
)


def write_inputs(folder: Path, scale: int) -> None:
    """a.toml deals an array of 64 features and 10 classes to clients. t is a table."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=scale * ARRAY_ROWS)
    x = rng.normal(size=(10, 64))[y] + 3 * rng.normal(size=(len(y), 64))
    np.savez(folder / "a.npz", x=x.astype(np.float32), y=y)
    (folder / "a.toml").write_text(f'data.source = "a.npz"\npartition.clients = {scale * CLIENTS}')
    csv.write_csv(cells := table(scale * TABLE_ROWS), folder / "t.csv")
    parquet.write_table(cells, folder / "t.parquet")


def seconds(command: str, folder: Path) -> str:
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder.parent / "cache")}
    words, began = [sys.executable, "-m", "fedens", *shlex.split(command)], time.perf_counter()
    ended = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(f"`fedens {command}` failed.\n{ended.stderr}")
    return f"{time.perf_counter() - began:.2f}"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folders = [Path(name) / str(scale) for scale in SCALES]
        for folder, scale in zip(folders, SCALES, strict=True):
            write_inputs(folder, scale)
        print_header("`fedens …`", "seconds", "at ten times the rows and clients")
        print_row("`run`, the first time: it compiles", seconds("run", folders[0]), "")
        for command in UNSIZED:
            print_row(f"`{command}`", seconds(command, folders[0]), "")
        for command in SIZED:
            print_row(f"`{command}`", *(seconds(command, folder) for folder in folders))


if __name__ == "__main__":
    main()
