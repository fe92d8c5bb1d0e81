"""Keeps the user's Keras models working after TFF has traced one.

In TFF's graphs, Keras gives its classes graph-mode bases, and models made earlier then fail on any
call. Keras chooses the bases whenever it makes an instance, so a blank one swaps them back.
"""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.layer_names import DEFAULT_NAMES


def back_to_eager(keras_model: Any) -> None:
    _swap_back(map(type, all_layers(keras_model)))


def all_layers(keras_model: Any) -> list[Any]:
    """Itself too. `submodules` fails on a recurrent layer that has drawn Dropout masks."""
    return list(keras_model._flatten_layers())


def undo_own_tracing() -> None:
    """For every class that `TffBackend` may have used."""
    layers = [
        getattr(tf.keras.layers, kind.__name__) for kind in DEFAULT_NAMES if kind is not Input
    ]
    layers += [tf.keras.layers.LSTMCell, tf.keras.layers.GRUCell]
    metrics = [tf.keras.metrics.Sum, tf.keras.metrics.Mean]
    _swap_back([tf.keras.Sequential, tf.keras.layers.InputLayer, *layers, *metrics])


def _swap_back(kinds: Iterable[Any]) -> None:
    for kind in kinds:
        kind.__new__(kind)
