"""The order in which `tf.data.Dataset.shuffle` gives out examples."""

import numpy as np

from refimpl.errors import check_count
from refimpl.tf_random.philox import Stream, seeded
from refimpl.weights import Array


def tf_shuffle(
    count: int,
    buffer_size: int,
    seed: int,
    *,
    repeat: int = 1,
    repeat_first: bool = False,
    global_seed: int | None = None,
    reshuffle_each_iteration: bool = True,
) -> Array:
    """What `Dataset.range(count).shuffle(buffer_size, seed).repeat(repeat)` yields inside TFF.

    With `repeat_first`, what `.repeat(repeat).shuffle(buffer_size, seed)` yields.
    `global_seed` is the value of `tf.random.set_seed`, if it was called.

    >>> tf_shuffle(10, 4, seed=1).tolist()
    [0, 4, 5, 1, 2, 7, 9, 8, 6, 3]
    """
    items = list(range(check_count("tf_shuffle(count)", count, 0)))
    check_count("tf_shuffle(buffer_size)", buffer_size)
    check_count("tf_shuffle(repeat)", repeat)
    if repeat_first:
        items = items * repeat
        repeat = 1
    root = seeded(check_count("tf_shuffle(seed)", seed, 0), global_seed)
    order = []
    for key, high in root.words(2 * repeat).reshape(-1, 2).tolist():
        stream = Stream(key, high=high) if reshuffle_each_iteration else root
        order += _one_pass(items.copy(), buffer_size, stream)
    return np.array(order, np.intp)


def _one_pass(items: list[int], buffer_size: int, stream: Stream) -> list[int]:
    """The buffer is a window that slides along the items; each draw swaps one to its front."""
    for front, word in enumerate(stream.words(len(items)).tolist()):
        drawn = front + word % min(buffer_size, len(items) - front)
        items[front], items[drawn] = items[drawn], items[front]
    return items
