"""TFF's metrics as plain dictionaries, for one client and pooled."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from refimpl.backend import Metrics
from refimpl.descriptions.recipes import Recipe


def _counts(recipe: Recipe) -> list[str]:
    return [name for name in recipe.metric_names if name.startswith("num_")]


def _mean_dtypes(recipe: Recipe) -> dict[str, str]:
    """TFF keeps the loss in float32 for every model."""
    accuracy = {"accuracy": recipe.model.dtype} if recipe.loss.has_accuracy else {}
    return {"loss": "float32"} | accuracy


def read_finalized(recipe: Recipe, measured: Mapping[str, Any]) -> Metrics:
    return {name: measured[name].item() for name in (*_mean_dtypes(recipe), *_counts(recipe))}


def finalize_each(recipe: Recipe, stacks: Mapping[str, Any]) -> list[Metrics]:
    """From each client's gathered metric variables. float64 lets `pool` recover the totals."""
    columns = {
        name: tf.math.divide_no_nan(*(tf.cast(v, tf.float64) for v in stacks[name])).numpy()
        for name in _mean_dtypes(recipe)
    } | {name: stacks[name][0] for name in _counts(recipe)}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def pool(recipe: Recipe, clients: Sequence[Metrics]) -> Metrics:
    """Sums in cohort order and divides once, which gives the bits of TFF's `sum_then_finalize`."""

    def column(name: str) -> Any:
        return tf.constant([0, *(metrics[name] for metrics in clients)], tf.float64)

    pooled = {}
    for name, dtype in _mean_dtypes(recipe).items():
        by_tokens = name == "accuracy" and "num_tokens" in recipe.metric_names
        counts = column("num_tokens" if by_tokens else "num_examples")
        total, count = (tf.cumsum(tf.cast(v, dtype))[-1] for v in (column(name) * counts, counts))
        pooled[name] = float(tf.math.divide_no_nan(total, count))
    return pooled | {name: int(tf.reduce_sum(column(name))) for name in _counts(recipe)}
