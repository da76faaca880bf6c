"""Dropout and image augmentation as functions of a batch's key, with no generator."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedens.randomness import keyed_bits
from fedens.training.feed import Keys, on_device

# How many trailing axes share one draw.
SHARED_AXES = {
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}
# Odd multipliers, as signed 32-bit integers: the golden ratio's and MurmurHash3's two.
MULTIPLIERS = (0x9E3779B1 - 2**32, 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


def key_halves(keys: Keys, device: torch.device) -> Tensor:
    """(clients, 2) int32, since torch has little arithmetic on unsigned integers."""
    return on_device(keys.view(np.int32).reshape(-1, 2), device)


class KeyedDropout(TorchFunctionMode):
    """While active in a thread, torch's dropout functions and layers hash `key` for their masks.

    An element's fate depends on the key, the number of the call and its own index. So it is the
    same under vmap, where `key` (2,) has a value for each client, and with rows added as padding.
    """

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self.low, self.high = key.unbind()
        self.calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in SHARED_AXES:
            return self._drop(SHARED_AXES[func], *args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _drop(self, shared: int, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if not training or p == 0:
            return x
        self.calls += 1
        own = max(x.ndim - shared, min(x.ndim, 2))
        shape = (*x.shape[:own], *[1] * (x.ndim - own))
        bits = torch.arange(math.prod(shape), dtype=torch.int32, device=x.device).view(shape)
        bits = (bits ^ self.low).mul_(MULTIPLIERS[0])
        bits = bits.bitwise_xor_(bits >> 16).add_(self.high + self.calls).mul_(MULTIPLIERS[1])
        bits = bits.bitwise_xor_(bits >> 13).mul_(MULTIPLIERS[2])
        kept = bits > min(round(p * 2**32) - 2**31, 2**31 - 1)
        mask = kept.to(x.dtype).mul_(1 / (1 - p) if p < 1 else 0)
        return x.mul_(mask) if inplace else x * mask


def crop_and_flip(images: Tensor, keys: Keys) -> Tensor:
    """Shift each image by up to an eighth of its side, filling with zeros, and mirror half.

    `images` is (clients, rows, channels, height, width), with a key for each client. At 32×32
    this is the usual CIFAR recipe: pad by 4, crop and flip.
    """
    clients, rows, channels, height, width = images.shape
    up, left = height // 8, width // 8
    bits = keyed_bits(0, "augment", keys[:, None], np.arange(rows)).reshape(-1, 1)
    top, side, mirror = (bits.view(np.uint16)[:, k, None].astype(np.int64) for k in range(3))
    down = top % (2 * up + 1) + np.arange(height)
    across = side % (2 * left + 1) + np.where(mirror % 2, np.arange(width)[::-1], np.arange(width))
    pixels = down[:, :, None] * (width + 2 * left) + across[:, None, :]
    index = on_device(pixels.reshape(clients, rows, 1, -1), images.device)
    padded = functional.pad(images, (left, left, up, up)).flatten(3)
    return padded.gather(3, index.expand(-1, -1, channels, -1)).view(images.shape)
