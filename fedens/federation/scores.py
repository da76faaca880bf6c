"""Scores of a model's outputs, from sums that clients can add up."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedens.data.rows import Task
from fedens.message import Arrays
from fedens.training.losses import row_losses

# Clients share no single row's score, so the federation's AUROC comes from histograms of log-odds.
BINS = 4096
_LOG_ODDS_LIMIT = 16.0


def basic_sums(task: Task, outputs: Tensor, y: Tensor) -> Arrays:
    losses = row_losses(task, outputs, y).double()
    sums = {"rows": losses.new_tensor(len(y)), "loss": losses.sum()}
    if task.kind == "classification":
        sums["hits"] = (outputs.argmax(dim=1) == y).sum().double()
    return sums


def class_sums(logits: Tensor, y: Tensor, min_count: int = 0) -> Arrays:
    """For each class: its rows, the rows predicted as it, and the rows that are both.

    A class with fewer than `min_count` rows is left out.
    """
    predicted = logits.argmax(dim=1)
    groups = {"support": y, "predicted": predicted, "class_hits": y[predicted == y]}
    sums = {
        name: rows.bincount(minlength=logits.shape[1]).double() for name, rows in groups.items()
    }
    return {name: counts * (sums["support"] >= min_count) for name, counts in sums.items()}


def score_histograms(logits: Tensor, y: Tensor) -> Arrays:
    """(2, classes, bins): each class's log-odds, counted over other classes' rows and its own."""
    classes = torch.arange(logits.shape[1], device=y.device)
    fraction = (_log_odds(logits) / (2 * _LOG_ODDS_LIMIT) + 0.5).clamp(0, 1)
    cells = ((y[:, None] == classes) * len(classes) + classes) * BINS + (
        fraction * (BINS - 1)
    ).long()
    counts = cells.flatten().bincount(minlength=2 * len(classes) * BINS)
    return {"histograms": counts.view(2, -1, BINS).double()}


def scores(sums: Arrays) -> dict[str, Any]:
    """Every score that `sums` allow, None where it is undefined."""
    found: dict[str, Any] = {"loss": float(sums["loss"] / sums["rows"])}
    if "hits" in sums:
        found["accuracy"] = float(sums["hits"] / sums["rows"])
    if "support" in sums:
        support, predicted, hits = (
            sums[n].numpy(force=True) for n in ("support", "predicted", "class_hits")
        )
        present, named = support > 0, support + predicted > 0
        recalls = hits[present] / support[present]
        f1_scores = 2 * hits[named] / (support + predicted)[named]
        # What was withheld is the rare classes, and without those both means would flatter.
        rows = float(sums["rows"])
        found["balanced_accuracy"] = _mean(recalls) if support.sum() == rows else None
        found["macro_f1"] = _mean(f1_scores) if predicted.sum() == support.sum() == rows else None
        histograms = sums.get("histograms", torch.zeros(2, 0, 0)).numpy(force=True)
        found["auroc"] = _macro_auroc(zip(*histograms, strict=True))
    return found


def exact_scores(task: Task, outputs: Tensor, y: Tensor, min_count: int = 0) -> dict[str, Any]:
    """Every score, for rows that lie in one place."""
    sums = basic_sums(task, outputs, y)
    if task.kind != "classification":
        return {"rows": len(y), **scores(sums)}
    sums |= class_sums(outputs, y, min_count)
    log_odds, labels = _log_odds(outputs).numpy(force=True), y.numpy(force=True)
    histograms, is_whole = [], sums["support"].sum() == len(y)
    for label in np.flatnonzero(sums["support"].numpy(force=True)) if is_whole else ():
        values, ranks = np.unique(log_odds[:, label], return_inverse=True)
        cells = ranks + len(values) * (labels == label)
        histograms.append(np.bincount(cells, minlength=2 * len(values)).reshape(2, -1))
    return {"rows": len(y), **scores(sums), "auroc": _macro_auroc(histograms)}


def _log_odds(logits: Tensor) -> Tensor:
    return logits.double().softmax(dim=1).logit(eps=1e-15)


def _macro_auroc(histograms: Iterable[Any]) -> float | None:
    """The mean over classes of P(own row's score > other row's), ties counting half."""
    areas = [
        own @ (other.cumsum() - other / 2) / (own.sum() * other.sum())
        for other, own in histograms
        if own.any() and other.any()
    ]
    return _mean(np.array(areas))


def _mean(values: NDArray[np.float64]) -> float | None:
    return float(values.mean()) if len(values) else None
