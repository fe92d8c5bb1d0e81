"""Differences between correct programs, which are replayed as they are and never called faults."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from refimpl.checking.check import float32_settings, thresholds
from refimpl.checking.check.causes.questions import Change, Guess, Question, with_past_replayed
from refimpl.checking.check.run import Half, Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay, run_replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.conventions import CHOICES
from refimpl.descriptions.model import Model
from refimpl.descriptions.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, Yogi
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.conventions import RULES, count_epochs
from refimpl.engine.network import ends_in_probabilities
from refimpl.engine.plan import layer_steps

_PYTORCH_ADAM = "adds epsilon after the bias correction, as PyTorch and Optax do"
_NO_CORRECTION = "has no bias correction, as in Reddi et al. 2021"
_FROM_ZERO = "adds epsilon outside the root of a sum that starts at 0, as PyTorch and Flower do"
_FORMS = {
    (Adam, "pytorch"): _PYTORCH_ADAM,
    (AdamW, "pytorch"): _PYTORCH_ADAM,
    (Adagrad, "pytorch"): _FROM_ZERO,
    (Adagrad, "paper"): "adds epsilon outside the root, as in Reddi et al. 2021",
    (Adam, "flower"): f"{_NO_CORRECTION}, and its second moment starts at 0",
    (Yogi, "flower"): f"{_NO_CORRECTION}, and its second moment starts at 0, as in Flower",
    (Adam, "paper"): _NO_CORRECTION,
    (Yogi, "paper"): _NO_CORRECTION,
    (SGD, "keras"): "keeps the learning rate in its momentum and weight decay out, as Keras does",
    (RMSprop, "keras"): "adds epsilon under the root, as Keras does",
}
_SENTENCES = {
    "biased": "BatchNorm tracks the biased variance, as Keras does",
    "unbiased on images": "BatchNorm tracks the unbiased variance of images, as PyTorch and "
    "Keras 2's fused kernel do",
    "unbiased": "BatchNorm tracks the unbiased variance, as PyTorch does",
    "clipped": "loss clips probabilities to 1e-7, as TFF does",
    "unclipped": "loss does not clip probabilities: it recovers the logits, as plain Keras does",
    "seen": "clients count the examples that they have seen over all epochs, as in TFF",
    "dataset": "clients count as the length of their dataset, as in Flower, whatever their epochs",
}


@dataclass(frozen=True)
class Convention:
    name: str  # a run follows at most one of each name
    half: Half
    change: Change
    note: str

    @property
    def steers(self) -> bool:
        """Whether it changes the path of training, and so can come closer to a tie by chance."""
        return self.name in CHOICES and self.name != "variance"


class Conventions:
    """Those that the recipe leaves open, and those that the run has been seen to follow."""

    def __init__(self, run: Run, strict: bool) -> None:
        self.run = run
        self.open = [] if strict else [*_named(run, stated=False), *_of_float64(run.recipe)]
        self.adopted: list[Convention] = []

    @property
    def notes(self) -> list[str]:
        return [convention.note for convention in self.adopted]

    def apply(self, variant: Variant) -> Variant:
        for convention in self.adopted:
            variant = convention.change(variant)
        return variant

    def adopt(self, conventions: Sequence[Convention]) -> None:
        self.adopted += conventions
        self.bar([convention.name for convention in conventions])

    def bar(self, names: Sequence[str]) -> None:
        self.open = [convention for convention in self.open if convention.name not in names]

    def closer(self, replay: Replay) -> tuple[Replay, list[Convention]]:
        """The replay under each open convention that narrows its gaps."""
        found = []
        for _, alike in itertools.groupby(self.open, lambda convention: convention.name):
            best, chosen = replay, None
            for convention in alike:
                if best.matches or not (variant := _following(convention, replay, self.run)):
                    break
                uploads = replay.uploads if convention.half == "server" else list(variant.uploads())
                trial = run_replay(variant, replay.target, uploads)
                if trial.matches or _much_closer(trial, best) > _much_closer(best, trial):
                    best, chosen = trial, convention
            replay = best
            found += [chosen] if chosen else []
        return replay, found

    def on_clients(self, replay: Replay) -> Iterator[tuple[Convention, Variant]]:
        """The round under each open one that concerns the clients."""
        for convention in self.open:
            is_named = convention.half == "clients" and convention.name in CHOICES
            if is_named and (variant := _following(convention, replay, self.run)):
                yield convention, variant

    def questions(self) -> Iterator[Question]:
        """For the search: a run may follow a convention and have a fault too, or the wrong one."""
        for convention in self.open:
            if convention.name in CHOICES:
                yield Question(
                    partial(self._ask, convention), convention.half, convention=convention
                )
        for convention in _named(self.run, stated=True):
            yield Question(partial(self._ask, convention), convention.half)

    def _ask(self, convention: Convention, base: Replay, run: Run) -> Guess | None:
        if any(convention.name == each.name for each in self.adopted):
            return None
        stated = getattr(run.recipe.conventions, convention.name)
        seen = f"{convention.note} The recipe states {convention.name}={stated!r}."
        fix = "Both are correct programs. Change the one or the other, or leave that open."
        if not (variant := _following(convention, base, run)):
            return None
        return Guess(variant, Cause("other-convention", seen, fix), convention.change)


def _following(convention: Convention, replay: Replay, run: Run) -> Variant | None:
    """None where it can change nothing in this round."""
    variant = replay.variant
    if convention.name == "count" and len(set(map(count_epochs, variant.cohort.values()))) < 2:
        return None
    variant = convention.change(variant)
    return with_past_replayed(variant, run) if convention.name == "server_optimizer" else variant


def _much_closer(first: Replay, second: Replay) -> int:
    """In how many tensors. They are counted, so that one large gap cannot hide the others."""
    pairs = zip(first.weight_gaps, second.weight_gaps, strict=True)
    return sum(not b.ok and b.gap > thresholds.CONVENTION_GAIN * a.gap for a, b in pairs)


def _named(run: Run, stated: bool) -> Iterator[Convention]:
    """The other choices of each convention that matters here, and that is `stated` or open."""
    for name, choices in CHOICES.items():
        own = getattr(run.recipe.conventions, name)
        half: Half = "server" if name == "server_optimizer" else "clients"
        if bool(own) != stated or run.half not in (None, half) or (name == "count" and run.half):
            continue
        for choice in choices:
            if choice != (own or choices[0]) and (what := _sentence(run.recipe, name, choice)):
                note = f"The run's {what}. That is Conventions({name}={choice!r})."
                yield Convention(name, half, partial(_stating, name, choice), note)


def _stating(name: str, choice: str, variant: Variant) -> Variant:
    return variant.with_recipe(conventions=replace(variant.recipe.conventions, **{name: choice}))


def _sentence(recipe: Recipe, name: str, choice: str) -> str | None:
    model = recipe.model
    if name.endswith("_optimizer"):
        optimizer = getattr(recipe, name)
        kind = type(optimizer)
        if isinstance(optimizer, SGD) and not (
            optimizer.momentum
            and (optimizer.weight_decay or not isinstance(optimizer.learning_rate, float))
        ):
            return None
        has_forms = any(each is kind for each, _ in RULES)
        form = "has TFF's formula" if choice == "tff" and has_forms else _FORMS.get((kind, choice))
        return form and f"{name.removesuffix('_optimizer')} {kind.__name__} {form}"
    if name == "count":
        matters = recipe.weighting == "examples"
    elif not isinstance(model, Model):
        matters = False
    elif name == "variance":
        matters = any(parameter.role == "statistic" for parameter in recipe.moving)
    else:
        matters = ends_in_probabilities(layer_steps(model, training=True), recipe.loss)
    return _SENTENCES[choice] if matters else None


def _of_float64(recipe: Recipe) -> Iterator[Convention]:
    """Roundings that only float64 can show. No recipe states them; `strict` forbids them."""
    if recipe.model.dtype != "float64":
        return
    if recipe.model.layers and any(parameter.role == "statistic" for parameter in recipe.moving):
        change = float32_settings.with_exact_momentum
        yield Convention("momentum", "clients", change, float32_settings.EXACT_MOMENTUM)
    # Of each optimizer: everything (TFF's), the rate alone (Keras's), or nothing.
    for sides in list(itertools.product(["all", "rate", None], repeat=2))[:-1]:
        rounded = partial(float32_settings.with_rounded_settings, *sides)
        yield Convention("settings", "clients", rounded, float32_settings.ROUNDED_SETTINGS)
