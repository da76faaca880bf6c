import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedens.data import PARTITIONS, DataSettings, PartitionSettings, load
from fedens.errors import InputError


def digits(seed=0, **partition):
    return load(DataSettings(), PartitionSettings(**partition), seed)


def label_counts(population):
    return np.array(list(population.summary()["label_counts"].values()))


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    name=st.sampled_from([name for name in PARTITIONS if name != "natural"]),
    clients=st.integers(5, 898),
    exponent=st.sampled_from([-320, -30, -3, -1, 0, 2, 30, 308]),
    balanced=st.booleans(),
)
def test_every_row_is_dealt_once_and_no_client_is_empty(name, clients, exponent, balanced):
    population = digits(name=name, clients=clients, alpha=10.0**exponent, balanced=balanced)
    shard = population.shard(np.arange(clients))
    assert sorted(shard.rows) == list(range(1797))
    assert shard.sizes.min() >= 1
    assert population.names == sorted(population.names)


@pytest.mark.parametrize("alpha", [0.1, 1.0])
def test_dirichlet_shares_have_the_second_moment_of_the_distribution(alpha):
    counts = np.hstack([label_counts(digits(seed, clients=10, alpha=alpha)) for seed in range(20)])
    concentration = ((counts / counts.sum(0)) ** 2).sum(0).mean()
    assert concentration == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.08)


def test_balanced_clients_are_equal_in_size_and_still_skewed():
    counts = label_counts(digits(clients=30, alpha=0.1, balanced=True))
    assert set(counts.sum(1)) == {59, 60}
    assert (counts.max(1) / counts.sum(1)).mean() > 0.55


@pytest.mark.parametrize(("clients", "k"), [(4, 3), (10, 1), (25, 2)])
def test_labels_gives_each_client_k_classes_split_evenly(clients, k):
    counts = label_counts(digits(name="labels", clients=clients, labels_per_client=k))
    assert ((counts > 0).sum(1) == k).all()
    assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)


def test_shards_and_quantity_skew_what_they_should():
    shards = label_counts(digits(name="shards", clients=50))
    assert np.ptp(shards.sum(1)) <= 2
    assert (shards > 0).sum(1).max() <= 4
    quantity = label_counts(digits(name="quantity", alpha=0.5))
    assert quantity.sum(1).max() > 10 * quantity.sum(1).min()
    assert quantity[quantity.sum(1).argmax()].min() > 0


def test_label_noise_reaches_training_rows_and_spares_test_rows(set_up):
    clean, noisy = (set_up(partition={"name": name}) for name in ("iid", "label-noise"))
    assert torch.equal(noisy.train.x, clean.train.x)
    assert torch.equal(noisy.test.y, clean.test.y)
    assert (noisy.train.y != clean.train.y).float().mean() == pytest.approx(0.2, abs=0.07)


def test_feature_shift_adds_one_offset_a_client(set_up):
    plain, shifted = (
        set_up(source="moons", scaling="none", partition={"name": name, "clients": 200}).train
        for name in ("iid", "feature-shift")
    )
    moves = (shifted.x - plain.x).split(np.diff(plain.offsets).tolist())
    assert max(move.std(0).max() for move in moves) < 1e-6
    spread = torch.stack([move[0] for move in moves]).std(0) / plain.x.std(0)
    assert spread.tolist() == pytest.approx([0.5, 0.5], abs=0.08)


def test_the_seed_fixes_the_partition():
    assert digits(1).fingerprint == digits(1).fingerprint != digits(2).fingerprint


@pytest.mark.parametrize(("rows", "clients"), [(4, 1), (45, 4), (900, 20)])
def test_the_default_count_shrinks_for_few_rows_and_resolves_to_itself(rows, clients):
    data = DataSettings(source="moons", rows=rows)
    population = load(data, PartitionSettings(), 0)
    assert (population.partition.name, population.partition.clients) == ("dirichlet", clients)
    assert load(data, population.partition, 0).fingerprint == population.fingerprint


def test_natural_clients_are_sampled_only_on_request():
    arrays = {"x": np.arange(40.0), "y": np.arange(40) % 2, "client": np.arange(40) // 8}
    with pytest.raises(InputError, match="5 clients of its own"):
        load(DataSettings(), PartitionSettings(clients=2), 0, arrays)
    population = load(DataSettings(), PartitionSettings(name="natural", clients=2), 0, arrays)
    rows = population.shard(np.arange(2)).rows
    assert (rows // 8).tolist() == np.repeat(list(map(int, population.names)), 8).tolist()
    assert any("not sampled: 24 rows" in note for note in population.summary()["notes"])


@pytest.mark.parametrize(
    ("partition", "message"),
    [
        ({"clients": 1798}, "only 1,797 rows"),
        ({"name": "natural"}, "needs data that has clients"),
        ({"name": "labels", "clients": 3}, "from 4 to 10"),
        ({"name": "shards", "clients": 1000}, "cannot make 2,000 shards"),
    ],
)
def test_an_impossible_partition_says_why(partition, message):
    with pytest.raises(InputError, match=message):
        digits(**partition)
