"""A worker's share of a round: run the client rule on cohorts, and sum what they return."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from fedens.data.rows import Indices
from fedens.federation.threads import split_into_cohorts
from fedens.federation.workers.site import Site
from fedens.message import Arrays, Message, unnest
from fedens.randomness import keyed_bits, mix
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
    tallies = site.threads.map(partial(_train_cohort, site, call, positions), cohorts)
    try:
        return Message(Tally.merge(tallies).to_arrays())
    except _ClientFailedError as failure:
        client, cause = failure.args
        return Message(info={"failure": {"client": int(client), "cause": cause}})


def _train_cohort(site: Site, call: Message, positions: Indices, members: Indices) -> Tally:
    """`members` index the call's list of clients, as do the rows under "own/" and "terms/"."""
    positions, controller = positions[members], site.learner.controller
    own, terms = (_rows_of(call, group, members) for group in ("own", "terms"))
    cohort = _cohort(site, call, positions, terms)
    try:
        update, uploads = controller.respond(
            cohort, unnest("broadcast", call.arrays) | own, site.store.read(positions)
        )
    except SolverError as error:
        raise _ClientFailedError(cohort.ids[error.member], error.cause) from error
    site.store.write(positions, update.state)

    meter, counts = cohort.meter, _counts(site, cohort, update, uploads)
    weights = torch.from_numpy(controller.weights(cohort.sizes)).to(update.delta.device)
    loss, buffers = meter.loss / cohort.tensor(np.maximum(meter.steps, 1)), meter.buffers
    if "discount" in terms:
        update = replace(update, delta=update.delta * terms["discount"].float()[:, None])
    if controller.reducer.is_robust:
        broken = ~(update.delta.norm(dim=1) + loss + buffers.sum(dim=1)).isfinite()
        counts["rejected"] = int(broken.sum())
        if counts["rejected"]:
            delta, weights, loss, buffers = (
                rows.index_fill(0, broken.nonzero()[:, 0], 0)
                for rows in (update.delta, weights, loss, buffers)
            )
            update = replace(update, delta=delta)

    tally = controller.summarise(update, weights, cohort.ids)
    if not tally.sums["square_norm"].isfinite():
        worst = update.delta.norm(dim=1).nan_to_num(torch.inf).argmax()
        raise _ClientFailedError(cohort.ids[int(worst)], "its update is not finite")
    sums = {
        "loss": weighted_sum(weights, loss),
        "buffers": weighted_sum(weights, buffers),
        **{name: weights.new_tensor(count) for name, count in counts.items()},
    }
    return Tally(tally.sums | sums, tally.rows)


def _rows_of(call: Message, group: str, members: Indices) -> Arrays:
    return {
        name: rows.index_select(0, torch.from_numpy(members).to(rows.device))
        for name, rows in unnest(group, call.arrays).items()
    }


def _cohort(site: Site, call: Message, positions: Indices, terms: Arrays) -> Cohort:
    experiment, rows, ids = site.experiment, site.splits["train"], site.ids[positions]
    round_index, sizes = call.info["round_index"], rows.sizes(positions)
    epoch_steps = steps_per_epoch(sizes, experiment.local.batch_size)
    numbers = {name: values.numpy(force=True) for name, values in terms.items()}
    keys = keyed_bits(experiment.seed, "train", round_index, ids)
    if visit := call.info.get("visit"):
        keys = mix(keys ^ np.uint64(visit))
    return Cohort(
        ids=ids,
        sizes=sizes,
        round_index=round_index,
        lr=call.info["lr"],
        steps=numbers.get("epochs", experiment.local.epochs) * epoch_steps,
        steps_per_epoch=epoch_steps,
        weight_decay=call.info["weight_decay"],
        solver_steps=numbers.get("solver_steps"),
        task=site.learner.task,
        trainer=site.learner.trainer,
        members=Members(rows, positions, keys),
        buffers=call.arrays["buffers"],
    )


def _counts(site: Site, cohort: Cohort, update: ClientUpdate, uploads: int) -> dict[str, int]:
    controller, meter = site.learner.controller, cohort.meter
    reports = (rows for name, rows in update.report.items() if name not in controller.vectors)
    whole = sum(rows.nbytes for rows in (meter.buffers, *reports, *update.rows.values()))
    counts = {
        "bytes_up": uploads * controller.vector_bytes() + whole,
        "nfe": meter.nfe.sum(),
        "batches": (meter.steps + meter.checks).sum(),
    }
    return counts | {"uploads": uploads} if site.experiment.trigger else counts
