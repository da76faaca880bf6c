import numpy as np
import pytest
import torch

from fedens.control.gradient_flow import LeastSquaresFlow, early_stop, gradient_flow, stability
from fedens.errors import InputError


def curve_fit(x, noise=0.0):
    values = np.cos(1.15 * np.pi * x) + np.sin(1.15 * np.pi * x) + noise
    return LeastSquaresFlow(np.vander(x, 5, increasing=True), values)


FLOW = curve_fit(np.linspace(-1, 1, 20))


def torch_loss(theta):
    return (torch.tensor(FLOW.features) @ theta - torch.tensor(FLOW.targets)).square().sum() / 2


def test_the_noiseless_curve_fit():
    assert FLOW.limit == pytest.approx(
        [0.944759, 2.676653, -5.389829, -3.329779, 3.607656], abs=1e-6
    )
    assert FLOW.loss(FLOW.limit) == pytest.approx(0.204984, abs=1e-6)
    assert FLOW.curvature == pytest.approx(24.658921, abs=1e-6)
    thetas = FLOW([10, 100])
    assert np.linalg.norm(thetas - FLOW.limit, axis=1) == pytest.approx(
        [2.76795, 0.00144944], rel=4e-6
    )
    assert FLOW.loss(thetas) == pytest.approx([0.527336, 0.204984], abs=1e-6)


def test_on_noisy_draws_the_error_falls_but_not_to_zero():
    rng, final = np.random.default_rng(0), []
    for _ in range(1000):
        flow = curve_fit(rng.uniform(-1, 1, 20), rng.normal(0, 0.05**0.5, 20))
        thetas = flow(np.arange(0, 101, 10))
        errors = np.linalg.norm(thetas - flow.limit, axis=1)
        assert (np.diff([errors, flow.loss(thetas)]) < 1e-12).all()
        final.append(errors[-1])
    assert np.quantile(final, [0.5, 0.9]) == pytest.approx([0.09, 1.0], rel=0.3)


def test_directions_that_the_data_cannot_see_stay_where_they_start():
    flow = LeastSquaresFlow([[1, 1], [1, 1]], [2, 2], start=[3, 0])
    assert flow(1e9) == pytest.approx([2.5, -0.5])
    assert flow.limit == pytest.approx([2.5, -0.5])


def test_the_euler_scheme_is_gradient_descent():
    theta = np.zeros(5)
    for iterate in FLOW.descend(0.08, 300):
        assert iterate == pytest.approx(theta)
        theta = theta - 0.08 * FLOW.features.T @ (FLOW.features @ theta - FLOW.targets)


def test_the_general_flow_agrees_with_the_exact_one():
    path = gradient_flow(torch_loss, torch.zeros(5), 3)
    assert path([0, 0.37, 3]) == pytest.approx(FLOW([0, 0.37, 3]), abs=1e-7)
    assert path(1.0).shape == (5,)
    with pytest.raises(InputError, match="within"):
        path(4)


@pytest.mark.parametrize(
    ("loss", "point", "verdict"),
    [
        (torch_loss, FLOW.limit, "stable"),
        (lambda x: ((x**2 - 1) ** 2).sum(), [1, -1], "stable"),
        (lambda x: ((x**2 - 1) ** 2).sum(), [1, 0], "unstable"),
        (lambda x: x[0] ** 2 - x[1] ** 4, [0, 0], "degenerate"),
    ],
)
def test_stability_reads_the_hessian(loss, point, verdict):
    assert stability(loss, point).verdict == verdict


@pytest.mark.parametrize(("wanted", "time"), [(1, np.log(2)), (3, 5), (-1, 1e-3)])
def test_early_stopping_finds_a_real_valued_time_or_an_end(wanted, time):
    stop = early_stop(
        LeastSquaresFlow([[1]], [2]), lambda theta: (theta[0] - wanted) ** 2, latest=5
    )
    assert stop.time == pytest.approx(time, rel=1e-6)
    assert stop.theta == pytest.approx([2 - 2 * np.exp(-time)])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: FLOW.descend(0.082, 5), "below 0.0811"),
        (lambda: FLOW(-1), "time"),
        (lambda: LeastSquaresFlow([[1], [2]], [1]), "targets has shape"),
        (lambda: stability(torch_loss, np.zeros(5)), "no equilibrium"),
        (lambda: early_stop(FLOW, FLOW.loss, 2, 1), "latest"),
        (lambda: early_stop(FLOW, lambda theta: np.nan), "validation loss holds NaN"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
