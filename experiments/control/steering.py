"""One control steers 101 linear systems to a profile, if their rates differ."""

import numpy as np
from canvas import draw, panels
from curve_error import curve

from fedens.control.ensemble import LinearEnsemble


def make(full):
    beta = np.linspace(-1, 1, 1001 if full else 101)
    figure, (left, right) = panels(1, 2)
    left.plot(beta, curve(beta), color="0.8", lw=6, label="target")
    for name, rates in (("β", beta), ("β²", beta**2)):
        ensemble = LinearEnsemble(rates)
        left.plot(beta, ensemble.steer(curve(beta)).reached, label=f"rates {name}")
        trade = [(found.peak, found.residual) for found in ensemble.reachability(curve(beta))]
        right.loglog(*np.transpose(trade), ".-", label=f"rates {name}")
    left.set(xlabel="member β", ylabel="x(T)", title="Reached at rank 10")
    right.set(xlabel="max|u|", ylabel="RMS residual", title="The price of accuracy, rank by rank")
    left.legend()
    right.legend()
    return figure


draw(make)
