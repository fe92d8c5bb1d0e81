"""A recipe's loss and metrics as Keras objects. TFF hands them a batch's y and the predictions.

`from_keras_model` takes no sample weights, so a `weighted` batch has (labels, weights) as its y.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from refimpl.descriptions import losses
from refimpl.descriptions.recipes import Recipe
from tff_backend.to_keras import keras_twin

_ACCURACIES = {
    losses.SparseCategoricalCrossentropy: tf.keras.metrics.sparse_categorical_accuracy,
    losses.CategoricalCrossentropy: tf.keras.metrics.categorical_accuracy,
    losses.BinaryCrossentropy: tf.keras.metrics.binary_accuracy,
}


def keras_loss(loss: losses.Loss, weighted: bool) -> Any:
    stock = keras_twin(tf.keras.losses, loss)
    is_stock = (
        not getattr(loss, "class_weight", None) and getattr(loss, "ignore_class", None) is None
    )
    return stock if is_stock and not weighted else _Weighted(loss, stock)


class _Weighted(tf.keras.losses.Loss):
    def __init__(self, settings: Any, stock: Any) -> None:
        super().__init__()
        self.settings = settings
        self.stock = stock

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        labels, *given = tf.nest.flatten(y_true)
        weights = given[0] if given else tf.ones(tf.shape(y_pred)[:-1], y_pred.dtype)
        if getattr(self.settings, "class_weight", None):
            weights *= self._by_class(labels, y_pred)
        total = self.stock(labels, y_pred, weights)
        if (ignored := getattr(self.settings, "ignore_class", None)) is None:
            return total
        # Keras divides by the labels that are left, and so gives NaN if none is.
        return tf.where(tf.reduce_any(tf.not_equal(labels, ignored)), total, tf.zeros_like(total))

    def _by_class(self, labels: Any, y_pred: Any) -> Any:
        classes = max(y_pred.shape[-1], 2)
        table = [*self.settings.class_weight, *[1.0] * classes][:classes]
        if labels.dtype.is_floating:
            labels = labels[..., 0] > 0.5 if labels.shape[-1] == 1 else tf.argmax(labels, -1)
        labels = tf.clip_by_value(tf.cast(labels, tf.int32), 0, classes - 1)  # ignored ones too
        return tf.gather(tf.constant(table, y_pred.dtype), labels)


def keras_metrics(recipe: Recipe) -> list[Callable[[], Any]]:
    if "accuracy" not in recipe.metric_names:
        return []
    tokens = [partial(_Tokens, recipe.loss)] if "num_tokens" in recipe.metric_names else []
    return [partial(_Accuracy, recipe.loss, recipe.model.dtype), *tokens]


def _counted(loss: losses.Loss, labels: Any, y_pred: Any, dtype: Any) -> Any:
    counted = tf.ones(tf.shape(y_pred)[:-1], dtype)
    for label in losses.uncounted_labels(loss):
        counted *= tf.cast(tf.not_equal(labels, label), dtype)  # != may compare the objects
    return counted


class _Accuracy(tf.keras.metrics.Mean):
    def __init__(self, loss: losses.Loss, dtype: str) -> None:
        super().__init__("accuracy", dtype)
        self.loss = loss

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        labels = tf.nest.flatten(y_true)[0]
        accuracy = _ACCURACIES[type(self.loss)]
        if isinstance(self.loss, losses.BinaryCrossentropy):
            accuracy = partial(accuracy, threshold=0.0 if self.loss.from_logits else 0.5)
        correct = tf.reshape(accuracy(labels, y_pred), [-1])
        counted = _counted(self.loss, labels, y_pred, self.dtype)
        return super().update_state(correct, tf.reshape(counted, [-1]))


class _Tokens(tf.keras.metrics.Sum):
    def __init__(self, loss: losses.Loss) -> None:
        super().__init__("num_tokens", tf.int64)
        self.loss = loss

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().update_state(
            _counted(self.loss, tf.nest.flatten(y_true)[0], y_pred, tf.int64)
        )
