from types import SimpleNamespace

import numpy as np
import pytest

from fedens.data import DataSettings, PartitionSettings, agree, load
from fedens.message import Message


def over_the_wire(message):
    return Message.from_bytes(message.to_bytes())


def run_set_up(data, shards):
    """Agree and encode as a run does, keeping every exchange for tests to look at."""
    exchanges = []

    def ask(question):
        exchanges.append([over_the_wire(s.answer(over_the_wire(question))) for s in shards])
        return exchanges[-1]

    preprocessing = agree(data, ask)
    encoded = [shard.prepare(preprocessing) for shard in shards]
    return SimpleNamespace(
        preprocessing=preprocessing, shards=encoded, exchanges=exchanges, **vars(encoded[0])
    )


@pytest.fixture
def set_up_sites():
    return run_set_up


@pytest.fixture
def set_up():
    def set_up(given=None, *, partition=None, workers=1, seed=0, **settings):
        data = DataSettings(**settings)
        population = load(data, PartitionSettings(**partition or {}), seed, given)
        groups = np.array_split(np.arange(len(population.names)), workers)
        result = run_set_up(data, [population.shard(ids) for ids in groups])
        result.population, result.data = population, data
        return result

    return set_up


@pytest.fixture
def birds():
    """The rows of a small table, header first, with text columns and missing cells."""
    rng = np.random.default_rng(0)
    rows = [["species", "island", "bill length", "mass", "sex"]]
    for k in range(90):
        species = k % 3
        rows.append(
            [
                ("auk", "gull", "tern")[species],
                "north" if species == 0 else ("east", "west")[k % 2],
                "NA" if k % 11 == 5 else f"{rng.normal(40 + 5 * species, 2):.1f}",
                str(rng.integers(2500, 6000)),
                "" if k % 13 == 7 else ("female", "male")[rng.integers(2)],
            ]
        )
    return rows


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv", encoding="utf-8"):
        if not isinstance(content, str):
            content = "".join(",".join(map(str, row)) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(encoding))
        return path

    return write
