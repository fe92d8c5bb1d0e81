"""Which mode or setting of a layer differs from the recipe's model?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from refimpl.backend import Batch
from refimpl.checking.check.causes.questions import Change, Question, fitted, known
from refimpl.checking.check.causes.steps import epoch_lengths, has_epochs
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.perturbation import without_dropout
from refimpl.checking.judge.variant import Gradient, Variant
from refimpl.descriptions import layers
from refimpl.descriptions.model import Model
from refimpl.engine.layers import Output, normalization
from refimpl.engine.objective import BatchKey, MetricSums
from refimpl.engine.steps import Step
from refimpl.weights import Array

_MOST_ACTIVATIONS = 4  # that are tried as missing, from the last


def questions(run: Run) -> Iterator[Question]:
    if not isinstance(model := run.recipe.model, Model):
        return
    if any(isinstance(layer, layers.Dropout) and layer.rate for layer in model.layers):
        seen = "The clients trained without Dropout."
        yield known("clients", without_dropout, "dropout-off", seen, "Train in training mode.")
    norms = [it for it in model.layers if isinstance(it, layers.BatchNormalization)]
    if norms := [layer for layer in norms if layer.tracks_statistics]:
        seen = "BatchNorm ran in inference mode, with its stored statistics and not the batch's."
        fix = "Train in training mode, also after an evaluation."
        yield known("clients", _in_inference, "batch-norm-in-inference", seen, fix)
        if has_epochs(run):
            change = partial(_after_the_first_epoch, _in_inference)
            seen = f"From the second epoch on, {seen}"
            yield known("clients", change, "batch-norm-in-inference", seen, fix)
        yield from _about_batch_norm(norms[0])
    if any(parameter.regularizer for parameter in model.parameters):
        seen = "The layers' L1 and L2 penalties were not in the loss."
        fix = "Add them, as in loss + sum(model.losses). functional_model_from_keras drops them."
        yield known("clients", _without_penalties, "penalty-missing", seen, fix)
    affine = [it for it in model.layers[:-1] if isinstance(it, layers.Dense | layers.Conv2D)]
    for layer in [it for it in affine if it.activation][-_MOST_ACTIVATIONS:]:
        for other in (it for it in (None, "relu", "tanh") if it != layer.activation):
            seen = f"Layer {layer.name} ran with activation={other!r}, not {layer.activation!r}."
            change = partial(_with_layers, [layer.name], {"activation": other})
            yield known("clients", change, "layer-setting", seen, "Compare the two models.")


def _about_batch_norm(own: layers.BatchNormalization) -> Iterator[Question]:
    fix = "PyTorch's momentum of 0.1 is Keras's 0.9, and its epsilon is 1e-5 where Keras's is 1e-3."

    def change(settings: dict[str, Any], variant: Variant) -> Variant:
        norms = [it for it in variant.recipe.model.layers if isinstance(it, type(own))]
        return _with_layers([layer.name for layer in norms], settings, variant)

    def cause(name: str, value: float) -> Cause:
        seen = (
            f"BatchNorm ran with {name}={value:.6g}, where the recipe has {getattr(own, name):g}."
        )
        return Cause("layer-setting", seen, fix)

    seen = "BatchNorm ran with PyTorch's defaults: momentum=0.9 and epsilon=1e-5, in Keras's terms."
    defaults = partial(change, {"momentum": 0.9, "epsilon": 1e-5})
    if own.momentum != 0.9 and own.epsilon != 1e-5:
        yield known("clients", defaults, "layer-setting", seen, fix)
    for name, starts in {"momentum": [1 - own.momentum, 0.9], "epsilon": [1e-5, 1e-3]}.items():
        yield fitted(
            "clients",
            lambda value, variant, name=name: change({name: value}, variant),  # type: ignore[misc]
            partial(cause, name),
            starts,
            own=getattr(own, name),
            below=1.0,
        )


def _with_layers(
    names: Sequence[str | None], settings: dict[str, Any], variant: Variant
) -> Variant:
    model = variant.recipe.model
    assert isinstance(model, Model)
    changed = [
        replace(it, **settings) if (it.shares or it.name) in names else it for it in model.layers
    ]
    return variant.with_recipe(model=replace(model, layers=changed))


def _without_penalties(variant: Variant) -> Variant:
    def bare(layer: Any) -> Any:
        changes = {name: None for name in vars(layer) if name.endswith("_regularizer")}
        inner = {"layer": bare(layer.layer)} if hasattr(layer, "layer") else {}
        return replace(layer, **changes, **inner)

    model = variant.recipe.model
    assert isinstance(model, Model)
    return variant.with_recipe(model=replace(model, layers=list(map(bare, model.layers))))


def _after_the_first_epoch(change: Change, variant: Variant) -> Variant:
    later = change(variant).round.broadcast.objective.gradient
    lengths = epoch_lengths(variant)

    def either(
        gradient: Gradient, w: Array, batch: Batch, key: BatchKey
    ) -> tuple[Array, MetricSums]:
        return (gradient if key.batches_before < lengths[key.client] else later)(w, batch, key)

    return variant.with_gradient(either)


def _in_inference(variant: Variant) -> Variant:
    def fixed(x: Array, *statistics: Array, epsilon: float) -> Output:
        y, backward, _ = normalization.fixed_norm(x, *statistics, epsilon=epsilon)
        return y, backward, lambda dy, *out: [each.fill(0) for each in out]

    def change(step: Step) -> Step:
        if step.function is not normalization.batch_norm:
            return step
        return replace(step, function=fixed, settings={"epsilon": step.settings["epsilon"]})

    return variant.with_steps(change)
