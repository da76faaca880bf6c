"""Every random draw of a run, as a hash of what the draw is for.

A draw depends on (seed, purpose, counters) and on nothing else. So it is the same whichever
worker makes it and whatever was drawn before, and a checkpoint needs no generator state.
"""

import zlib
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64 (Steele, Lea and Flood 2014), a bijection on 64 bits.

    It uses operators alone, so that numba can compile it for single values.
    """
    bits = bits + GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def keyed_bits(seed: int, purpose: str, *counters: ArrayLike) -> NDArray[np.uint64]:
    """64 random bits for each element of the broadcast integer `counters`, at least 1-D.

    A further counter k extends a key as mix(key ^ k).
    """
    bits = np.array([_stream(seed, purpose)])
    for counter in counters:
        bits = mix(bits ^ np.asarray(counter).astype(np.uint64))
    return bits


@lru_cache
def _stream(seed: int, purpose: str) -> np.uint64:
    # Python salts hash() per process, so workers would disagree on the stream.
    tag = np.uint64(zlib.crc32(purpose.encode()))
    return np.uint64(mix(mix(np.array([seed], dtype=np.uint64)) ^ tag)[0])


def keyed_uniform(seed: int, purpose: str, *counters: ArrayLike) -> NDArray[np.float64]:
    """A uniform draw from [0, 1) for each element of the broadcast `counters`."""
    return (keyed_bits(seed, purpose, *counters) >> np.uint64(11)) * 2.0**-53


def keyed_generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """A NumPy generator, for draws made once a run or once a round. Too slow for each client."""
    return np.random.default_rng(int(keyed_bits(seed, purpose, *counters)[0]))
