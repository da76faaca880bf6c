"""Keyed draws for code that only knows torch's global generator."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")

_lock = threading.RLock()


@contextmanager
def seeded(bits: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generator for a while, then put it back.

    All threads share that generator, so they take turns here.
    """
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    with _lock:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(bits)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
