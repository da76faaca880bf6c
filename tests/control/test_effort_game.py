import numpy as np
import pytest
import torch

from fedens.control.effort_game import EffortGame
from fedens.errors import InputError


def even_game(clients):
    return EffortGame(1 + (np.arange(clients) + 0.5) / clients, 1, 20)


@pytest.mark.parametrize(
    ("clients", "critical"), [(100, 2.855672), (1000, 2.882390), (10**6, 2.885387)]
)
def test_critical_reward_tends_to_two_over_log_two(clients, critical):
    assert even_game(clients).critical_reward() == pytest.approx(critical, abs=1e-6)


@pytest.mark.parametrize(("reward", "mean"), [(1.9, 1), (2.8, 1.2050), (2.9, 15.8056), (4, 20)])
def test_mean_effort_jumps_at_the_critical_reward(reward, mean):
    found = even_game(100).equilibrium(reward)
    assert found.converged
    assert found.mean == pytest.approx(mean, abs=1e-4)


@pytest.mark.parametrize("reward", [0, 2.0, 2.4, 30])
def test_no_client_gains_by_deviating_and_the_potential_tracks_its_payoff(reward):
    rng = np.random.default_rng(0)
    game = EffortGame(torch.tensor(rng.uniform(1, 2, 6)), 1, 9, rng.integers(10, 99, 6))
    efforts = game.equilibrium(reward).efforts
    for client in range(6):
        for effort in np.linspace(1, 9, 17):
            other = np.where(np.arange(6) == client, effort, efforts)
            gain = (game.payoffs(other, reward) - game.payoffs(efforts, reward))[client]
            rise = game.potential(other, reward) - game.potential(efforts, reward)
            assert gain <= 1e-9
            assert rise == pytest.approx(game.shares[client] * gain, abs=1e-9)


def test_a_lone_client_jumps_when_the_reward_meets_its_cost():
    game = EffortGame([0.3], 1, 5)
    assert game.critical_reward() == pytest.approx(0.3)
    assert [game.equilibrium(reward).mean for reward in (0.29, 0.3)] == [1, 5]


def test_running_out_of_sweeps_is_reported():
    assert not even_game(100).equilibrium(2.9, max_sweeps=3).converged


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: EffortGame([1, 0], 1, 2), r"costs\[1\] is 0"),
        (lambda: EffortGame([1, 1], 0, 2), "lowest"),
        (lambda: EffortGame([1, 1], [1, 3], 2), "Client 1"),
        (lambda: EffortGame([1, 1], 1, 2, [1, -1]), "shares"),
        (lambda: EffortGame([1, 1], 1, [2, 2, 2]), "shape"),
        (lambda: EffortGame([1, np.nan], 1, 2), "NaN"),
        (lambda: EffortGame(["a"], 1, 2), "real numbers"),
        (lambda: EffortGame([], 1, 2), "empty"),
        (lambda: even_game(2).equilibrium(-1), "reward"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
