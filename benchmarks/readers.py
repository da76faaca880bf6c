"""Every kind of source and partition, at a usual size and at ten times it, in CPU time.

A source is timed until its columns have their meaning and its rows are checked. The library beside
it only reads the same file.
"""

import argparse
import gzip
import io
import json
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import torch
from PIL import Image
from pyarrow import csv, parquet
from torch.utils.data import Subset, TensorDataset

from benchmarks.timing import print_header, print_row
from benchmarks.workloads import table
from fedens.data import PARTITIONS, SCALINGS, DataSettings, PartitionSettings, agree, load
from fedens.data.readers.sources import read_source

ROWS_EACH = 100  # of a client
# What `data` is given (a path, its settings or an object), and the library's read of the same.
Case = tuple[Any, Callable[[], object] | None]


def pictures(rows: int, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).integers(256, size=(rows, *shape), dtype=np.uint8)
    return x, (np.arange(rows) % 10).astype(np.uint8)


def text(folder: Path, rows: int, name="t.csv", separator=",", point=".", between=None) -> Case:
    lines = table(rows).to_pandas().to_csv(index=False, sep=separator, decimal=point)
    content = lines.replace(separator, between or separator).encode()
    (path := folder / name).write_bytes(gzip.compress(content, 1) if ".gz" in name else content)
    if between:
        return path, partial(pd.read_csv, path, sep=separator, skipinitialspace=True)
    parse, convert = csv.ParseOptions(delimiter=separator), csv.ConvertOptions(decimal_point=point)
    return path, partial(csv.read_csv, path, parse_options=parse, convert_options=convert)


def timestamped(folder: Path, rows: int) -> Case:
    seconds = np.random.default_rng(0).integers(10**9, size=rows)
    stamps = pa.array(seconds.astype("datetime64[s]").astype(str))
    csv.write_csv(table(rows).append_column("when", stamps), path := folder / "t.csv")
    return path, partial(csv.read_csv, path)


def csv_files(folder: Path, rows: int) -> Case:
    whole = table(rows)
    for start in range(0, rows, ROWS_EACH):
        csv.write_csv(whole[start : start + ROWS_EACH], folder / f"{start}.csv")
    return folder, lambda: [csv.read_csv(path) for path in folder.iterdir()]


def parquet_file(folder: Path, rows: int) -> Case:
    parquet.write_table(table(rows), path := folder / "t.parquet")
    return path, partial(parquet.read_table, path)


def workbook(folder: Path, rows: int) -> Case:
    table(rows).to_pandas().to_excel(path := folder / "t.xlsx", index=False)
    return path, lambda: list(openpyxl.load_workbook(path, read_only=True).active.values)


def npz(folder: Path, rows: int) -> Case:
    x, y = pictures(rows, 28, 28)
    np.savez(path := folder / "a.npz", x=x, y=y, client=np.arange(rows) // ROWS_EACH)
    return path, lambda: dict(np.load(path))


def leaf(folder: Path, rows: int) -> Case:
    x, y = (a.reshape(-1, ROWS_EACH, *a.shape[1:]) for a in pictures(rows, 60))
    users = {f"u{k}": {"x": (x[k] / 256).tolist(), "y": y[k].tolist()} for k in range(len(x))}
    (path := folder / "all.json").write_text(json.dumps({"user_data": users}))
    return path, lambda: json.loads(path.read_bytes())


def picture_folder(folder: Path, rows: int) -> Case:
    for row, (pixels, label) in enumerate(zip(*pictures(rows, 32, 32, 3), strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / str(label) / f"{row}.png")
    return folder, lambda: [np.asarray(Image.open(path)) for path in folder.rglob("*.png")]


def idx(folder: Path, rows: int) -> Case:
    for part, count in (("train", rows), ("t10k", 10)):
        for kind, array in zip(("images", "labels"), pictures(count, 28, 28), strict=True):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            path = folder / f"{part}-{kind}-idx{array.ndim}-ubyte.gz"
            path.write_bytes(gzip.compress(head + array.tobytes(), 1))
    return folder, lambda: [gzip.decompress(path.read_bytes()) for path in folder.iterdir()]


def cifar(folder: Path, rows: int) -> Case:
    path = folder / "cifar-10-binary.tar.gz"
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, count in (("data_batch_1.bin", rows), ("test_batch.bin", 10)):
            content = np.column_stack(pictures(count, 3072)[::-1]).tobytes()
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return DataSettings(source="cifar10", folder=str(folder)), lambda: gzip.open(path).read()


def femnist(folder: Path, rows: int) -> Case:
    x, y = pictures(ROWS_EACH, 28, 28)
    for part, writers in (("train", rows // ROWS_EACH), ("test", 1)):
        with h5py.File(folder / f"fed_emnist_{part}.h5", "w") as file:
            for writer in range(writers):
                group = file.create_group(f"examples/f{writer}")
                group["pixels"], group["label"] = x / np.float32(255), y

    def bare() -> object:
        with h5py.File(folder / "fed_emnist_train.h5") as file:
            return [array[()] for group in file["examples"].values() for array in group.values()]

    return DataSettings(source="femnist", folder=str(folder)), bare


def frame(folder: Path, rows: int) -> Case:
    given = table(rows).to_pandas()
    return given, partial(pa.Table.from_pandas, given)


def dataset(folder: Path, rows: int) -> Case:
    given = Subset(TensorDataset(*map(torch.from_numpy, pictures(rows, 1, 28, 28))), range(rows))
    return given, lambda: torch.utils.data.default_collate([given[k] for k in range(rows)])


def pairs(folder: Path, rows: int) -> Case:
    x, y = (np.split(array, rows // ROWS_EACH) for array in pictures(rows, 28, 28))
    return list(zip(x, y, strict=True)), lambda: (np.concatenate(x), np.concatenate(y))


def generated(source: str, folder: Path, rows: int) -> Case:
    return DataSettings(source=source, rows=rows), None


SOURCES: dict[str, tuple[int, str, Callable[[Path, int], Case]]] = {
    "CSV": (100_000, "pyarrow", text),
    "TSV, gzipped": (50_000, "pyarrow", partial(text, name="t.tsv.gz", separator="\t")),
    "CSV, decimal commas": (50_000, "pyarrow", partial(text, separator=";", point=",")),
    "CSV with timestamps": (20_000, "pyarrow", timestamped),
    "text, aligned by spaces": (20_000, "pandas", partial(text, separator=" ", between="  ")),
    "a CSV for each client": (10_000, "pyarrow", csv_files),
    "Parquet": (100_000, "pyarrow", parquet_file),
    "Excel": (2_000, "openpyxl", workbook),
    "DataFrame": (100_000, "pyarrow", frame),
    "`.npz`": (20_000, "NumPy", npz),
    "LEAF": (5_000, "json", leaf),
    "folder of pictures": (2_000, "Pillow", picture_folder),
    "IDX": (10_000, "gzip", idx),
    "CIFAR": (5_000, "gzip", cifar),
    "FEMNIST": (10_000, "h5py", femnist),
    "torch `Dataset`": (10_000, "torch", dataset),
    "a pair for each client": (10_000, "NumPy", pairs),
    "`spirals`": (100_000, "", partial(generated, "spirals")),
    "`duffing`": (1_000, "", partial(generated, "duffing")),
}


def milliseconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return 1e3 * (time.process_time() - began)


def time_source(make: Callable[[Path, int], Case], rows: int) -> tuple[str, str]:
    """Its time, and that as a multiple of the library's."""
    with tempfile.TemporaryDirectory() as folder:
        source, bare = make(Path(folder), rows)
        data, given = DataSettings(), None
        if isinstance(source, Path):
            data = DataSettings(source=str(source))
        elif isinstance(source, DataSettings):
            data = source
        else:
            given = source
        ours = milliseconds(partial(read_source, data, 20, 0, given))
        return f"{ours:,.0f}", f"{ours / milliseconds(bare):.1f}" if bare else ""


def time_set_up(rows: int) -> dict[str, float]:
    """Each partition of an array, and from a partition to encoded rows under each scaling."""
    x, y = pictures(rows, 32)
    given = {"x": x.astype(np.float32), "y": y, "client": np.arange(rows) // ROWS_EACH}
    variants = {f"`{name}`": {"name": name} for name in PARTITIONS}
    variants["`dirichlet`, balanced"] = {"name": "dirichlet", "balanced": True}
    times = {}
    for name, settings in variants.items():
        partition = PartitionSettings(clients=rows // ROWS_EACH, **settings)
        times[name] = milliseconds(partial(load, DataSettings(), partition, 0, given))

    def encode(data: DataSettings) -> None:
        population = load(data, PartitionSettings(), 0, given)
        shard = population.shard(np.arange(len(population.names)))
        shard.prepare(agree(data, lambda question: [shard.answer(question)]))

    for scaling in SCALINGS:
        work = partial(encode, DataSettings(scaling=scaling))
        times[f"`natural`, held out and scaled by `{scaling}`"] = milliseconds(work)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*SOURCES, "partitions"], metavar="ROW")
    chosen = parser.parse_args().only or [*SOURCES, "partitions"]
    torch.set_num_threads(1)  # whose idle threads would spin, and count

    print_header("source", "rows", "ms", "÷ library", "10× the rows, ms", "÷ library", "library")
    for name, (rows, library, make) in SOURCES.items():
        if name in chosen:
            time_source(make, 2 * ROWS_EACH)  # imports
            usual, large = time_source(make, rows), time_source(make, 10 * rows)
            print_row(name, f"{rows:,}", *usual, *large, library)

    if "partitions" in chosen:
        print_header("partition, ms", "100,000 rows, 1,000 clients", "10× both")
        _, few, many = map(time_set_up, (10_000, 100_000, 1_000_000))
        for name in few:
            print_row(name, f"{few[name]:,.0f}", f"{many[name]:,.0f}")


if __name__ == "__main__":
    main()
