"""The Neural ODE classifier."""

import torch
from torch import Tensor, nn

from fedens.models.fields import uniform_parameter
from fedens.models.flow import Flow


class Affine(nn.Module):
    """x·weight + bias on flattened inputs.

    The weight is (inputs, outputs), the transpose of `nn.Linear`'s, because that is the order
    in which the fused kernel streams it.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = uniform_parameter(inputs, outputs, fan_in=inputs)
        self.bias = uniform_parameter(outputs, fan_in=inputs)

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1) @ self.weight + self.bias


class NeuralODE(nn.Module):
    """logits = head(x(T)), where x(0) is the encoded input followed by `augment` zeros.

    Without an encoder, `encoder` is `nn.Flatten`.

    With `turnpike` it is trained on the mean loss along its path (Geshkovski and Zuazua), so the
    state arrives early, and predictions stop after `exit_step` steps. That is a buffer, so that
    it is saved with the model; it starts at the last step.
    """

    exit_step: Tensor

    def __init__(
        self, encoder: nn.Module, flow: Flow, head: Affine, augment: int = 0, turnpike: bool = False
    ) -> None:
        super().__init__()
        self.encoder, self.flow, self.head, self.augment = encoder, flow, head, augment
        self.turnpike = turnpike
        if turnpike:
            self.register_buffer("exit_step", torch.tensor(flow.steps_taken))

    def embed(self, x: Tensor) -> Tensor:
        state = self.encoder(x)
        return nn.functional.pad(state, (0, self.augment)) if self.augment else state

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.flow(self.embed(x), int(self.exit_step) if self.turnpike else None))

    def logits_along_path(self, x: Tensor) -> Tensor:
        """The logits after each step: (steps taken, rows, classes)."""
        states = self.flow.path(self.embed(x))[1:]
        return self.head(states.flatten(0, 1)).unflatten(0, states.shape[:2])
