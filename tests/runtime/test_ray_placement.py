import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedens.runtime.ray.placement import deal


def loads_of(sizes, workers):
    dealt = deal(sizes, workers)
    assert len(dealt) == workers
    assert all(len(ids) and (np.diff(ids) > 0).all() for ids in dealt)
    assert np.array_equal(np.sort(np.concatenate(dealt)), np.arange(len(sizes)))
    return np.array([(sizes[ids] + 1).sum() for ids in dealt])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.integers(1, 40))
def test_loads_differ_by_at_most_one_client(sizes, workers):
    sizes = np.array(sizes)
    assert np.ptp(loads_of(sizes, min(workers, len(sizes)))) <= sizes.max() + 1


def test_a_giant_gets_a_worker_to_itself():
    sizes = np.array([5] * 9_999 + [100_000])
    assert sorted(loads_of(sizes, 3)) == pytest.approx([29_997, 29_997, 100_001], abs=6)


@pytest.mark.parametrize("workers", [1, 7, 4096])
def test_many_unequal_clients_are_dealt_evenly(workers):
    sizes = np.random.default_rng(0).integers(1, 50, 1_000_000)
    assert np.ptp(loads_of(sizes, workers)) <= 100
