"""Slow, obvious versions of the engine's arithmetic. They share no code with it."""

from parity_tests.oracles.losses import batch_scores, penalty, row_scores
from parity_tests.oracles.networks import forward, moved_statistics
from parity_tests.oracles.optimizers import rate
from parity_tests.oracles.rounds import LinearRun

__all__ = [
    "LinearRun",
    "batch_scores",
    "forward",
    "moved_statistics",
    "penalty",
    "rate",
    "row_scores",
]
