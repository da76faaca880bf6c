"""Scoring a model on the rows that a worker's clients hold out."""

import numpy as np
import torch
from torch import Tensor

from fedens.data.rows import Indices
from fedens.federation.learner import Learner
from fedens.federation.scores import basic_sums, class_sums, exact_scores, score_histograms
from fedens.federation.threads import Threads
from fedens.federation.workers.site import Site
from fedens.message import Arrays, Message, nest
from fedens.models.tableaus import TABLEAUS
from fedens.strategies.tally import Tally

_BLOCK_ROWS = 1024


def predict(
    learner: Learner, threads: Threads, x: Tensor, params: Tensor, buffers: Tensor
) -> Tensor:
    blocks = x.split(_BLOCK_ROWS)
    return torch.cat(
        list(threads.map(lambda x: learner.trainer.predict(x, params, buffers), blocks))
    )


def evaluate_clients(site: Site, call: Message) -> Message:
    """Sums for each split that `call` names and, on request, each client's own scores."""
    task, min_count = site.learner.task, site.experiment.data.min_count or 0
    sums: Arrays = {}
    per_client = {}
    for split in call.info["splits"]:
        sizes = site.sizes(split)
        positions = np.flatnonzero(sizes)
        if not len(positions):
            continue
        outputs, y = _outputs(site, split, positions, call.arrays)
        sums |= nest(split, basic_sums(task, outputs, y))
        lengths = sizes[positions].tolist() if call.info["detailed"] else []
        if call.info["detailed"] and task.kind == "classification":
            sums |= nest(split, _detailed_sums(outputs, y, lengths, min_count))
        if call.info["per_client"]:
            clients = zip(
                site.ids[positions], outputs.split(lengths), y.split(lengths), strict=True
            )
            per_client[split] = [
                [int(client), exact_scores(task, own, labels, min_count)]
                for client, own, labels in clients
            ]
    return Message(sums, {"per_client": per_client})


def _outputs(site: Site, split: str, positions: Indices, sent: Arrays) -> tuple[Tensor, Tensor]:
    learner, rows, buffers = site.learner, site.splits[split], sent["buffers"]
    x, y = rows.x, rows.y
    if rows.sizes(positions).sum() < len(y):
        spoken_for = torch.from_numpy(np.repeat(site.sizes(split) > 0, np.diff(rows.offsets)))
        x, y = x[spoken_for], y[spoken_for]
    # An adaptive solver shares its steps over a batch, which would couple the clients.
    if not learner.is_personal and site.experiment.model.solver in TABLEAUS:
        return predict(learner, site.threads, x, sent["model"], buffers), y

    def predict_each(block: Indices) -> Tensor:
        spans = map(slice, rows.offsets[block].tolist(), rows.offsets[block + 1].tolist())
        models = zip(spans, own_models(site, block, sent), strict=True)
        return torch.cat([learner.trainer.predict(rows.x[s], own, buffers) for s, own in models])

    count = max(-(-len(positions) // site.cohort_limit), min(site.threads.count, len(positions)))
    return torch.cat(list(site.threads.map(predict_each, np.array_split(positions, count)))), y


def own_models(site: Site, positions: Indices, sent: Arrays) -> Tensor:
    """(clients, size): the model of each client's cluster, its personal one, or the global one."""
    model = sent["model"]
    if "cluster" in sent:
        # Cluster −1 is that of the clients that have joined none.
        return torch.cat([sent["cluster_models"], model[None]])[
            sent["cluster"][site.ids[positions]]
        ]
    personal = None
    if site.learner.is_personal:
        rule = site.learner.controller.client_rule
        personal = rule.personal_models(model, site.store.read(positions))
    return model.expand(len(positions), -1) if personal is None else personal


def _detailed_sums(logits: Tensor, y: Tensor, lengths: list[int], min_count: int) -> Arrays:
    if min_count <= 1:
        return class_sums(logits, y) | score_histograms(logits, y)
    # A bin of a histogram rests on single rows, so those are withheld.
    clients = zip(logits.split(lengths), y.split(lengths), strict=True)
    return Tally.merge(Tally(class_sums(own, labels, min_count)) for own, labels in clients).sums
