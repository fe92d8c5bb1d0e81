"""Losses and accuracy, a label at a time."""

import numpy as np

import refimpl as ri
from parity_tests.oracles.functions import ACTIVATIONS, f32


def row_scores(loss, output, y):
    """One label's (loss, share right)."""
    if isinstance(loss, ri.MeanSquaredError):
        return np.mean((output - y) ** 2), None
    if isinstance(loss, ri.MeanAbsoluteError):
        return np.mean(abs(output - y)), None
    smoothing = getattr(loss, "label_smoothing", 0)
    if isinstance(loss, ri.BinaryCrossentropy):
        p = ACTIVATIONS["sigmoid"](output) if loss.from_logits else output
        q, e = (p, 0) if loss.from_logits else (np.clip(p, 1e-7, 1 - 1e-7), 1e-7)
        t = y + smoothing * (0.5 - y)
        return -np.mean(t * np.log(q + e) + (1 - t) * np.log(1 - q + e)), np.mean((p > 0.5) == y)
    sparse = isinstance(loss, ri.SparseCategoricalCrossentropy)
    target = np.eye(len(output))[y] if sparse else y
    if loss.from_logits:
        q = ACTIVATIONS["softmax"](output)
    elif sparse:
        q = np.clip(output, 1e-7, 1 - 1e-7) / np.clip(output, 1e-7, 1 - 1e-7).sum()
    else:
        q = np.clip(output / output.sum(), 1e-7, 1 - 1e-7)
    smoothed = target + smoothing * (1 / len(output) - target)
    return -np.sum(smoothed * np.log(q)), float(np.argmax(output) == np.argmax(target))


def _class_weight(loss, y):
    if isinstance(loss, ri.SparseCategoricalCrossentropy):
        its_class = y
    else:
        its_class = int(y[0] > 0.5) if len(y) == 1 else np.argmax(y)
    return dict(enumerate(getattr(loss, "class_weight", None) or [])).get(its_class, 1)


def batch_scores(loss, outputs, y, sample_weight=None):
    """One batch's metrics, of which a recipe reports some."""
    losses, right = [], []
    for place in np.ndindex(outputs.shape[:-1]):
        label = y[place]
        is_sparse = isinstance(loss, ri.SparseCategoricalCrossentropy)
        if is_sparse and label == loss.ignore_class:
            continue
        value, share = row_scores(loss, outputs[place], label)
        if sample_weight is not None:
            value *= sample_weight[place[: sample_weight.ndim]]
        losses.append(value * _class_weight(loss, label))
        if share is not None and not (is_sparse and label in loss.masked_tokens):
            right.append(share)
    return {
        "loss": sum(losses) if loss.reduction == "sum" else np.mean(losses or [0]),
        "accuracy": np.mean(right or [0]),
        "num_examples": len(outputs),
        "num_batches": 1,
        "num_tokens": len(right),
    }


def penalty(model, weights):
    return sum(
        f32(p.regularizer.l1) * np.abs(w).sum() + f32(p.regularizer.l2) * (w**2).sum()
        for p, w in zip(model.parameters, weights, strict=True)
        if p.regularizer
    )
