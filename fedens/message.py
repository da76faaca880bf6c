"""What travels between the server and a worker, and what is stored: named arrays and JSON."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import Tensor

Arrays = dict[str, Tensor]

# safetensors can read its own metadata only from a file, so the JSON rides as an array.
_INFO = ".info"


@dataclass(frozen=True)
class Message:
    """Arrays and JSON. Neither side changes a message's arrays in place."""

    arrays: Arrays = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)

    def to(self, device: str) -> Self:
        if device == "cpu" and all(array.is_cpu for array in self.arrays.values()):
            return self
        return type(self)(
            {name: array.to(device) for name, array in self.arrays.items()}, self.info
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def to_bytes(self) -> bytes:
        """The message as safetensors: decoding it cannot run code."""
        text = np.frombuffer(bytearray(json.dumps(self.info).encode()), dtype=np.uint8)
        if any(array.dtype == torch.bfloat16 for array in self.arrays.values()):
            return safetensors.torch.save(unshared(self.arrays | {_INFO: torch.from_numpy(text)}))
        # NumPy's writer takes a seventh of the time, but has no bfloat16.
        arrays = {name: array.contiguous().numpy(force=True) for name, array in self.arrays.items()}
        return safetensors.numpy.save(arrays | {_INFO: text})

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Self:
        arrays = safetensors.torch.load(encoded)
        info = json.loads(arrays.pop(_INFO).numpy().tobytes())
        return cls(arrays, info)


def unshared(arrays: Arrays) -> Arrays:
    """Contiguous CPU arrays, copied only where they share memory, which safetensors refuses."""
    result, seen = {}, set()
    for name, array in arrays.items():
        storage = array.untyped_storage().data_ptr()
        result[name] = array.to("cpu", copy=storage in seen).contiguous()
        seen.add(storage)
    return result


def nest(prefix: str, arrays: Arrays) -> Arrays:
    """`arrays` under the names `prefix/name`, to share one message with other groups."""
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def unnest(prefix: str, arrays: Arrays) -> Arrays:
    """The group that `nest` put under `prefix`."""
    start = f"{prefix}/"
    return {name.removeprefix(start): a for name, a in arrays.items() if name.startswith(start)}
