"""Batches of the real writers of Federated EMNIST."""

from functools import cache
from pathlib import Path

import numpy as np

from parity_tests.foreign.plans import ROUNDS


@cache
def _stored(folder):
    with np.load(Path(folder) / "femnist" / "writers.npz") as file:
        return dict(file)


def _batches(stored, rows, size, white_background):
    x = stored["train_pixels"][rows, :, :, None].astype(np.float32) / 255
    if not white_background:
        x = 1 - x
    y = stored["train_label"][rows].astype(np.int32)
    return [(x[at : at + size], y[at : at + size]) for at in range(0, len(rows), size)]


def _sizes(plan, random):
    """The largest client has over 2.5 times the smallest's images. Each ends on a short batch."""
    sizes = [random.integers(15, 31), random.integers(80, 120)]
    sizes += list(random.integers(20, 100, plan.writers - 2))
    return [size + 1 if size % plan.batch_size == 0 else size for size in random.permutation(sizes)]


def draw_cohorts(plan, folder):
    """For each round, the batches of the same writers, shuffled anew for every epoch."""
    stored = _stored(folder)
    random = np.random.default_rng([plan.seed, 1])
    large_enough = np.flatnonzero(np.bincount(stored["train_writer"]) >= 120)
    writers = random.choice(large_enough, plan.writers, replace=False)
    cohorts = [{} for _ in range(ROUNDS)]
    for writer, size in zip(writers, _sizes(plan, random), strict=True):
        rows = random.choice(np.flatnonzero(stored["train_writer"] == writer), size, replace=False)
        for cohort in cohorts:
            batches = []
            for _ in range(plan.epochs):
                shuffled = random.permutation(rows)
                batches += _batches(stored, shuffled, plan.batch_size, plan.white_background)
            cohort[str(stored["writers"][writer])] = batches
    return cohorts


def pooled_batches(folder, white_background):
    """300 batches of all writers' images, to train on before a run begins."""
    stored = _stored(folder)
    rows = np.random.default_rng(0).permutation(len(stored["train_label"]))[: 300 * 32]
    return _batches(stored, rows, 32, white_background)
