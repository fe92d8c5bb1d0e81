"""Tells whether a finished run diverged, and if so why, and what to try.

A run that is only slow has not diverged, and nor has one whose clients pull it about. It takes
updates that are not finite, a loss that blew up and did not recover, or units that died.
"""

import math
from collections.abc import Iterator

import numpy as np

from refimpl.backend import Backend, Batch, Cohort, Metrics, State
from refimpl.batch_checks import clients_of
from refimpl.data.chance import Chance, chance
from refimpl.data.federation import Federation
from refimpl.descriptions.layers import Embedding, Rescaling
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.optimizers import SGD, Optimizer
from refimpl.descriptions.recipes import Recipe, own_layers
from refimpl.engine.inference import predict
from refimpl.report.history import Record
from refimpl.training.rounds import RoundOptions

# Multiples of the loss of the starting weights, or of guessing if that is larger.
EXPLODED = 10  # at the end, this alone is divergence
BLOWN_UP = 2  # no more, since cross-entropy on probabilities is clipped at 16
# A model that is better than chance has a loss this much lower, or an accuracy this many
# standard errors higher, than the best guess that ignores the inputs.
LOSS_MARGIN = 0.05
ACCURACY_MARGIN = 3
# Inputs whose mean square is above this make steps at least so many times too large for default
# rates, which suit standardized columns and pixels from 0 to 1.
LARGE_MEAN_SQUARE = 10


def explain_divergence(
    backend: Backend,
    federation: Federation,
    plan: RoundOptions,
    start: State,
    end: State,
    record: Record,
) -> str | None:
    """None for a run that did not diverge."""
    recipe = backend.recipe
    cohort = plan.test_cohort(federation.test, recipe)
    if not any(_batches(cohort)):
        cohort = plan.test_cohort(federation.train, recipe)
    batch = next(_batches(cohort))
    guess = _chance(recipe.loss, cohort)
    losses = record.curves["loss"]
    final_round = end.round - 1
    had_examples = final_round in losses.get("training", {}) or final_round in record.dropped
    stuck = not end.server_optimizer.steps or (final_round in record.rejected and had_examples)
    final_test_loss = losses.get("test", {}).get(final_round, math.inf)
    if not stuck and _beats(guess, {"loss": final_test_loss}):
        return None  # the usual case, which needs no further evaluation

    first = backend.evaluate(start, cohort).pooled
    last = backend.evaluate(end, cohort).pooled
    usual = max(first["loss"], guess.loss)
    # A summed loss is larger where batches are, so those of training are put in the test's unit.
    unit = _terms(recipe.loss, cohort) / _terms(recipe.loss, plan.cohort(federation, 0))
    training = {round: unit * loss for round, loss in losses.get("training", {}).items()}
    # With unlike clients, the test loss of their plain average can be high in a sound run.
    peaks = list(training.values())
    if not _only_averages(recipe, record):
        peaks.append(last["loss"])
    peak = max(peaks, default=0.0)
    blew_up = bool(record.dropped) or peak > BLOWN_UP * usual
    if not end.server_optimizer.steps:
        symptom = "every round was rejected, because no update was finite"
    elif stuck:
        symptom = f"rounds were rejected from round {min(record.rejected)}: no update was finite"
    elif not last["loss"] <= (BLOWN_UP if blew_up else EXPLODED) * usual:
        symptom = f"its loss went from {first['loss']:.3g} to {last['loss']:.3g}"
    elif _beats(guess, last):
        return None
    elif record.dropped:
        symptom = f"clients overflowed, and it ends {_against(guess, last)}"
    elif blew_up:
        rise = f"its loss rose from {first['loss']:.3g} to {peak:.3g}"
        symptom = f"{rise}, and it ends {_against(guess, last)}"
    elif _units_died(recipe, start, end, batch):
        symptom = f"its units died, so every example gets one answer, {_against(guess, last)}"
    else:
        return None

    # Nothing that the server does can show in the training of round 0.
    first_round_loss = training.get(0, 0.0)
    at_once = 0 in record.dropped or not first_round_loss <= BLOWN_UP * usual
    causes = _causes(recipe, record, batch, at_once)
    return " ".join([f"The run diverged: {symptom}.", *causes])


def _batches(cohort: Cohort) -> Iterator[Batch]:
    return (batch for _, batches in clients_of(cohort) for batch in batches)


def _chance(loss: Loss, cohort: Cohort) -> Chance:
    """With its loss in the unit of the cohort's metric."""
    guess = chance(loss, np.concatenate([y for _, y in _batches(cohort)]))
    return guess._replace(loss=guess.loss * _terms(loss, cohort))


def _terms(loss: Loss, cohort: Cohort) -> float:
    """How many examples' losses the metric adds up. It weights each batch by its size."""
    if loss.reduction != "sum":
        return 1.0
    sizes = [len(y) for _, y in _batches(cohort)]
    return sum(size**2 for size in sizes) / sum(sizes) if any(sizes) else 1.0


def _beats(guess: Chance, scores: Metrics) -> bool:
    if scores["loss"] < (1 - LOSS_MARGIN) * guess.loss:
        return True
    if guess.accuracy is None or "accuracy" not in scores:
        return False
    labels = scores.get("num_tokens") or scores["num_examples"]
    error = math.sqrt(guess.accuracy * (1 - guess.accuracy) / labels)
    return scores["accuracy"] > guess.accuracy + ACCURACY_MARGIN * error


def _against(guess: Chance, scores: Metrics) -> str:
    if guess.accuracy is None or "accuracy" not in scores:
        figures = f"a loss of {scores['loss']:.3g}, where guessing gives {guess.loss:.3g}"
    else:
        figures = f"{scores['accuracy']:.1%} right, where guessing gives {guess.accuracy:.1%}"
    return f"no better than chance ({figures})"


def _units_died(recipe: Recipe, start: State, end: State, batch: Batch) -> bool:
    """Whether outputs that differed from one example to the next have become all alike."""
    model = own_layers("train", recipe)
    before, after = (predict(model, state.weights, batch[0]) for state in (start, end))
    return bool(np.allclose(after, after[0]) and not np.allclose(before, before[0]))


def _causes(recipe: Recipe, record: Record, batch: Batch, at_once: bool) -> Iterator[str]:
    inputs = batch[0].astype(np.float64)
    takes_raw = any(isinstance(layer, Rescaling | Embedding) for layer in recipe.model.layers)
    if not takes_raw and np.mean(inputs**2) > LARGE_MEAN_SQUARE:
        yield (
            f"The inputs reach {np.abs(inputs).max():.4g}, and steps grow with their square: "
            "standardize them (--scale), unless the starting weights were trained on raw values."
        )
    client = recipe.client_optimizer
    server = recipe.server_optimizer
    if client is None:  # FedSGD's server takes the steps that clients otherwise do
        lower = _lower_rate(record, "server", _gradient_rate(server))
        yield f"The server's steps are too large: try {lower}."
    elif at_once or _only_averages(recipe, record):
        lower = _lower_rate(record, "client", _gradient_rate(client))
        yield f"The clients' steps are too large: try {lower}, or --gradient-clip-norm 1."
    else:
        lower = _lower_rate(record, "server", 1.0 if isinstance(server, SGD) else 0.01)
        yield f"The server's steps are probably too large: try {lower}."
        lower = _lower_rate(record, "client", _gradient_rate(client))
        yield f"If that does not help, try {lower}."
    yield "refimpl doctor, with the same model and data, looks for other faults."


def _only_averages(recipe: Recipe, record: Record) -> bool:
    """Such a server never goes further than its clients went."""
    server = recipe.server_optimizer
    is_plain = isinstance(server, SGD) and not server.momentum
    return is_plain and recipe.client_optimizer is not None and _largest_rate(record, "server") <= 1


def _gradient_rate(optimizer: Optimizer) -> float:
    """About the largest learning rate that is usual for steps on gradients."""
    return 0.1 if isinstance(optimizer, SGD) else 0.01


def _largest_rate(record: Record, side: str) -> float:
    return max(record.curves[f"{side}_rate"].get("training", {}).values(), default=math.inf)


def _lower_rate(record: Record, side: str, usual: float) -> str:
    return f"--{side}-rate {min(_largest_rate(record, side) / 10, usual):.2g} or less"
