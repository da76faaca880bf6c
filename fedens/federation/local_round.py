"""A worker's share of a round: run the client rule on cohorts, and sum what they return."""

from functools import partial

import numpy as np
import torch

from fedens.data.rows import Indices
from fedens.errors import InputError
from fedens.federation.site import Site
from fedens.federation.threads import split_into_cohorts
from fedens.message import Message, unnest
from fedens.randomness import keyed_bits
from fedens.strategies.cohort import Cohort
from fedens.strategies.parts import ClientUpdate
from fedens.strategies.tally import Tally, weighted_sum
from fedens.training.batches import steps_per_epoch
from fedens.training.loop import SolverError
from fedens.training.plan import Members


class _ClientFailedError(Exception):
    """Carries a client's number and the cause out of a thread."""


def train_clients(site: Site, call: Message) -> Message:
    """Train the clients that `call` lists. A failure is a reply: only the server knows names."""
    positions = site.positions(call.arrays["client"])
    site.store.begin(call.info["tag"], positions)
    sizes = site.splits["train"].sizes(positions)
    cohorts = split_into_cohorts(sizes, site.cohort_limit, site.threads.count)
    tallies = site.threads.map(partial(_train_cohort, site, call), [positions[c] for c in cohorts])
    try:
        return Message(Tally.merge(tallies).to_arrays())
    except _ClientFailedError as failure:
        client, cause = failure.args
        return Message(info={"failure": {"client": int(client), "cause": cause}})


def _train_cohort(site: Site, call: Message, positions: Indices) -> Tally:
    cohort = _cohort(site, call, positions)
    controller, broadcast = site.learner.controller, unnest("broadcast", call.arrays)
    try:
        update = controller.client_rule.update(cohort, broadcast, site.store.read(positions))
    except SolverError as error:
        raise _ClientFailedError(cohort.ids[error.member], error.cause) from error
    _check_shapes(update, len(positions), len(site.learner.params))
    site.store.write(positions, update.state)

    weights = torch.from_numpy(controller.weights(cohort.sizes)).to(update.delta.device)
    tally = controller.summarise(update, weights, cohort.ids)
    if not tally.sums["square_norm"].isfinite():
        worst = update.delta.norm(dim=1).nan_to_num(torch.inf).argmax()
        raise _ClientFailedError(cohort.ids[int(worst)], "its update is not finite")

    meter = cohort.meter
    upload = sum(rows.nbytes for rows in (update.delta, meter.buffers, *update.report.values()))
    counts = {
        "bytes_up": upload,
        "nfe": meter.nfe.sum(),
        "batches": (meter.steps + meter.checks).sum(),
    }
    sums = {
        "loss": weighted_sum(weights, meter.loss / cohort.tensor(np.maximum(meter.steps, 1))),
        "buffers": weighted_sum(weights, meter.buffers),
        **{name: weights.new_tensor(count) for name, count in counts.items()},
    }
    return Tally(tally.sums | sums, tally.rows)


def _cohort(site: Site, call: Message, positions: Indices) -> Cohort:
    experiment, rows, ids = site.experiment, site.splits["train"], site.ids[positions]
    round_index, sizes = call.info["round_index"], rows.sizes(positions)
    epoch_steps = steps_per_epoch(sizes, experiment.local.batch_size)
    return Cohort(
        ids=ids,
        sizes=sizes,
        round_index=round_index,
        lr=call.info["lr"],
        steps=experiment.local.epochs * epoch_steps,
        steps_per_epoch=epoch_steps,
        weight_decay=call.info["weight_decay"],
        task=site.learner.task,
        trainer=site.learner.trainer,
        members=Members(rows, positions, keyed_bits(experiment.seed, "train", round_index, ids)),
        buffers=call.arrays["buffers"],
    )


def _check_shapes(update: ClientUpdate, clients: int, size: int) -> None:
    if not isinstance(update, ClientUpdate) or update.delta.shape != (clients, size):
        raise InputError(
            "A client rule's update must return a ClientUpdate whose delta has a row for each "
            f"client, here of shape {(clients, size)}."
        )
    for name, rows in update.report.items():
        if rows.shape[:1] != (clients,):
            raise InputError(f"The client rule's report {name!r} needs a row for each client.")
