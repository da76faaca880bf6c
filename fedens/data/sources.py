"""Finding the reader for a built-in name, a path or an object in memory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedens.data import synthetic
from fedens.data.arrays import from_arrays, read_npz
from fedens.data.benchmarks import read_benchmark
from fedens.data.records import Source
from fedens.data.settings import BENCHMARKS, SOURCES, SYSTEMS, TOYS, DataSettings
from fedens.errors import unknown


def read_source(data: DataSettings, clients: int, seed: int, given: Any) -> Source:
    if given is not None:
        return from_arrays(given if isinstance(given, Mapping) else dict(x=given[0], y=given[1]))
    if data.source in BENCHMARKS:
        return read_benchmark(data.source, data.folder)
    if data.source in TOYS:
        return synthetic.toy(data, clients, seed)
    if data.source in SYSTEMS:
        return synthetic.trajectories(data, clients, seed)
    if data.source == "quadratic":
        return synthetic.quadratic(data, clients, seed)
    if not Path(data.source).exists():
        raise unknown("source", data.source, SOURCES)
    return from_arrays(read_npz(Path(data.source)))
