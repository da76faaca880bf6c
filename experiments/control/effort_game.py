"""Clients' effort jumps when the reward passes a critical value."""

import numpy as np
from canvas import draw, panels

from fedens.control.effort_game import EffortGame
from fedens.randomness import keyed_generator


def make(full):
    clients = 1000 if full else 100
    rng = keyed_generator(0, "effort game")
    game = EffortGame(rng.uniform(1, 2, clients), 1, rng.uniform(20, 30, clients))
    rewards, critical = np.linspace(1.5, 4.5, 121), game.critical_reward()
    found = [game.equilibrium(reward) for reward in rewards]
    figure, axes = panels(1, 1, size=(6, 3.4))
    axes.plot(rewards, [each.mean if each.converged else np.nan for each in found], ".")
    axes.axvline(critical, color="black", ls="--", lw=1, label=f"λ* = {critical:.3f}")
    axes.set(xlabel="reward λ", ylabel="mean effort", title=f"The equilibrium of {clients} clients")
    axes.legend()
    return figure


draw(make)
