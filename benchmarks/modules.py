"""Modules as users write them, for images of 1 × 28 × 28 and ten classes."""

from itertools import pairwise

from torch import Tensor, nn


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        def normalised() -> list[nn.Module]:
            convolution = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
            return [convolution, nn.BatchNorm2d(channels)]

        super().__init__(*normalised(), nn.ReLU(), *normalised())

    def forward(self, x: Tensor) -> Tensor:
        return (x + super().forward(x)).relu()


class Reader(nn.Module):
    """Takes a row's first 20 values for words."""

    def __init__(self, words: int = 20_000) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(words, 64), nn.LSTM(64, 128, batch_first=True)
        self.head = nn.Linear(128, 10)

    def forward(self, x: Tensor) -> Tensor:
        words = (5000 * x.flatten(1)[:, :20]).long() % self.embedding.num_embeddings
        return self.head(self.lstm(self.embedding(words))[0][:, -1])


def dense(*sizes: int) -> nn.Module:
    layers = [part for n, m in pairwise(sizes) for part in (nn.Linear(n, m), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def lenet() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 5), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*stage(1, 6), *stage(6, 16), dense(256, 120, 84, 10))


def resnet() -> nn.Module:
    stages = nn.Conv2d(1, 16, 3, 2, 1), Residual(16), nn.Conv2d(16, 32, 3, 2, 1), Residual(32)
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), dense(32, 10))


MODULES = {
    "mlp": lambda: dense(784, 64, 64, 10),
    "wide": lambda: dense(784, 512, 512, 10),
    "very wide": lambda: dense(784, 8192, 10),
    "cnn": lenet,
    "resnet": resnet,
    "lstm": Reader,
}
