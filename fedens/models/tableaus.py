"""Butcher tableaus of torchdiffeq's fixed-grid solvers, for the trainers that batch clients."""

from typing import NamedTuple


class Tableau(NamedTuple):
    """kᵢ = f(t + cᵢh, x + hΣⱼaᵢⱼkⱼ), and a step gives x + hΣᵢbᵢkᵢ."""

    a: tuple[tuple[float, ...], ...]  # row i has i entries
    b: tuple[float, ...]
    c: tuple[float, ...]


TABLEAUS = {
    "euler": Tableau(((),), (1.0,), (0.0,)),
    "midpoint": Tableau(((), (1 / 2,)), (0.0, 1.0), (0.0, 1 / 2)),
    "heun2": Tableau(((), (1.0,)), (1 / 2, 1 / 2), (0.0, 1.0)),
    "heun3": Tableau(((), (1 / 3,), (0.0, 2 / 3)), (1 / 4, 0.0, 3 / 4), (0.0, 1 / 3, 2 / 3)),
    # torchdiffeq's rk4 is Kutta's 3/8 rule, not the classical method.
    "rk4": Tableau(
        ((), (1 / 3,), (-1 / 3, 1.0), (1.0, -1.0, 1.0)),
        (1 / 8, 3 / 8, 3 / 8, 1 / 8),
        (0.0, 1 / 3, 2 / 3, 1.0),
    ),
}
