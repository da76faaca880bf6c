import numpy as np
import pytest
import torch

from fedens.control.brackets import bracket_ranks, control_fields, lie_bracket, nelson_car
from fedens.control.ensemble import LinearEnsemble, euler_scheme
from fedens.errors import DivergedError, InputError

BETA = np.linspace(-1, 1, 101)
TARGET = np.cos(1.15 * np.pi * BETA) + np.sin(1.15 * np.pi * BETA)


def linear(x, beta, u):
    return beta * x + u


@pytest.mark.parametrize(("rank", "residual", "peak"), [(4, 0.3575, 14.8), (10, 5.00e-4, 1.29e5)])
def test_distinct_rates_reach_the_target_at_a_price(rank, residual, peak):
    found = LinearEnsemble(BETA).steer(TARGET, rank=rank)
    assert found.residual == pytest.approx(residual, rel=1e-3)
    assert found.peak == pytest.approx(peak, rel=4e-3)


@pytest.mark.parametrize("rank", [6, 7, 8, 9, 10, 100])
def test_equal_rates_leave_the_odd_part(rank):
    assert LinearEnsemble(BETA**2).steer(TARGET, rank=rank).residual == pytest.approx(
        0.66465, abs=1e-5
    )


def test_each_rank_comes_nearer():
    residuals = [found.residual for found in LinearEnsemble(BETA).reachability(TARGET)]
    assert len(residuals) >= 10
    assert (np.diff(residuals) < 0).all()


def test_the_euler_scheme_converges_to_the_steered_profile_at_first_order():
    found = LinearEnsemble(BETA).steer(TARGET, start=BETA, rank=4)
    errors = []
    for each in (4, 8):
        times = np.linspace(0, 4, 100 * each + 1)
        end = euler_scheme(linear, BETA, BETA, found.control.repeat(each), times)[-1]
        errors.append(np.abs(end - found.reached).max())
    assert errors[0] / errors[1] == pytest.approx(2, abs=0.05)


def test_a_scheme_that_overflows_says_when():
    with pytest.raises(DivergedError, match="t = 1"):
        euler_scheme(lambda x, beta, u: x * np.inf, [0], [1], [0], [0, 1])


@pytest.mark.parametrize("state", np.random.default_rng(0).normal(size=(3, 4)))
def test_two_controls_steer_the_cars_four_states(state):
    q = torch.tensor(state)
    steer, drive = control_fields(nelson_car, 2)
    wriggle = lie_bracket(steer, drive)
    slide = lie_bracket(wriggle, drive)
    _, _, heading, wheel = state
    course = heading + wheel
    assert wriggle(q).numpy() == pytest.approx([-np.sin(course), np.cos(course), np.cos(wheel), 0])
    assert slide(q).numpy() == pytest.approx([-np.sin(heading), np.cos(heading), 0, 0])
    assert np.linalg.det([f(q).numpy() for f in (steer, drive, wriggle, slide)]) == pytest.approx(1)
    assert bracket_ranks(nelson_car, state, 2) == [2, 3, 4]


def test_rotations_never_leave_their_sphere():
    def rotate(q, u):
        return torch.linalg.cross(u, q)

    assert bracket_ranks(rotate, [1, 2, 3], 3, depth=3) == [2, 2, 2]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: bracket_ranks(lambda q, u: q + u, [0, 0], 2), "drift"),
        (lambda: bracket_ranks(lambda q, u: u**2, [0, 0], 2), "linear"),
        (lambda: bracket_ranks(lambda q, u: q * u.sum(), [1, 1], 200), "too many"),
        (lambda: LinearEnsemble(BETA).steer([1, 2]), "target has shape"),
        (lambda: LinearEnsemble(BETA).steer(TARGET, rank=0), "rank"),
        (lambda: LinearEnsemble([1000]), "grows"),
        (lambda: euler_scheme(linear, BETA, BETA, [0], [0, 1, 2]), "each of the 2 steps"),
        (lambda: euler_scheme(linear, BETA, BETA, [0], [1, 0]), "above the one before"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
