"""Tokens gather at their leaders under hardmax attention, and so do clients' updates."""

import numpy as np
from canvas import draw, panels
from sklearn.decomposition import PCA

from fedens.control.hardmax import attend, cluster, group_updates
from fedens.randomness import keyed_generator


def make(full):
    rng = keyed_generator(0, "tokens")
    path = [rng.normal(size=(600 if full else 60, 2))]
    found = cluster(path[0])
    for _ in range(found.steps):
        path.append(attend(path[-1]))
    figure, (left, right) = panels(1, 2, size=(4.2, 3.8))
    left.plot(*np.transpose(path, (2, 0, 1)), color="0.85", lw=0.7, zorder=0)
    left.scatter(*path[0].T, c=found.labels, cmap="tab10", vmin=0, vmax=9, s=14)
    left.plot(*found.tokens[found.leaders].T, "k*", ms=14, mfc="none", label="leaders")
    left.set(
        title=f"{len(path[0])} tokens, {found.labels.max() + 1} clusters", xlabel="z₁", ylabel="z₂"
    )
    left.legend()

    centres = rng.normal(size=(3, 1000))
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    updates = centres.repeat(10, axis=0) + 0.03 * rng.normal(size=(30, 1000))
    groups, raw = group_updates(updates), cluster(updates).labels
    right.scatter(*PCA(2, random_state=0).fit_transform(updates).T, c=groups, cmap="tab10", vmax=9)
    title = f"30 updates: {groups.max() + 1} groups after PCA, {raw.max() + 1} without"
    right.set(title=title, xlabel="component 1", ylabel="component 2")
    return figure


draw(make)
