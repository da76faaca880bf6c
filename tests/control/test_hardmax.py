import numpy as np
import pytest
import torch

from fedens.control.hardmax import attend, cluster, group_updates
from fedens.errors import InputError

CORNERS = [(1, 1), (1, -1), (-1, 1), (-1, -1)]


@pytest.mark.parametrize("alpha", [0.3, 1.0])
def test_a_tied_token_approaches_the_face_geometrically(alpha):
    tokens = [*CORNERS, (0.5, 0)]
    for k in range(1, 6):
        tokens = attend(tokens, alpha)
        assert tokens == pytest.approx(np.array([*CORNERS, (1 - 0.5 / (1 + alpha) ** k, 0)]))


def test_ties_survive_rotation():
    for angle in np.radians(np.arange(90)):
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        found = cluster(np.array([*CORNERS, (0.5, 0)]) @ turn)
        assert found.converged
        assert found.tokens == pytest.approx(np.array([*CORNERS, (1, 0)]) @ turn, abs=1e-9)
        assert found.leaders.tolist() == [True] * 4 + [False]


def test_a_token_just_off_the_tie_joins_a_corner():
    assert cluster([*CORNERS, (0.5, 1e-6)]).labels.tolist() == [0, 1, 2, 3, 0]


def test_on_a_line_tokens_join_the_end_of_their_sign():
    found = cluster(torch.tensor([[-1], [-0.5], [0.2], [3]], requires_grad=True))
    assert found.tokens.ravel() == pytest.approx([-1, -1, 3, 3])


def test_many_tokens_follow_the_formula():
    z = np.random.default_rng(0).normal(size=(700, 3))
    goal = (z @ z.T).argmax(axis=1)
    assert attend(z) == pytest.approx((z + z[goal]) / 2)
    assert (cluster(z, max_steps=1).leaders == (goal == np.arange(700))).all()
    assert not cluster(z, max_steps=1).converged


def test_updates_group_only_after_centring_and_pca():
    truth, found = np.repeat(np.arange(3), 10), []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        centres = rng.normal(size=(3, 1000))
        centres /= np.linalg.norm(centres, axis=1, keepdims=True)
        updates = centres[truth] + 0.03 * rng.normal(size=(30, 1000))
        assert len(set(cluster(updates).labels)) == 30
        groups = group_updates(updates + 5)
        assert len(set(zip(groups, truth, strict=True))) == len(set(groups))
        found.append(len(set(groups)))
    assert max(found) <= 4
    assert found.count(3) >= 14


@pytest.mark.parametrize(
    ("updates", "groups"),
    [
        ([[0.1, 2]], [0]),
        ([[0.1, 2]] * 3, [0, 0, 0]),
        ([[1], [2]], [0, 1]),
        ([[1, 1], [2, 2], [3, 3]], [0, 2, 1]),
    ],
)
def test_degenerate_cohorts_are_grouped(updates, groups):
    assert group_updates(updates).tolist() == groups


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(([[1, 0], [0, 0]],), "Token 1 is zero"), ((CORNERS, 0), "alpha"), (([1, 2],), "shape")],
)
def test_bad_input_names_its_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        cluster(*arguments)
