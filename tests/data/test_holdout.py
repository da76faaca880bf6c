import numpy as np
import pytest

from fedens.data.holdout import TEST, TRAIN, VALIDATION, hold_out, name_keys


def split(names, sizes, labels=None, test=0.2, validation=0.1, seed=0):
    return hold_out(name_keys(names), np.array(sizes), labels, test, validation, seed)


def test_each_class_gives_its_share_to_within_a_row():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [7, 50, 143]))
    for seed in range(20):
        splits = split(["a"], [200], labels, seed=seed)
        assert np.bincount(splits).tolist() == [144, 16, 40]
        tested = np.bincount(labels[splits == TEST], minlength=3)
        assert np.abs(tested - [1.4, 10, 28.6]).max() < 1


def test_a_split_depends_on_seed_and_name_but_not_on_other_clients():
    alone = split(["b"], [50])
    assert (split(["a", "b", "c"], [13, 50, 2])[13:63] == alone).all()
    assert (split(["a"], [50]) != alone).any()
    assert (split(["b"], [50], seed=1) != alone).any()


def test_tiny_clients_still_yield_the_fraction_overall():
    splits = split([str(k) for k in range(20_000)], [3] * 20_000)
    assert (splits == TEST).mean() == pytest.approx(0.2, abs=0.005)
    assert (splits == VALIDATION).mean() == pytest.approx(0.08, abs=0.005)


def test_every_client_keeps_a_training_row():
    sizes = np.tile([1, 2, 3, 9], 50)
    splits = split([str(k) for k in range(200)], sizes, test=0.95, validation=0.95)
    assert np.logical_or.reduceat(splits == TRAIN, np.cumsum(sizes) - sizes).all()


def test_either_fraction_may_be_zero():
    assert set(split(["a"], [50], test=0)) == {TRAIN, VALIDATION}
    assert set(split(["a"], [50], validation=0)) == {TRAIN, TEST}
