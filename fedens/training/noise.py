"""Dropout and image augmentation as functions of a batch's key, with no generator."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedens.randomness import keyed_bits
from fedens.training.batches import inlined_mix
from fedens.training.feed import Keys, on_device

# How many trailing axes share one draw.
SHARED_AXES = {
    functional.dropout: 0,
    functional.dropout1d: 1,
    functional.dropout2d: 2,
    functional.dropout3d: 3,
}


class KeyedDropout(TorchFunctionMode):
    """While active in a thread, torch's dropout functions and layers hash a key for their masks.

    An element's fate depends on the key, the number of the call and its own index, so rows added
    as padding change nothing. Under vmap, `client` is the batched index into `keys`.
    """

    def __init__(self, keys: Keys, client: Tensor | int = 0) -> None:
        super().__init__()
        self.keys, self.client, self.calls = keys, client, 0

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
        masks = np.empty((len(self.keys), *x.shape[:own], *[1] * (x.ndim - own)), np.float32)
        _draw_masks(masks.reshape(len(masks), -1), self.keys, self.calls, float(p))
        mask = on_device(masks, x.device)[self.client]
        return x.mul_(mask) if inplace else x * mask


@numba.njit(nogil=True, cache=True)
def _draw_masks(masks: NDArray[np.float32], keys: Keys, call: int, p: float) -> None:
    threshold, scale = np.uint64(p * 2**53), np.float32(1 / (1 - p) if p < 1 else 0)
    for client in range(len(keys)):
        key, mask = inlined_mix(keys[client] ^ np.uint64(call)), masks[client]
        for index in range(len(mask)):
            kept = inlined_mix(key ^ np.uint64(index)) >> np.uint64(11) >= threshold
            mask[index] = scale if kept else np.float32(0)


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
