import numpy as np
import pytest
import torch
from scipy.stats import norm

from fedens.control import sampling_bound, transport
from fedens.control.construction import replay
from fedens.control.fitting import Training
from fedens.control.flows import make_flow
from fedens.errors import InputError

POINTS = np.random.default_rng(0).normal(size=(6, 2))


def test_one_neuron_has_an_exact_flow_and_inverse():
    neuron = (1, -1), (1, 0.5), -1
    moved, log_det = transport.neuron_flow([(1, 2), (0, 0)], *neuron, time=1)
    assert moved == pytest.approx(np.array([(2.297443, 0.702557), (0, 0)]), abs=1e-6)
    assert log_det == pytest.approx([0.5, 0])
    assert transport.neuron_flow(moved, *neuron, time=-1).points == pytest.approx(
        np.array([(1, 2), (0, 0)])
    )
    assert transport.neuron_flow([(1, 2)], (0, 1), (1, 0), 1, time=3).points.tolist() == [[1, 8]]


def test_a_neuron_stretches_only_its_own_side():
    flow = make_flow(1, 1, horizon=np.log(2)).double()
    one = torch.ones(1, 1)
    flow.pieces[0].load_state_dict({"inner": one, "outer": one, "bias": torch.zeros(1)})
    expected = pytest.approx([0.120985, norm.pdf(-1)], abs=1e-6)
    assert np.exp(transport.log_density(flow, [[2], [-1]])) == expected
    assert transport.density(flow, [[2], [-1]], lambda x: norm.pdf(x[:, 0])) == expected


@pytest.mark.parametrize(
    ("width", "activation", "timed", "tolerance"),
    [
        (1, "relu", False, 1e-7),
        (4, "relu", True, 1e-2),
        (4, "tanh", True, 1e-7),
        (1, "sigmoid", False, 1e-7),
    ],
)
def test_log_det_is_that_of_the_flows_jacobian(width, activation, timed, tolerance):
    flow = make_flow(2, width, layers=3, activation=activation, timed=timed, steps=45).double()
    x = torch.tensor(POINTS)
    jacobians = torch.autograd.functional.jacobian(lambda z: flow(z).sum(0), x).transpose(0, 1)
    moved, log_det = transport.push(flow, x)
    assert moved == pytest.approx(flow(x).detach().numpy(), abs=1e-7)
    assert log_det == pytest.approx(jacobians.logdet().numpy(), abs=tolerance)
    for time in (0.5, 1.5):
        there = transport.push(flow, x, time)
        back = transport.pull(flow, there.points, time)
        assert back.points == pytest.approx(POINTS, abs=tolerance)
        assert back.log_det == pytest.approx(-there.log_det, abs=tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"width": 1, "layers": 8},
        {"width": 8, "activation": "tanh", "steps": 1},
        {"width": 16, "steps": 1},
    ],
)
def test_a_fitted_density_has_mass_one_and_matches_its_samples(options):
    rng = np.random.default_rng(0)
    seen, held_out = rng.choice([-1, 1], (2, 500, 1)) + 0.4 * rng.normal(size=(2, 500, 1))
    flow = make_flow(1, **options, horizon=2)
    flow = transport.fit_density(flow, seen, Training(epochs=150, lr=0.05)).model
    best_gaussian = norm.logpdf(held_out, held_out.mean(), held_out.std()).mean()
    assert transport.log_density(flow, held_out).mean() > best_gaussian + 0.1
    grid = np.linspace(-8, 8, 8001)
    below = np.cumsum(np.exp(transport.log_density(flow, grid[:, None]))) * 0.002
    assert below[-1] == pytest.approx(1, abs=0.01)
    drawn = np.sort(transport.sample(flow, 20_000)[:, 0])
    assert below == pytest.approx(np.searchsorted(drawn, grid) / len(drawn), abs=0.02)


def test_atoms_go_to_the_nearest_of_equal_mass():
    points, targets = np.array([[(0, 0), (5, 0), (9, 0)], [(0, 1), (6, 1), (1, 1)]])
    moved = transport.move_atoms(points, [1, 1, 2], targets, [2, 1, 1])
    assert moved.partners.tolist() == [2, 1, 0]
    assert replay(moved.model, points) == pytest.approx(targets[::-1], abs=1e-9)


def test_the_sampling_bound_holds_and_is_inverted():
    assert sampling_bound.samples_needed(10, 0.1, 0.05) == 18000
    assert sampling_bound.histogram_risk(18000, 10, 0.1) == pytest.approx(0.05)
    assert sampling_bound.histogram_risk(1, 10, 0.1) == sampling_bound.cell_risk(1, 0.1) == 1
    assert sampling_bound.cell_risk(100, 0.1) == pytest.approx(0.25)
    assert sampling_bound.density_error(0.1, 0.2, 3, 0.5, 2) == pytest.approx(3.3)
    misses = np.abs(np.random.default_rng(0).multinomial(50, [0.5, 0.5], 5000) / 50 - 0.5)
    assert 0 < np.mean(misses[:, 0] >= 0.11) <= sampling_bound.cell_risk(50, 0.11)
    assert 0 < np.mean(misses.sum(axis=1) >= 0.22) <= sampling_bound.histogram_risk(50, 2, 0.22)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: transport.move_atoms(POINTS[:2], [1, 1], POINTS[2:3], 2), "merge"),
        (lambda: transport.move_atoms(POINTS[:2], [1, 3], POINTS[2:4], [2, 2]), "merge"),
        (lambda: transport.move_atoms(POINTS, 0, POINTS, 0), "least mass"),
        (lambda: transport.log_density(make_flow(3, 1), POINTS), "shape"),
        (lambda: sampling_bound.samples_needed(10, 0.1, 5), "probability"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
