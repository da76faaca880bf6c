"""Two mixed classes part under a control that is written down, not trained."""

import numpy as np
from canvas import draw, panels

from fedens.control.construction import classify, switches
from fedens.control.flows import follow
from fedens.randomness import keyed_generator


def make(full):
    smaller, larger = (30, 50) if full else (12, 18)
    points = keyed_generator(0, "mixed classes").random((smaller + larger, 2))
    labels = np.repeat([1, 0], [smaller, larger])
    model = classify(points, labels)
    path = follow(model.flow, points)[1]
    layers = switches(model) + 1
    # Three layers make one push; in between, the points are flung far out and back.
    pushes = path[::3]
    figure, axes = panels(1, 4, size=(2.7, 2.9), sharex=True)
    shown = np.linspace(0, len(pushes) - 1, 4).round().astype(int)
    for panel, before, now in zip(axes, [0, *shown[:-1]], shown, strict=True):
        panel.plot(*pushes[before : now + 1].transpose(2, 0, 1), color="0.7", lw=1, zorder=0)
        panel.scatter(*pushes[now].T, c=np.where(labels, "C1", "C0"), s=18)
        panel.axvline(-model.head.bias[1].item(), color="black", ls="--", lw=1)
        panel.set(xlabel="x₁", title=f"After {3 * now} of {layers} layers")
    axes[0].set_ylabel("x₂")
    return figure


draw(make)
