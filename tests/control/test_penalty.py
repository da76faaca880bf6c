import numpy as np
import pytest
import torch
from scipy.optimize import approx_fprime, minimize_scalar

from fedens.control.penalty import PenaltyControl, per_round
from fedens.errors import DivergedError, InputError


def distance_to(centre):
    return lambda theta: (theta - centre).square().sum() / 2


RIDGE = distance_to(0)
SCALAR = PenaltyControl(distance_to(2), [RIDGE], distance_to(1), [0], step=0.1, steps=20)
ONES = np.ones((20, 1))


def test_the_uncontrolled_descent():
    cost, gradient = SCALAR.cost_and_gradient(0 * ONES)
    found = SCALAR.path(0 * ONES)[-1, 0], cost, gradient[19, 0]
    assert found == pytest.approx((1.756847, 0.286408, 0.130922), abs=1e-6)


def test_a_varying_weight_beats_the_best_constant():
    best = SCALAR.optimise()
    assert best.converged
    assert best.cost == pytest.approx(0.004131, abs=1e-6)
    assert best.path[-1, 0] == pytest.approx(1.01505, abs=1e-5)
    constant = minimize_scalar(lambda u: SCALAR.cost_and_gradient(u * ONES)[0], bounds=(-5, 0))
    assert constant.x == pytest.approx(-0.9028, abs=1e-4)
    assert constant.fun == pytest.approx(0.008786, abs=1e-6)


def test_the_adjoint_agrees_with_finite_differences():
    penalties = [lambda x: x.cosh().sum(), lambda x: x.sum()]
    problem = PenaltyControl(lambda x: (x.prod() - 1) ** 2, penalties, RIDGE, [0.5, 1], 0.1, 4)
    u = -np.random.default_rng(0).random((4, 2))
    slopes = approx_fprime(u.ravel(), lambda v: problem.cost_and_gradient(v.reshape(4, 2))[0])
    assert problem.cost_and_gradient(u)[1].ravel() == pytest.approx(slopes, abs=1e-6)


def test_a_constant_weight_tends_to_ridge_regression():
    h, y = torch.tensor([[1.0, 2], [0, 1], [1, 0]]).double(), torch.tensor([1.0, 2, 3]).double()
    problem = PenaltyControl(lambda x: RIDGE(h @ x - y), [RIDGE], RIDGE, [0, 0], 0.1, 100)
    ridge = np.linalg.solve(h.T @ h + 2 * torch.eye(2), h.T @ y)
    assert problem.path(np.full((100, 1), -2))[-1] == pytest.approx(ridge)


@pytest.mark.parametrize(
    ("rounds", "coefficients"), [(1, [2]), (2, [1 / 3, 11 / 3]), (6, [0, 0, 1, 1, 5, 5])]
)
def test_rounds_take_the_mean_of_their_part(rounds, coefficients):
    assert per_round([0, -1, -5], rounds) == pytest.approx(coefficients)


def test_divergence_is_an_error():
    with pytest.raises(DivergedError, match="Shorten the step"):
        SCALAR.cost_and_gradient(-1e30 * ONES)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: PenaltyControl(RIDGE, [RIDGE], RIDGE, [0], 0.1, 2), "held-out"),
        (lambda: PenaltyControl(RIDGE, [], distance_to(1), [0], 0.1, 2), "penalties"),
        (lambda: SCALAR.optimise((0, -5)), "bounds"),
        (lambda: SCALAR.path(np.zeros(20)), "shape"),
        (lambda: per_round([-1, 0.5], 3), "rewards"),
        (lambda: per_round([-1], 0), "rounds"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
