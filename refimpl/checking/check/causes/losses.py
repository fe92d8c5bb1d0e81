"""Which loss did the clients minimize, and by what was it divided?"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import SAMPLE_WEIGHT, fields_of
from refimpl.checking.check.causes.questions import Change, Question, fitted, known
from refimpl.checking.check.causes.steps import epochs_of
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.variant import Gradient, Variant
from refimpl.descriptions.loss_choice import final_activations
from refimpl.descriptions.losses import BinaryCrossentropy, SparseCategoricalCrossentropy
from refimpl.descriptions.model import Model
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.layers import Output, activations
from refimpl.engine.objective import BatchKey, MetricSums
from refimpl.engine.steps import Step
from refimpl.weights import Array

_MEAN = "Take the mean over each batch's own rows, once."


def questions(run: Run) -> Iterator[Question]:
    yield from _about_the_loss_scale()
    if isinstance(run.recipe.model, Model):
        yield from _about_the_loss(run.recipe, run.recipe.model)
        yield from _about_weights(run)


def _about_the_loss_scale() -> Iterator[Question]:
    # Each factor is of a batch's rows, and of one epoch's batches.
    factors: list[tuple[Callable[[int, Sequence[int]], float], str, str]] = [
        (
            lambda rows, epoch: rows,
            "summed-loss",
            "is larger by its batch's size: the loss is a sum",
        ),
        (lambda rows, epoch: -1, "gradient-ascent", "is added, so the clients climb their loss"),
        (lambda rows, epoch: 1 / rows, "loss-scaled", "is divided by its batch's size twice"),
        (
            lambda rows, epoch: rows / max(epoch),
            "loss-scaled",
            "is a sum over the full batch size, so a short batch counts too little",
        ),
        (
            lambda rows, epoch: 1 / len(epoch),
            "loss-scaled",
            "is also divided by the client's number of batches",
        ),
        (
            lambda rows, epoch: rows / sum(epoch),
            "loss-scaled",
            "is a sum over the client's examples, not its batch's",
        ),
        (
            lambda rows, epoch: 1 / sum(epoch),
            "loss-scaled",
            "is also divided by the client's number of examples",
        ),
    ]
    for factor, kind, what in factors:
        fix = "Subtract the gradient." if kind == "gradient-ascent" else _MEAN
        question = known("clients", partial(_scaled, factor), kind, f"Each gradient {what}.", fix)
        yield replace(question, scales=kind != "loss-scaled")


def _scaled(factor: Callable[[int, Sequence[int]], float], variant: Variant) -> Variant:
    firsts = {client: epochs_of(batches)[:1] for client, batches in variant.cohort.items()}
    rows = {client: [len(y) for epoch in it for _, y in epoch] for client, it in firsts.items()}
    trainable = variant.layout.trainable

    def scaled(
        gradient: Gradient, w: Array, batch: Batch, key: BatchKey
    ) -> tuple[Array, MetricSums]:
        g, score = gradient(w, batch, key)
        if len(batch[1]):
            g[:trainable] *= factor(len(batch[1]), rows[key.client])
        return g, score

    return variant.with_gradient(scaled)


def loss_misfit(recipe: Recipe) -> str | None:
    """What is wrong between the recipe's own model and its loss."""
    if not isinstance(recipe.model, Model) or not recipe.loss.has_accuracy:
        return None
    ends = final_activations(recipe.model)
    if ends and recipe.loss.from_logits:
        return f"its model ends in {ends[-1]}, but its loss has from_logits=True"
    if not ends and not recipe.loss.from_logits:
        return "its model gives logits, but its loss lacks from_logits=True"
    return None


def about_the_recipe(run: Run) -> Iterator[Question]:
    """Asked before all else: the run may be right, and the recipe wrong."""
    if not (misfit := loss_misfit(run.recipe)):
        return
    seen = f"The fault is in the recipe: {misfit}. With that put right, it gives the run."
    if run.recipe.loss.from_logits:
        yield known(
            "clients", _with_logits_flipped, "recipe-loss", seen, "Remove from_logits=True."
        )
        change = partial(_with_last_steps, lambda last: [])
        yield known("clients", change, "recipe-loss", seen, "Remove the model's last activation.")
    else:
        fix = f"Give it loss={type(run.recipe.loss).__name__}(from_logits=True)."
        yield known("clients", _with_logits_flipped, "recipe-loss", seen, fix)


def _with_logits_flipped(variant: Variant) -> Variant:
    loss: Any = variant.recipe.loss
    return variant.with_recipe(loss=replace(loss, from_logits=not loss.from_logits))


def _with_last_steps(change: Callable[[Step], list[Step]], variant: Variant) -> Variant:
    return variant.with_all_steps(lambda steps: [*steps[:-1], *change(steps[-1])])


def _about_the_loss(recipe: Recipe, model: Model) -> Iterator[Question]:
    loss = recipe.loss
    if not loss.has_accuracy or loss_misfit(recipe):
        return
    name = "sigmoid" if isinstance(loss, BinaryCrossentropy) else "softmax"
    fix = "Give the loss logits and say so, or probabilities, but not the one for the other."
    again = partial(
        _with_last_steps, lambda last: [last, Step(last.layer, getattr(activations, name))]
    )
    seen = f"The {name} was applied twice: the loss took probabilities for logits."
    yield known("clients", again, "loss-form", seen, fix)
    on_logits: Change = partial(_with_last_steps, lambda last: [])
    seen = f"The loss took logits for probabilities: the {name} is missing."
    yield known(
        "clients", _with_logits_flipped if loss.from_logits else on_logits, "loss-form", seen, fix
    )
    if not isinstance(loss, SparseCategoricalCrossentropy):
        return
    yield from _about_padding(model, loss)
    if loss.ignore_class is not None or loss.class_weight or loss.reduction == "sum":
        return

    classes = model.output_shape[-1]
    forms: dict[str, tuple[bool, Callable[[Array, Array], Array]]] = {
        "minus the label's probability, without the logarithm": (True, lambda p, hot: -hot),
        "minus the label's logit, without log-softmax": (False, lambda z, hot: -hot),
        "the mean squared error of the probabilities": (
            True,
            lambda p, hot: 2 * (p - hot) / classes,
        ),
        "the mean squared error of the logits": (False, lambda z, hot: 2 * (z - hot) / classes),
    }
    for what, form in forms.items():
        change = partial(_with_loss, *form)
        yield known("clients", change, "loss-form", f"The clients' loss was {what}.", fix)

    def smoothed(share: float, variant: Variant) -> Variant:
        def slope(z: Array, hot: Array) -> Array:
            return activations.softmax(z)[0] - (1 - share) * hot - share / classes

        return _with_loss(False, slope, variant)

    def cause(share: float) -> Cause:
        seen = f"The clients' loss smoothed the labels by {share:.6g}."
        return Cause("loss-form", seen, "Remove label_smoothing, or record the smoothed labels.")

    yield fitted("clients", smoothed, cause, [0.1], own=0.0, below=1.0)


def _about_padding(model: Model, loss: SparseCategoricalCrossentropy) -> Iterator[Question]:
    def ignoring(label: int | None, variant: Variant) -> Variant:
        return variant.with_recipe(loss=replace(loss, ignore_class=label))

    if loss.ignore_class is not None and 0 <= loss.ignore_class < model.output_shape[-1]:
        seen = f"Labels of {loss.ignore_class} counted in the loss, where the recipe ignores them."
        fix = "Give the loss ignore_class. Inside TFF, the mask of mask_zero never reaches it."
        yield known("clients", partial(ignoring, None), "loss-form", seen, fix)
    elif loss.ignore_class is None and len(model.output_shape) > 1:
        seen = "Labels of 0 were left out of the loss, as plain Keras leaves out masked steps."
        fix = "If that is meant, give the recipe's loss ignore_class=0."
        yield known("clients", partial(ignoring, 0), "loss-form", seen, fix)


def _about_weights(run: Run) -> Iterator[Question]:
    def unweighted(
        gradient: Gradient, w: Array, batch: Batch, key: BatchKey
    ) -> tuple[Array, MetricSums]:
        x: Any = batch[0]
        if SAMPLE_WEIGHT in fields_of(x):
            x = x | {SAMPLE_WEIGHT: np.ones_like(x[SAMPLE_WEIGHT])}
        return gradient(w, (x, batch[1]), key)

    batches = (it for client in (run.trace.rounds[0].cohort or {}).values() for it in client)
    if any(SAMPLE_WEIGHT in fields_of(x) for x, _ in batches):
        seen = "The loss left out the batches' sample weights."
        fix = "Hand them to the loss. TFF's from_keras_model never does."
        change = partial(Variant.with_gradient, wrapper=unweighted)
        yield known("clients", change, "loss-form", seen, fix)
    loss: Any = run.recipe.loss
    for setting, plain in [("class_weight", None), ("label_smoothing", 0.0)]:
        if getattr(loss, setting, None):
            without = partial(Variant.with_recipe, loss=replace(loss, **{setting: plain}))
            seen = f"The loss left out the recipe's {setting}."
            yield known("clients", without, "loss-form", seen, "Hand it to the clients' loss.")


def _with_loss(
    on_probabilities: bool, slope: Callable[[Array, Array], Array], variant: Variant
) -> Variant:
    """`slope(output, one-hot labels)` is the gradient of each row's loss."""
    labels: list[Array] = []

    def noting(
        gradient: Gradient, w: Array, batch: Batch, key: BatchKey
    ) -> tuple[Array, MetricSums]:
        labels[:] = [batch[1]]
        return gradient(w, batch, key)

    def loss(x: Array) -> Output:
        hot = (labels[0][..., None] == np.arange(x.shape[-1])).astype(x.dtype)
        return x, lambda dy: slope(x, hot) / labels[0].size, None

    def change(last: Step) -> list[Step]:
        logits = [] if last.function is activations.softmax else [last]
        softmax = [Step(last.layer, activations.softmax)] if on_probabilities else []
        return [*logits, *softmax, Step(last.layer, loss)]

    return replace(_with_last_steps(change, variant).with_gradient(noting), in_turn=True)
