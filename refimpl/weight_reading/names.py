"""What an array's name says, in any convention: `conv2d/kernel:0`, `conv2d_w`, `fc1.weight`."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from natsort import natsort_keygen

from refimpl.descriptions.layer_names import DEFAULT_NAMES

Words = tuple[str, ...]

ROLES = ("weight", "bias", "mean", "variance", "count")  # in the order of a layer's arrays
_ROLE_OF_TERM = {
    **dict.fromkeys(["kernel", "weight", "weights", "w", "gamma", "scale"], "weight"),
    **dict.fromkeys(["embeddings", "embedding"], "weight"),
    **dict.fromkeys(["bias", "biases", "b", "beta", "offset"], "bias"),
    **dict.fromkeys(["variance", "var"], "variance"),
    "mean": "mean",
}
_ROLE_OF_NUMBER = dict(zip("0123", ROLES, strict=False))  # Keras 3 stores "dense/vars/0"
_OPTIMIZERS = {"optimizer", "adam", "adamw", "sgd", "rmsprop", "adagrad", "yogi", "momentum"}
_CELL = r"(?:lstm|gru|simple_rnn)_cell(?:_\d+)?/"
_ARRAY = r"(kernel|recurrent_kernel|bias)$"
# How Keras names the parts of a recurrent layer. Before TensorFlow 2.2, a cell had no name.
_DIRECTION = re.compile(rf"/(forward|backward)_(?:[^/]+/{_CELL}|(?:lstm|gru)(?:_\d+)?/){_ARRAY}")
_IN_CELL = re.compile(rf"/{_CELL}{_ARRAY}")

natural_key = natsort_keygen()  # sorts dense_2 before dense_10


class ArrayName(NamedTuple):
    layer: Words
    role: str | None = None  # one of ROLES, or None for what is no layer's array
    term: str | None = None  # the word that gave the role, such as "kernel"

    @property
    def is_statistic(self) -> bool:
        return self.role in ("mean", "variance", "count")


def plain_name(name: str) -> str:
    """One of Keras's variables as "layer/array", without the parts of a recurrent layer.

    >>> plain_name("lstm/lstm_cell/kernel:0"), plain_name("both/forward_gru/gru_cell/bias")
    ('lstm/kernel', 'both/forward_bias')
    """
    return _IN_CELL.sub(r"/\1", _DIRECTION.sub(r"/\1_\2", name.removesuffix(":0")))


def unwrapped(name: str) -> str:
    """Without what DataParallel, torch.compile and Opacus put into PyTorch's names.

    >>> unwrapped("module._orig_mod.body.module.0.weight")
    'body.0.weight'
    """
    return re.sub(r"(?<![^.])(?:_?module|_orig_mod)\.", "", name)


def is_counter(name: str) -> bool:
    """PyTorch's BatchNorm counts its batches, and no output depends on the count."""
    return name.endswith("num_batches_tracked")


def words_of(name: str) -> Words:
    """Runs of letters and runs of digits, without TensorFlow's ":0"."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", re.sub(r":\d+$", "", name).lower()))


@functools.lru_cache(maxsize=2**14)
def parse(name: str) -> ArrayName:
    """The layer that an array belongs to, and its role there.

    >>> parse("cnn/conv2d/kernel:0") == parse("cnn_conv2d_kernel")
    True
    >>> parse("bn1.running_var")
    ArrayName(layer=('bn', '1'), role='variance', term='var')
    """
    name = plain_name(name).replace("/depthwise_kernel", "/kernel")  # as Keras 3 calls it
    words = words_of(name)
    if _OPTIMIZERS.intersection(words):
        return ArrayName(words)
    if words[-2:-1] == ("vars",):
        return ArrayName(words[:-2], _ROLE_OF_NUMBER.get(words[-1]))
    if name.endswith("/count"):  # a Normalization's
        return ArrayName(words[:-1], "count", "count")
    for place in reversed(range(len(words))):
        if role := _ROLE_OF_TERM.get(words[place]):
            others = words[:place] + words[place + 1 :]
            layer = tuple(word for word in others if word not in ("moving", "running"))
            return ArrayName(layer, role, words[place])
    return ArrayName(words)


def names_a_statistic(name: str) -> bool:
    """Beyond doubt, where no model says so. A trained array may be called a variance too.

    >>> names_a_statistic("bn1.running_var"), names_a_statistic("decoder.log_var")
    (True, False)
    """
    markers = {"moving", "running", "stats"}  # Keras's, PyTorch's and Flax's
    return parse(name).is_statistic and not markers.isdisjoint(words_of(name))


_PARTS = ("forward", "backward", "recurrent")  # of a recurrent layer, each named after it
_KERAS_LAYERS = [words_of(name) for name in DEFAULT_NAMES.values()]


@functools.lru_cache(maxsize=2**14)
def series(layer: Words) -> Words:
    """The name with its numbers blanked out. Layers of one series are in the order of those.

    Keras leaves the number off its first layer of a kind. Anyone else's "fc" may follow "fc2".

    >>> series(("dense",)) == series(("dense", "1")), series(("fc",)) == series(("fc", "1"))
    (True, False)
    """
    parts = tuple(itertools.takewhile(_PARTS.__contains__, reversed(layer)))[::-1]
    layer = layer[: len(layer) - len(parts)]
    if any(layer[-len(default) :] == default for default in _KERAS_LAYERS):
        layer = (*layer, "0")
    return tuple("#" if word.isdecimal() else word for word in layer + parts)


def layer_key(layer: Words) -> Any:
    """Sorts the layers of a series by number."""
    return natural_key(" ".join(layer))


def in_reading_order(names: Iterable[str]) -> list[str]:
    """For a format that keeps no order: by layer and number, and a kernel before its bias."""

    def key(name: str) -> tuple[Any, ...]:
        layer, role, _ = parse(name)
        return layer_key(layer), ROLES.index(role) if role else len(ROLES), name

    return sorted(names, key=key)
