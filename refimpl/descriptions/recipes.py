"""Descriptions of federated algorithms: everything that a backend needs to run a round."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property, partial
from typing import Any, get_args

from refimpl.descriptions.aggregators import (
    Aggregator,
    GaussianDP,
    Mean,
    check_aggregator,
    check_weighting_fits,
    innermost,
)
from refimpl.descriptions.conventions import Conventions
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.fields import Description, from_zero, one_of, optional, positive
from refimpl.descriptions.losses import (
    BinaryCrossentropy,
    Loss,
    SparseCategoricalCrossentropy,
    uncounted_labels,
)
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.optimizers import SGD, Optimizer, check_optimizer
from refimpl.descriptions.schedules import PerBatch
from refimpl.errors import InputError, brief, check_kind, check_number

_MODEL_HINT = "tff_backend.from_keras makes a Model; ExternalModel takes your own gradients."
_check_conventions = partial(
    check_kind, kinds=(Conventions,), hint='As in Conventions(client_optimizer="pytorch").'
)
_check_weighting = one_of("examples", "uniform", "unweighted")


def _per_round_optimizer(where: str, value: Any) -> Optimizer:
    if isinstance(check_optimizer(where, value).learning_rate, PerBatch):
        hint = "Its state advances once a round; pass the schedule itself."
        raise InputError(where, "a rate that counts rounds", "PerBatch", hint)
    return value


def _check_outputs(where: str, model: Model, loss: Loss) -> None:
    classes = max(model.output_shape[-1], 2)
    weights = getattr(loss, "class_weight", None) or ()
    is_multi_label = isinstance(loss, BinaryCrossentropy) and model.output_shape[-1] > 1
    if len(weights) > classes or (weights and is_multi_label):
        expected = f"an output for each of the {len(weights)} weighted classes, or one for two"
        raise InputError(where, expected, f"{model.output_shape[-1]}", "Check class_weight.")


@dataclass(frozen=True)
class _Recipe(Description):
    """What every algorithm takes.

    `statistics`: BatchNorm's are "averaged" like other weights, or "frozen" as in stock TFF.
    `seed` decides the initial weights and the Dropout masks that have no seed of their own.
    An `ExternalModel` has its own loss, and ignores `loss`.
    """

    model: Model | ExternalModel
    _: KW_ONLY
    loss: Loss = SparseCategoricalCrossentropy()
    aggregator: Aggregator = Mean()
    statistics: str = "averaged"
    seed: int = 0
    conventions: Conventions = Conventions()

    checks = {
        "model": partial(check_kind, kinds=(Model, ExternalModel), hint=_MODEL_HINT),
        "conventions": _check_conventions,
        "loss": partial(
            check_kind, kinds=get_args(Loss), hint="No other loss is supported.", exact=True
        ),
        "aggregator": check_aggregator,
        "statistics": one_of("averaged", "frozen"),
        "seed": from_zero,
        "client_optimizer": check_optimizer,
        "server_optimizer": _per_round_optimizer,
        "base_optimizer": _per_round_optimizer,
        "weighting": _check_weighting,
        "gradient_clip_norm": optional(positive),
        "proximal_strength": check_number,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        where = f"{type(self).__name__}(model)"
        if isinstance(self.model, Model):
            _check_outputs(where, self.model, self.loss)
        if not self.model.with_role("trainable"):
            raise InputError(where, "trainable weights", "none", "Add or unfreeze a layer.")
        where = f"{type(self).__name__}(aggregator)"
        if isinstance(innermost(self.aggregator), GaussianDP) and not isinstance(self, _LocalSteps):
            hint = "FedSGD weights by examples, and Mime Lite averages gradients without noise."
            raise InputError(where, "FedAvg or FedProx, for DP", type(self).__name__, hint)
        check_weighting_fits(where, self.aggregator, getattr(self, "weighting", "examples"))

    @cached_property
    def moving(self) -> tuple[Parameter, ...]:
        """The arrays that a round changes, and so the arrays of a delta."""
        averaged = ["statistic"] if self.statistics == "averaged" else []
        return self.model.with_role("trainable", *averaged)

    @property
    def metric_names(self) -> tuple[str, ...]:
        """`num_tokens` is the accuracy's divisor, where that is not the number of examples."""
        counts = "num_examples", "num_batches"
        if not (isinstance(self.model, Model) and self.loss.has_accuracy):
            return "loss", *counts
        has_tokens = len(self.model.output_shape) > 1 or bool(uncounted_labels(self.loss))
        return "loss", "accuracy", *counts, *["num_tokens"] * has_tokens

    @property
    def adaptive(self) -> bool:
        """Whether any of its optimizers is."""
        optimizers = (getattr(self, f.name) for f in fields(self) if f.name.endswith("_optimizer"))
        return any(optimizer.adaptive for optimizer in optimizers)

    @property
    def kept_optimizers(self) -> dict[str, Optimizer]:
        """Those whose state the server keeps between rounds, by their names in a `State`."""
        names = (field.name for field in fields(self))
        return {n: getattr(self, n) for n in names if n in ("server_optimizer", "base_optimizer")}


@dataclass(frozen=True)
class _LocalSteps(_Recipe):
    client_optimizer: Optimizer = SGD()
    server_optimizer: Optimizer = SGD(1.0)
    _: KW_ONLY
    weighting: str = "examples"
    gradient_clip_norm: float | None = None


@dataclass(frozen=True)
class FedAvg(_LocalSteps):
    """Clients train locally and the server applies their mean delta (McMahan et al. 2017).

    `weighting` is "examples" (a client counts by its rows), "uniform" (each usable client counts
    once) or "unweighted" (TFF's `build_unweighted_fed_avg`: a dropped client counts too, as zero).
    `gradient_clip_norm` bounds the global norm of each gradient on the clients.
    """


@dataclass(frozen=True)
class FedProx(_LocalSteps):
    """FedAvg whose clients also minimize μ/2 · ‖w − server's w‖² (Li et al. 2020).

    The pull is towards the server, as in the paper. Stock TFF 0.87 pushes away.
    """

    proximal_strength: float = field(kw_only=True)


@dataclass(frozen=True)
class FedSGD(_Recipe):
    """Clients take no steps: each sends its examples' gradient at the server's weights."""

    server_optimizer: Optimizer = SGD(0.1)

    weighting = "examples"
    client_optimizer = None


@dataclass(frozen=True)
class MimeLite(_Recipe):
    """Clients step with one optimizer state, which only the server advances (Karimireddy 2020)."""

    base_optimizer: Optimizer = SGD()
    server_optimizer: Optimizer = SGD(1.0)
    _: KW_ONLY
    weighting: str = "examples"

    @property
    def client_optimizer(self) -> Optimizer:
        return self.base_optimizer


Recipe = FedAvg | FedProx | FedSGD | MimeLite


def _check_arrays_named(where: str, value: Any) -> tuple[int | str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(it, int | str) for it in value):
        raise InputError(where, "a list of names or positions", brief(value), "As in [4, 5].")
    return tuple(value)


@dataclass(frozen=True)
class Server(Description):
    """The server's half alone, for `check`: it needs no model and no data.

    `statistics` lists the arrays that are averaged but never go through the optimizer, by name or
    position. By default they are those named as BatchNorm's are.
    """

    optimizer: Optimizer = SGD(1.0)
    aggregator: Aggregator = Mean()
    weighting: str = "examples"
    _: KW_ONLY
    statistics: Sequence[int | str] | None = None
    conventions: Conventions = Conventions()

    checks = {
        "optimizer": _per_round_optimizer,
        "aggregator": check_aggregator,
        "weighting": _check_weighting,
        "statistics": optional(_check_arrays_named),
        "conventions": _check_conventions,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weighting_fits("Server(aggregator)", self.aggregator, self.weighting)


def check_recipe_or_server(value: Any) -> Recipe | Server:
    return value if type(value) is Server else check_recipe(value)


def own_layers(where: str, recipe: Recipe) -> Model:
    """For what needs to see inside the model."""
    hint = "An ExternalModel runs on NumpyBackend, and in check and doctor."
    return check_kind(where, recipe.model, (Model,), hint)


def check_recipe(value: Any) -> Recipe:
    hint = "No other algorithm is supported. Wrap a model as FedAvg(model, SGD(0.02))."
    return check_kind("recipe", value, get_args(Recipe), hint, exact=True)
