import numpy as np
import pytest

from fedens.control import sparse, sparse_sgd
from fedens.control.fitting import Training
from fedens.errors import InputError

X, Y = [[-1], [0], [1]], np.array([1, 0, 1])
ANGLES = np.radians(np.arange(360))
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


@pytest.mark.parametrize("neurons", [None, CIRCLE])
def test_the_three_problems_on_the_absolute_value(neurons):
    assert sparse.fit_exact(X, Y, neurons).value == pytest.approx(2)
    for tolerance, value in [(0.1, 1.7), (0.5, 0.5), (1, 0)]:
        found = sparse.fit_within(X, Y, tolerance, neurons)
        assert (found.value, found.network.norm) == pytest.approx((value, value))
        assert np.abs(found.network(X) - Y).max() <= tolerance + 1e-9
    for fidelity in (0.3, 1.5, 3, 10):
        network, value = sparse.fit_regularised(X, Y, fidelity, neurons)
        assert value == pytest.approx(min(2 * fidelity / 3, 2))
        assert value == pytest.approx(network.norm + fidelity * np.abs(network(X) - Y).mean())


def test_a_box_twice_as_large_halves_the_norm():
    assert sparse.fit_exact(X, Y, sparse.neuron_grid(1, radius=2)).value == pytest.approx(1)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_a_vertex_has_no_more_atoms_than_samples_in_any_unit(unit):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1, (12, 2)), rng.normal(size=12)
    network = sparse.fit_exact(x, unit * y).network
    assert len(network.weights) <= 12
    assert network(x) / unit == pytest.approx(y, abs=1e-7)


@pytest.mark.parametrize(("weights", "sparser"), [((1, 2, 1), (0, 1, 2)), ((1, 1, 1), (0, 0, 2))])
def test_the_worked_sparsification(weights, sparser):
    assert sparse.sparsify_weights([[1, 0, 1], [0, 1, 1]], weights) == pytest.approx(sparser)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("decimals", [0, 12])  # whole numbers give ties, twins and dead neurons
def test_sparsifying_keeps_the_outputs_and_never_raises_the_norm(seed, decimals):
    rng = np.random.default_rng(seed)
    x, weights, neurons = (rng.normal(size=s).round(decimals) for s in [(20, 2), 200, (200, 3)])
    dense = sparse.ShallowNetwork(weights, neurons)
    thin = sparse.sparsify(dense, x)
    assert len(thin.weights) <= 20
    assert thin(x) == pytest.approx(dense(x), abs=1e-10)
    assert thin.norm <= dense.norm


def test_descent_stays_in_the_box_and_nears_the_simplex_optimum():
    network = sparse_sgd.train(
        X, Y, 30, fidelity=10, training=Training(epochs=600, lr=0.05, decay=0.6)
    )
    assert np.abs(network.neurons).max() <= 1
    thin = sparse.sparsify(network, X)
    assert 2 - 1e-9 <= thin.norm + 10 * np.abs(thin(X) - Y).mean() < 2.1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: sparse.fit_exact([[0], [0]], [0, 1]), "fit_regularised"),
        (lambda: sparse.fit_exact(X, Y, [[1, 0]]), "coarse"),
        (lambda: sparse.fit_exact(np.zeros((2, 784)), [0, 1]), "more than 100000"),
        (lambda: sparse.fit_within(X, Y, -1), "tolerance"),
        (lambda: sparse.fit_regularised(X, Y, 0), "fidelity"),
        (lambda: sparse.fit_exact(X, [1, 2]), "values has shape"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
