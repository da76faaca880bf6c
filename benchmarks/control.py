"""CPU time of each function of fedens.control, at its example's size and at ten times that.

Prints a Markdown table, and exits with status 1 if a time grows by more than SLACK times what
its algorithm needs. Fits run for a few epochs only, since each epoch costs the same.
"""

import argparse
import time
import timeit
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.timing import print_header, print_row
from fedens.control import hardmax, sparse, sparse_sgd, systems, tracking, transport
from fedens.control.brackets import bracket_ranks, nelson_car
from fedens.control.construction import classify, interpolate
from fedens.control.effort_game import EffortGame
from fedens.control.ensemble import LinearEnsemble, euler_scheme
from fedens.control.fitting import Training
from fedens.control.flows import follow, make_flow
from fedens.control.gradient_flow import LeastSquaresFlow, early_stop, gradient_flow, stability
from fedens.control.penalty import PenaltyControl, per_round
from fedens.control.turnpike import fit_turnpike, linear_turnpike
from fedens.randomness import keyed_generator

SLACK = 3  # for caches and noise; one power too many would cost a factor of 10
SHORT, BATCHED = Training(epochs=3), Training(epochs=1, batch_size=256)
SANODE = make_flow(2, 100, timed=True, horizon=5, solver="euler", steps=100)
LAYERED = make_flow(2, 16, layers=4, activation="tanh", steps=12)
GRID = sparse.neuron_grid(1, 65)


def normal(*shape):
    return keyed_generator(0, "benchmark").normal(size=shape)


def line(n):
    return np.linspace(-1, 1, n)


def bowl(centre):
    return lambda theta: (theta - centre).square().sum() / 2


def least_squares(rows):
    return LeastSquaresFlow(np.vander(line(rows), 5), normal(rows))


def penalty_problem(steps):
    return PenaltyControl(bowl(2), [bowl(0)], bowl(1), [0], 2 / steps, steps)


def car_with_idle_states(q, u):
    return torch.cat([nelson_car(q, u), 0 * q[4:]])


def game(clients):
    return EffortGame(1.5 + line(clients) / 2, 1, 20)


def noisy_curve(n):
    return line(n)[:, None], np.sin(3 * line(n)) + 0.15 * normal(n)


def on_grid(fit, *arguments):
    return lambda n: partial(
        fit, *noisy_curve(20), *arguments, sparse.neuron_grid(1, round(n**0.5))
    )


def on_points(function, flow, *arguments):
    return lambda n: partial(function, flow, normal(n, 2), *arguments)


def on_pairs(fit):
    return lambda n: partial(fit, LAYERED, *normal(2, n, 2), SHORT)


def on_paths(fit, training):
    return lambda n: partial(fit, SANODE, normal(101, n, 2), training)


def scheme(n):
    return partial(euler_scheme, lambda x, a, u: a * x + u, line(n), line(n), line(100), line(101))


def wide(n):
    return sparse.ShallowNetwork(normal(n), normal(n, 3))


# (function, what grows, the example's size, the power of it that the algorithm needs, n ↦ call)
CASES = [
    ("euler_scheme", "members", 101, 1, scheme),
    ("LinearEnsemble.steer", "members", 101, 1, lambda n: lambda: LinearEnsemble(line(n)).steer(1)),
    ("reachability", "members", 101, 1, lambda n: partial(LinearEnsemble(line(n)).reachability, 1)),
    ("LeastSquaresFlow", "rows", 20, 1, lambda n: lambda: least_squares(n)(np.arange(100))),
    ("descend", "steps", 10_000, 1, lambda n: partial(least_squares(20).descend, 0.01, n)),
    ("early_stop", "rows", 20, 1, lambda n: partial(early_stop, f := least_squares(n), f.loss)),
    ("gradient_flow", "parameters", 5, 1, lambda n: partial(gradient_flow, bowl(1), line(n), 10)),
    ("stability", "parameters", 5, 3, lambda n: partial(stability, bowl(1), np.ones(n))),
    ("PenaltyControl.optimise", "steps", 20, 1, lambda n: penalty_problem(n).optimise),
    ("per_round", "rounds", 50, 1, lambda n: partial(per_round, -np.ones(20), n)),
    (
        "bracket_ranks",
        "states",
        4,
        1,
        lambda n: partial(bracket_ranks, car_with_idle_states, line(n), 2, 3),
    ),
    ("trajectories", "starts", 441, 1, on_points(systems.trajectories, systems.duffing, line(101))),
    ("doswell_front", "points", 22_500, 1, lambda n: partial(systems.doswell_front, normal(n, 2))),
    ("fit_trajectories", "trajectories", 220, 1, on_paths(tracking.fit_trajectories, SHORT)),
    ("fit_velocities", "trajectories", 220, 1, on_paths(tracking.fit_velocities, BATCHED)),
    ("fit_endpoints", "points", 16, 1, on_pairs(tracking.fit_endpoints)),
    ("fit_turnpike", "points", 16, 1, on_pairs(fit_turnpike)),
    ("follow", "time", 7, 1, lambda n: partial(follow, SANODE, normal(220, 2), n)),
    (
        "linear_turnpike",
        "time",
        5,
        1,
        lambda n: partial(linear_turnpike, [[0]], [[1]], [1], [0, n]),
    ),
    ("interpolate", "points", 20, 2, lambda n: partial(interpolate, *normal(2, n, 5), 3)),
    ("classify", "points", 80, 2, lambda n: partial(classify, normal(n, 5), np.arange(n) % 3 == 0)),
    (
        "neuron_flow",
        "points",
        2000,
        1,
        lambda n: partial(transport.neuron_flow, normal(n, 2), [1, 1], [1, 0], 0, 1),
    ),
    ("push", "points", 2000, 1, on_points(transport.push, LAYERED)),
    ("pull", "points", 2000, 1, on_points(transport.pull, LAYERED)),
    ("density", "points", 2000, 1, on_points(transport.density, LAYERED, lambda x: x[:, 0])),
    ("log_density", "points", 2000, 1, on_points(transport.log_density, LAYERED)),
    ("sample", "points", 500, 1, lambda n: partial(transport.sample, LAYERED, n)),
    ("fit_density", "points", 2000, 1, on_points(transport.fit_density, LAYERED, BATCHED)),
    (
        "move_atoms",
        "atoms",
        20,
        3,
        lambda n: partial(transport.move_atoms, normal(n, 2), 1, normal(2, n).T, 1),
    ),
    ("fit_exact", "neurons", 65**2, 1, on_grid(sparse.fit_exact)),
    ("fit_within", "neurons", 65**2, 1, on_grid(sparse.fit_within, 0.2)),
    ("fit_regularised", "neurons", 65**2, 1, on_grid(sparse.fit_regularised, 300)),
    (
        "fit_regularised",
        "samples",
        20,
        2,
        lambda n: partial(sparse.fit_regularised, *noisy_curve(n), 300, GRID),
    ),
    (
        "sparse_sgd.train",
        "neurons",
        200,
        1,
        lambda n: partial(sparse_sgd.train, *noisy_curve(20), n, 300, SHORT),
    ),
    ("sparsify", "neurons", 200, 1, lambda n: partial(sparse.sparsify, wide(n), normal(20, 2))),
    ("sparsify", "samples", 20, 2, lambda n: partial(sparse.sparsify, wide(2000), normal(n, 2))),
    ("attend", "tokens", 60, 2, lambda n: partial(hardmax.attend, normal(n, 2))),
    ("cluster", "tokens", 60, 2, lambda n: partial(hardmax.cluster, normal(n, 2))),
    ("group_updates", "clients", 30, 2, lambda n: partial(hardmax.group_updates, normal(n, 1000))),
    (
        "group_updates",
        "parameters",
        1000,
        1,
        lambda n: partial(hardmax.group_updates, normal(30, n)),
    ),
    ("equilibrium", "clients", 100, 1, lambda n: partial(game(n).equilibrium, 2.8)),
    ("critical_reward", "clients", 100, 1, lambda n: game(n).critical_reward),
]


def seconds(call):
    """The least of three runs, so that imports and cold caches do not count."""
    return min(timeit.repeat(call, timer=time.process_time, number=1, repeat=3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="functions whose name contains this")
    only = parser.parse_args().only
    print_header("function", "grows", "size", "ms", "ms at 10×", "ratio", "needed")
    too_fast = []
    for name, grows, size, power, prepare in CASES:
        if only in name:
            small, large = seconds(prepare(size)), seconds(prepare(10 * size))
            times = f"{1e3 * small:.2f}", f"{1e3 * large:.2f}", f"{large / small:.1f}"
            print_row(f"`{name}`", grows, size, *times, 10**power)
            if large / small > SLACK * 10**power:
                too_fast.append(name)
    if too_fast:
        raise SystemExit(f"Grew faster than needed: {', '.join(too_fast)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main()
