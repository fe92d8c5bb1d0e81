"""Which one setting of an optimizer, or which slip in its formula, closes the gap?"""

import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from refimpl.checking.check.causes.questions import (
    OPTIMIZER_OF,
    STATISTICS,
    Guess,
    Question,
    closest,
    fitted,
    known,
)
from refimpl.checking.check.causes.slips import Slip, slips_of
from refimpl.checking.check.run import Half, Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions import optimizers
from refimpl.descriptions.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop
from refimpl.descriptions.recipes import MimeLite
from refimpl.engine.conventions import Rule
from refimpl.engine.fedavg import Round
from refimpl.engine.schedules import rate_at
from refimpl.summaries import short

# Where a fit starts: the values that people use, besides the recipe's own.
_USUAL = {
    "momentum": (0.9, 0.5),
    "weight_decay": (1e-3,),
    "beta_1": (0.9, 0.5),
    "beta_2": (0.999, 0.99, 0.9),
    "decay": (0.9, 0.99),
    "epsilon": (1e-8, 1e-5, 1e-3, 0.1),
    "initial_preconditioner_value": (0.1, 1e-3, 0.0),
}
_DEFAULT_RATES: dict[type, float] = {SGD: 0.01}  # Keras's; that of the others is 0.001
_PYTORCH_DEFAULTS: dict[type, dict[str, Any]] = {
    Adam: {"epsilon": 1e-8},
    AdamW: {"epsilon": 1e-8, "weight_decay": 0.01},
    Adagrad: {"epsilon": 1e-10},
    RMSprop: {"epsilon": 1e-8, "decay": 0.99},
}
_FRACTIONS = ("momentum", "beta_1", "beta_2", "decay")
_WHOSE = {"clients": "The clients'", "server": "The server's"}


def questions(run: Run) -> Iterator[Question]:
    """Each supposes that the optimizer is otherwise the recipe's, so no two go together."""
    return (replace(q, subject=q.subject or OPTIMIZER_OF[q.half]) for q in _questions(run))


def _questions(run: Run) -> Iterator[Question]:
    recipe = run.recipe
    if run.half != "clients":
        yield Question(_state_lost, "server")
        yield from _about("server", "server_optimizer", recipe.server_optimizer)
        if any(parameter.role == "statistic" for parameter in recipe.moving):
            seen = "BatchNorm's statistics went through the server's optimizer, as weights do."
            fix = "Only average them: a step with momentum can make a variance negative."
            asked = known("server", _with_statistics_stepped, "statistics-in-optimizer", seen, fix)
            yield replace(asked, subject=STATISTICS)
    if recipe.client_optimizer and not isinstance(recipe, MimeLite):
        yield from _about("clients", "client_optimizer", recipe.client_optimizer)


def _about(half: Half, field: str, own: optimizers.Optimizer) -> Iterator[Question]:
    name = type(own).__name__

    def cause(setting: str, value: object) -> Cause:
        due = getattr(own, setting, None)
        has = f"has {due}" if due else "has none"
        shown = f"{value:.6g}" if isinstance(value, float) else value
        seen = f"{_WHOSE[half]} {name} ran with {setting}={shown}, where the recipe {has}."
        return Cause("optimizer-setting", seen, "Change that in the code, or in the recipe.")

    def setting(name: str, value: Any, variant: Variant) -> Variant:
        current = getattr(variant.recipe, field)
        if name == "weight_decay" and type(current) is Adam:
            if getattr(variant.recipe.conventions, field) in ("flower", "paper"):
                raise LookupError("AdamW has no such form, so more than the decay would change")
            current = AdamW(**vars(current))
        changes = {name: value} | ({"nesterov": False} if name == "momentum" and not value else {})
        return variant.with_recipe(**{field: replace(current, **changes)})

    def is_set(name: str, value: Any) -> Question:
        said = cause(name, value)
        return known(half, partial(setting, name, value), said.kind, said.evidence, said.fix)

    if isinstance(own, SGD) and own.momentum:
        yield is_set("momentum", None)
        yield is_set("nesterov", not own.nesterov)
    if getattr(own, "weight_decay", 0):
        yield is_set("weight_decay", 0.0)
    for what, slip in slips_of(own, half):
        seen = f"{_WHOSE[half]} {name} {what}."
        fix = "Compare it with the formula in refimpl/engine/optimizers.py, or use a library's."
        change = partial(_with_rule, half, slip)
        yield replace(known(half, change, "optimizer-formula", seen, fix), rare=True)
    default = type(own)(_DEFAULT_RATES.get(type(own), 0.001))
    if replace(default, learning_rate=own.learning_rate) != own and half == "clients":
        seen = f"{_WHOSE[half]} optimizer was {short(default)}, with none of the recipe's settings."
        fix = "It may be built again from its name or class alone; pass its settings on."
        yield known(half, partial(_with_optimizer, field, default), "optimizer-setting", seen, fix)
    if settings := _PYTORCH_DEFAULTS.get(type(own)):
        shown = ", ".join(f"{each}={value:g}" for each, value in settings.items())
        seen = f"{_WHOSE[half]} {name} ran with PyTorch's formula and defaults: {shown}."
        change = partial(_as_in_pytorch, field, settings)
        yield known(half, change, "optimizer-setting", seen, "Give the recipe those.")
    for other in _others(own, half):
        seen = f"{_WHOSE[half]} optimizer was {type(other).__name__}, where the recipe has {name}."
        fix = "Check which optimizer is built, and that its step is the one applied."
        yield known(half, partial(_with_optimizer, field, other), "optimizer-setting", seen, fix)
    if half == "server" and own.adaptive:
        seen = f"The server took the clients' mean as it is, without its {name}."
        fix = "Step on the mean delta, and keep the weights that the optimizer returns."
        yield known(half, partial(_with_optimizer, field, SGD(1.0)), "optimizer-setting", seen, fix)

    for each, starts in _USUAL.items():
        if hasattr(own, each) or (each == "weight_decay" and type(own) is Adam):
            yield fitted(
                half,
                partial(setting, each),
                partial(cause, each),
                starts,
                own=getattr(own, each, None) or 0.0,
                below=1.0 if each in _FRACTIONS else None,
            )
    if own.adaptive:
        yield fitted(
            half, partial(_with_decay_in_gradient, half), partial(_decay, half), [1e-3], own=0.0
        )


def _as_in_pytorch(field: str, settings: dict[str, Any], variant: Variant) -> Variant:
    conventions = replace(variant.recipe.conventions, **{field: "pytorch"})
    optimizer = replace(getattr(variant.recipe, field), **settings)
    return variant.with_recipe(conventions=conventions, **{field: optimizer})


def _with_optimizer(field: str, optimizer: optimizers.Optimizer, variant: Variant) -> Variant:
    return variant.with_recipe(**{field: optimizer})


def _others(own: optimizers.Optimizer, half: Half) -> Iterator[optimizers.Optimizer]:
    """Other kinds, with those of its settings that they share. On the clients each costs more."""
    kinds = get_args(optimizers.Optimizer) if half == "server" else (SGD, Adam)
    for kind in kinds:
        if kind is not type(own) and kind is not AdamW:
            shared = vars(own).keys() & {field.name for field in dataclasses.fields(kind)}
            yield kind(**{name: getattr(own, name) for name in shared - {"weight_decay"}})


def _with_rule(half: Half, slip: Slip, variant: Variant) -> Variant:
    def edit(round: Round) -> Round:
        optimizer = round.server_optimizer if half == "server" else round.broadcast.optimizer
        slipped = replace(optimizer, rule=slip(optimizer.rule))
        if half == "server":
            return replace(round, server_optimizer=slipped)
        return round.with_broadcast(optimizer=slipped)

    return variant.edited(edit)


def _with_decay_in_gradient(half: Half, decay: float, variant: Variant) -> Variant:
    def slip(rule: Rule) -> Rule:
        return lambda o, rate, t, w, g, *slots: rule(o, rate, t, w, g + decay * w, *slots)

    return _with_rule(half, slip, variant)


def _decay(half: Half, decay: float) -> Cause:
    seen = f"{_WHOSE[half]} optimizer added weight decay of {decay:.6g}·w to each gradient."
    fix = f"Remove it, or give each array of the model an L2 penalty of {decay / 2:.6g}."
    return Cause("optimizer-setting", seen, fix)


def _with_statistics_stepped(variant: Variant) -> Variant:
    def edit(round: Round) -> Round:
        layout = copy.copy(round.server_optimizer.layout)
        layout.trainable = layout.moving
        return replace(round, server_optimizer=replace(round.server_optimizer, layout=layout))

    return variant.edited(edit)


def _state_lost(base: Replay, run: Run) -> Guess | None:
    fresh = run.fresh.server_optimizer
    own = base.variant.state.server_optimizer
    if not (fresh.slots and own.steps):
        return None
    seen = "The server's optimizer started afresh, without what earlier rounds had put in it."
    fix = "Create it once, keep its state in the server's state, and pass that to the next round."

    def starting_from(state: Any) -> Variant:
        return base.variant.edited(
            lambda round: replace(round, state=replace(round.state, server_optimizer=state))
        )

    first_rate = rate_at(run.recipe.server_optimizer.learning_rate, 0)
    variants = [
        starting_from(fresh).with_server_rate(first_rate),
        starting_from(fresh),
        starting_from(replace(fresh, steps=own.steps)),
    ]
    return closest(base, (Guess(each, Cause("server-state-lost", seen, fix)) for each in variants))
