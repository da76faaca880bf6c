"""Everything that a run needs to go on from a round."""

from dataclasses import dataclass, field
from typing import Any, Self

from safetensors import SafetensorError
from torch import Tensor

from fedens.errors import InputError
from fedens.federation.storage.folder import FORMAT_VERSION, RunFolder, check_format
from fedens.message import Arrays, Message, nest, unnest


@dataclass(frozen=True)
class Candidate:
    """An evaluated model, which may become the one that is saved."""

    round: int
    validation_loss: float | None
    params: Tensor
    buffers: Tensor
    missing_rows: int = 0  # validation rows at sites that were away

    def beats(self, other: "Candidate | None") -> bool:
        if other is None or other.validation_loss is None:
            return True
        if self.validation_loss is None:
            return False
        # Losses on different rows cannot be compared, so the choice then starts afresh.
        same_rows = self.missing_rows == other.missing_rows
        return not same_rows or self.validation_loss < other.validation_loss


@dataclass(frozen=True)
class Progress:
    """The server's side of a run, after `rounds` rounds."""

    state: Arrays
    rounds: int = 0
    best: Candidate | None = None
    seconds: float = 0.0
    loss_limit: float | None = None  # a training loss above this counts as divergence


@dataclass(frozen=True)
class Checkpoint:
    identity: dict[str, Any]  # the settings, code and data that it belongs to
    progress: Progress
    metrics_bytes: int = 0
    clients: Message = field(default_factory=Message)

    def write(self, folder: RunFolder) -> None:
        progress, best = self.progress, self.progress.best
        arrays = nest("server", progress.state) | nest("clients", self.clients.arrays)
        if best:
            arrays |= nest("best", {"params": best.params, "buffers": best.buffers})
        info = {
            "format_version": FORMAT_VERSION,
            "identity": self.identity,
            "metrics_bytes": self.metrics_bytes,
            "clients": self.clients.info,
            "state_order": list(progress.state),
            "progress": {n: getattr(progress, n) for n in ("rounds", "seconds", "loss_limit")},
            "best": best
            and {n: getattr(best, n) for n in ("round", "validation_loss", "missing_rows")},
        }
        folder.write(folder.checkpoint, Message(arrays, info).to_bytes())

    @classmethod
    def read(cls, folder: RunFolder, device: str = "cpu") -> Self:
        try:
            stored = Message.from_bytes(folder.checkpoint.read_bytes())
        except (SafetensorError, KeyError, ValueError) as error:
            raise InputError(
                f"{folder.checkpoint} is damaged ({error}). Restore it from a copy, or delete it "
                "to run again from the first round."
            ) from None
        info, arrays = stored.info, stored.to(device).arrays
        check_format(info.get("format_version"), folder.checkpoint)
        best = Candidate(**info["best"] | unnest("best", arrays)) if info["best"] else None
        state = {name: arrays[f"server/{name}"] for name in info["state_order"]}
        clients = Message(unnest("clients", stored.arrays), info["clients"])
        progress = Progress(state, best=best, **info["progress"])
        return cls(info["identity"], progress, info["metrics_bytes"], clients)

    def require_same(self, identity: dict[str, Any]) -> None:
        # Only the stored keys count: a later release may add settings, with neutral defaults.
        changed = {key: old for key, old in self.identity.items() if old != identity.get(key)}
        if changed:
            changes = "; ".join(
                f"{k} was {old} and is {identity.get(k)}" for k, old in changed.items()
            )
            raise InputError(
                f"This run cannot go on, because it is no longer the same experiment: {changes}. "
                "Undo the change, or start a new run."
            )
