"""Strategies for models and recipes. Those for cohorts and weights are the ones that users get."""

from parity_tests.strategies.batches import with_sample_weights
from parity_tests.strategies.choices import between, maybe, mostly, rarely
from parity_tests.strategies.graphs import chains, models
from parity_tests.strategies.training import (
    aggregators,
    losses,
    median,
    optimizers,
    rates,
    recipes,
    schedules,
    with_rates,
)
from refimpl.testing.random_arrays import random_batch, random_cohort, random_weights
from refimpl.testing.strategies import cohort_sizes, seeds

__all__ = [
    "aggregators",
    "between",
    "chains",
    "cohort_sizes",
    "losses",
    "maybe",
    "median",
    "models",
    "mostly",
    "optimizers",
    "random_batch",
    "random_cohort",
    "random_weights",
    "rarely",
    "rates",
    "recipes",
    "schedules",
    "seeds",
    "with_rates",
    "with_sample_weights",
]
