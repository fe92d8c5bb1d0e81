"""Philox4x32-10 (Salmon et al. 2011), the generator behind every TensorFlow random number.

It has no state: a key and a counter give a block of four 32-bit words.
"""

from dataclasses import dataclass

import numpy as np

from refimpl.weights import Array

_WORD = 2**32
_DEFAULT_GLOBAL_SEED = 87654321
_CHUNK = 8192  # blocks at a time: in cache, the ten rounds run about three times as fast


@dataclass(frozen=True)
class Stream:
    key: int  # 64 bits
    low: int = 0  # the two halves of the first 128-bit counter
    high: int = 0

    def blocks(self, offsets: Array) -> Array:
        """The blocks that lie `offsets` after the first: [len(offsets), 4]."""
        blocks = np.empty((len(offsets), 4), np.uint32)
        for start in range(0, len(offsets), _CHUNK):
            low = offsets[start : start + _CHUNK].astype(np.uint64) + np.uint64(self.low)
            blocks[start : start + _CHUNK] = _scramble(self.key, low, self.high).T
        return blocks

    def words(self, count: int) -> Array:
        return self.blocks(np.arange(-(-count // 4))).ravel()[:count]


def _scramble(key: int, low: Array, high: int) -> Array:
    multipliers = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
    key_steps = np.arange(10)[:, None] * np.array([0x9E3779B9, 0xBB67AE85])
    keys = ((np.array([key % _WORD, key // _WORD]) + key_steps) % _WORD).astype(np.uint64)
    half = np.uint64(32)
    low_word = np.uint64(_WORD - 1)
    even = np.stack([low & low_word, np.full_like(low, high % _WORD)])  # words 0 and 2
    odd = np.stack([low >> half, np.full_like(low, high // _WORD)])  # words 1 and 3
    for round_key in keys[:, :, None]:
        products = (even * multipliers)[::-1]
        even = (products >> half) ^ odd ^ round_key
        odd = products & low_word
    return np.stack([even[0], odd[0], even[1], odd[1]])


def seeded(seed: int, global_seed: int | None = None) -> Stream:
    """The stream of an operation with a `seed=`, after `tf.random.set_seed(global_seed)`."""
    largest = 2**31 - 1
    key = (_DEFAULT_GLOBAL_SEED if global_seed is None else global_seed) % largest
    seed %= largest
    return Stream(key, high=seed if key or seed else largest)


def stateless(first: int, second: int = 0) -> Stream:
    """The stream of `tf.random.stateless_*` with `seed=[first, second]`."""
    a, b, c, d = Stream(0x02461E293EC8F720, first, second).words(4).tolist()
    return Stream(a + b * _WORD, high=c + d * _WORD)
