"""Checks a TFF process against the reference in one call."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow_federated as tff

import refimpl
from refimpl.backend import State
from refimpl.checking.check.trace import Trace
from refimpl.descriptions.aggregators import initial_estimates, is_noisy
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError
from refimpl.files.traces import RecordedRound
from refimpl.text import listing
from refimpl.weights import WeightsLike
from tff_backend.checking.engine_model import NotOnEngine, describe
from tff_backend.checking.own_model import OwnModel
from tff_backend.checking.settings import Settings
from tff_backend.forking import check_not_forked
from tff_backend.process_input import ClientSource, ProcessInput
from tff_backend.recording import Accessor, has_moved_on, record_rounds
from tff_backend.runtime import safe_runtime

if TYPE_CHECKING:
    from refimpl.checking.check.layer_gap import Probe
    from refimpl.checking.check.report import CheckReport

_ON_ENGINE = "The model ran on the reference's own layers, so its gradients were checked too."


def check(
    process: tff.templates.IterativeProcess,
    cohorts: Iterable[Any],
    model_fn: Callable[[], tff.learning.models.VariableModel] | tff.learning.models.FunctionalModel,
    client_optimizer: Any = None,
    server_optimizer: Any = None,
    *,
    algorithm: type[Recipe] | None = None,
    client_schedule: Any = None,
    own_gradients: bool = False,
    state: Any = None,
    first_round: int | None = None,
    weights: Accessor | None = None,
    rate: Accessor | None = None,
    deltas: Accessor | None = None,
    optimizer_state: Accessor | None = None,
    data: ClientSource | None = None,
    start_weights: WeightsLike | None = None,
    probe: "Probe | None" = None,
    strict: bool = False,
    thorough: bool = False,
    **settings: Any,
) -> "CheckReport":
    """Runs one round on each cohort, and judges them against what the arguments say was meant.

    The optimizers are TFF's, Keras's or refimpl's. `client_schedule(round)` replaces the clients'
    rate. `algorithm` is a recipe's class, FedAvg by default, and `settings` are its keywords, such
    as `aggregator` or `proximal_strength`. `own_gradients` keeps the model off the engine.
    From `state` to `data` the keywords are `record`'s, and the rest are `refimpl.check`'s.
    """
    check_not_forked()
    source = ProcessInput(process, data)
    optimizers = {"client_optimizer": client_optimizer, "server_optimizer": server_optimizer}
    meant = Settings(algorithm, client_schedule, optimizers | settings)
    with contextlib.closing(OwnModel(model_fn)) as own:
        zeros = [np.zeros(v.shape, v.dtype.as_numpy_dtype) for v in own.held]
        draft = meant.recipe(own.external(zeros), 0)  # bad settings fail before any round runs
        source.declare(own.form)
        trace = record_rounds(
            source,
            cohorts,
            None,
            state=state,
            first_round=first_round,
            weights=weights,
            rate=rate,
            deltas=deltas,
            optimizer_state=optimizer_state,
            with_states=is_noisy(draft.aggregator),
        )
        if not trace.rounds:
            hint = "Give one cohort for each round, as in [datasets] * 3."
            raise InputError("cohorts", "at least one cohort", "none", hint)
        if state is not None and weights:
            _refuse_unread_state(draft, trace, process, state, weights)
        own.hold_like(trace.initial_weights)
        recipe, notes = _recipe(meant, model_fn, own, trace, own_gradients)

        def judged() -> "CheckReport":
            options: dict[str, Any] = {"probe": probe, "strict": strict, "thorough": thorough}
            return refimpl.check(trace, recipe, start_weights=start_weights, **options)

        report = judged() if recipe.model.layers else _with_masks(own, judged)
    return dataclasses.replace(report, notes=(*notes, *report.notes))


def _recipe(
    meant: Settings, model_fn: Any, own: OwnModel, trace: Trace, own_gradients: bool
) -> tuple[Recipe, list[str]]:
    """And notes on what was chosen."""
    external = own.external(trace.initial_weights)
    model: Any = external
    defaults: dict[str, Any] = {}
    notes = ["The gradients are your model's own."]
    if not own_gradients:
        try:
            model, defaults["loss"] = describe(model_fn, own, trace)
            notes = [_ON_ENGINE]
        except NotOnEngine as reason:
            notes = [f"The gradients are your model's own. The engine cannot run it: {reason}."]
    if model is external:
        # A model's loss has its penalties in it, and what TFF reports does not.
        trace.rounds[:] = map(_without_loss, trace.rounds)
    if names := [own.names[id(variable)] for variable in own.disconnected]:
        notes.append(f"The loss does not depend on {listing(names)}, so TFF never trains that.")
    batches = (len(it) for each in trace.rounds for it in (each.cohort or {}).values())
    return meant.recipe(model, max(batches, default=0), **defaults), notes


def _without_loss(recorded: RecordedRound) -> RecordedRound:
    figures = {name: value for name, value in recorded.figures.items() if name != "loss"}
    return dataclasses.replace(recorded, figures=figures)


def _with_masks(own: OwnModel, judged: Callable[[], "CheckReport"]) -> "CheckReport":
    """TFF's default loop draws a seeded Dropout's masks exactly as we can. Other loops do not."""
    if own.masks.seeds and own.masks.all_seeded:
        report = judged()
        if report.ok or (report.causes and all(each.kinds for each in report.rounds)):
            return report
    own.masks.vary = bool(own.masks.seeds)
    return judged()


def _refuse_unread_state(
    recipe: Recipe, trace: Trace, process: Any, state: Any, weights: Accessor
) -> None:
    """To take a late state for a fresh one would be a false alarm."""
    held = trace.initial_state or State(trace.initial_weights)
    optimizers = recipe.kept_optimizers.items()
    needed = [
        *(slot for _, it in optimizers for slot in it.slots),
        *initial_estimates(recipe.aggregator),
    ]
    found = [*held.server_optimizer.slots, *held.base_optimizer.slots, *held.estimates]
    if not (missing := [name for name in needed if name not in found]):
        return
    with safe_runtime():
        if not has_moved_on(state, process.initialize(), weights):
            return
    hint = (
        'Say where it is, as in optimizer_state=lambda state: {"accumulator": state.m, '
        '"preconditioner": state.v, "step": state.round}.'
    )
    raise InputError(
        "state", "the server's state under TFF's names", f"no {listing(missing)}", hint
    )
