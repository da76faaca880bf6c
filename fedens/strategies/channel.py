"""What happens to an update between the client rule and the reducer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedens.message import Arrays
from fedens.strategies.cohort import Cohort

# Rounding in float32 must not carry a clipped norm past the limit.
_CLIP_MARGIN = 1 - 2**-20


@dataclass(frozen=True)
class Upload:
    """A cohort's model-sized vectors: "delta", and any report of that size."""

    vectors: Arrays  # name → (clients, size), as the server would decode them
    sent: Tensor  # (clients,) bool. The rows of the others are zero.


class Channel:
    """One stage on the way up. This one changes nothing."""

    def init(self, params: Tensor, names: tuple[str, ...]) -> Arrays:
        """One client's state, given the names of the vectors that it uploads."""
        return {}

    def send(self, cohort: Cohort, upload: Upload, state: Arrays) -> tuple[Upload, Arrays]:
        """The upload after this stage, and the clients' next state. `state` is a copy."""
        return upload, {}

    def vector_bytes(self, before: int) -> int:
        """The size of one vector after this stage."""
        return before


@dataclass(frozen=True)
class Clip(Channel):
    """Δ ← Δ·min(1, limit/‖Δ‖). An update that is not finite becomes 0, so the bound holds."""

    limit: float

    def send(self, cohort: Cohort, upload: Upload, state: Arrays) -> tuple[Upload, Arrays]:
        return replace(upload, vectors={"delta": self.clipped(upload.vectors["delta"])}), {}

    def clipped(self, rows: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
        clipped = rows * (_CLIP_MARGIN * self.limit / norms).clamp_max(1).float()[:, None]
        clipped[~norms.isfinite()] = 0
        return clipped
