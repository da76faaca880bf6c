"""The Neural ODE classifier."""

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
    """

    def __init__(self, encoder: nn.Module, flow: Flow, head: Affine, augment: int = 0) -> None:
        super().__init__()
        self.encoder, self.flow, self.head, self.augment = encoder, flow, head, augment

    def embed(self, x: Tensor) -> Tensor:
        return nn.functional.pad(self.encoder(x), (0, self.augment))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.flow(self.embed(x)))
