"""The TFF processes behind one recipe, each built when it is first needed."""

import copy
import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.descriptions.aggregators import Aggregator, users_rule, with_innermost
from refimpl.descriptions.layers import Dropout
from refimpl.descriptions.optimizers import SGD
from refimpl.descriptions.recipes import FedSGD, MimeLite, Recipe
from refimpl.descriptions.schedules import PerBatch
from refimpl.weights import Weights
from tff_backend.aggregators import mean_factory, tff_aggregator, with_total_weight
from tff_backend.feeding import Feed
from tff_backend.gathering import Gathering, gather, gathering_process
from tff_backend.keras_modes import undo_own_tracing
from tff_backend.optimizers import tff_optimizer
from tff_backend.runtime import safe_runtime
from tff_backend.tff_models import needs_guard, tff_model

_algorithms = tff.learning.algorithms


class Process:
    """A TFF process on the private worker, with its initial state as a form to fill in."""

    def __init__(self, process: Any) -> None:
        self.process = process
        undo_own_tracing()
        with safe_runtime():
            self._initial = process.initialize()

    def blank_state(self) -> Any:
        # The arrays are only ever replaced, so the copy may share them.
        arrays = {id(leaf): leaf for leaf in tf.nest.flatten(self._initial)}
        return copy.deepcopy(self._initial, arrays)

    def next(self, *arguments: Any) -> Any:
        with safe_runtime():
            return self.process.next(*arguments)


class Processes:
    def __init__(self, recipe: Recipe, guarded: bool, weighted: bool) -> None:
        self.recipe = recipe
        self.weighted = weighted
        self.model_fn = lambda: tff_model(recipe, guarded=guarded, weighted=weighted)
        # The iterator is the faster loop, but under it seeded Dropout differs from call to call.
        seeded = any(isinstance(x, Dropout) and x.seed is not None for x in recipe.model.layers)
        loops = tff.learning.LoopImplementation
        self.loop = loops.DATASET_REDUCE if seeded else loops.DATASET_ITERATOR

    def datasets(self, clients: Iterable[Feed]) -> list[Any]:
        return [feed.dataset(self.weighted) for feed in clients]

    @functools.cached_property
    def whole_round(self) -> Process:
        aggregator = with_total_weight(tff_aggregator(self.recipe))
        return self._stock(self.recipe, aggregator, mean_factory(self.recipe), None)

    @functools.cached_property
    def client_half(self) -> Process:
        """The stock round again, but what would be summed is gathered."""
        recipe = self.recipe
        if borrows_mime(recipe):
            shared = {"loss": recipe.loss, "statistics": recipe.statistics, "seed": recipe.seed}
            recipe = MimeLite(recipe.model, SGD(0.0), recipe.server_optimizer, **shared)  # type: ignore[arg-type]
        return self._stock(recipe, Gathering(), Gathering(), lambda finalizers: gather)

    @functools.cached_property
    def aggregator(self) -> Process:
        return self._aggregation(tff_aggregator(self.recipe))

    @functools.cached_property
    def gradient_mean(self) -> Process:
        return self._aggregation(mean_factory(self.recipe))

    @functools.cached_property
    def finalizer(self) -> Process:
        return self._finalizer(self.recipe.server_optimizer)

    @functools.cached_property
    def base_finalizer(self) -> Process:
        return self._finalizer(self.recipe.client_optimizer)

    @functools.cached_property
    def evaluation(self) -> Process:
        with tf.Graph().as_default():
            model = self.model_fn()  # kept in a name: its tf.functions hold it only weakly
            metrics = model.report_local_unfinalized_metrics()
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, metrics)
        gathering = gathering_process(tff.types.tensorflow_to_type(specs))
        return Process(
            _algorithms.build_fed_eval(
                self.model_fn, metrics_aggregation_process=gathering, loop_implementation=self.loop
            )
        )

    @functools.cached_property
    def _weights_type(self) -> Any:
        with tf.Graph().as_default():
            return tff.learning.models.weights_type_from_model(self.model_fn())

    def _aggregation(self, factory: Any) -> Process:
        return Process(factory.create(self._weights_type.trainable, tff.TensorType(np.float32)))

    def _finalizer(self, optimizer: Any) -> Process:
        build = tff.learning.templates.build_apply_optimizer_finalizer
        return Process(build(tff_optimizer(self.recipe, optimizer), self._weights_type))

    def _stock(self, recipe: Recipe, deltas: Any, gradients: Any, metrics: Any) -> Process:
        server = tff_optimizer(recipe, recipe.server_optimizer)
        settings = {
            "model_aggregator": deltas,
            "metrics_aggregator": metrics,
            "loop_implementation": self.loop,
        }
        if isinstance(recipe, FedSGD):
            return Process(_algorithms.build_fed_sgd(self.model_fn, server, **settings))
        client = tff_optimizer(recipe, recipe.client_optimizer, on_client=True)
        by_examples = recipe.weighting == "examples"
        weightings = tff.learning.ClientWeighting
        settings["client_weighting"] = (
            weightings.NUM_EXAMPLES if by_examples else weightings.UNIFORM
        )
        build = _algorithms.build_weighted_fed_avg  # FedProx's term is in the client's optimizer
        if isinstance(recipe, MimeLite):
            build = _algorithms.build_weighted_mime_lite
            settings["full_gradient_aggregator"] = gradients
        return Process(build(self.model_fn, client, server, **settings))


def borrows_mime(recipe: Recipe) -> bool:
    """`build_fed_sgd` fails on float64. Mime Lite's first pass computes the same gradient."""
    return isinstance(recipe, FedSGD) and recipe.model.dtype == "float64"


def processes_for(recipe: Recipe, clients: Sequence[Feed] = ()) -> Processes:
    """A build takes seconds, so recipes that differ only in rates and seed share one."""
    blanks: dict[str, Any] = {
        name: replace(optimizer, learning_rate=0.0)
        for name, optimizer in vars(recipe).items()
        if name.endswith("_optimizer") and not isinstance(optimizer.learning_rate, PerBatch)
    }
    blanks["aggregator"] = _without_rule(recipe.aggregator)
    guarded = any(map(needs_guard, recipe.model.layers)) and any(
        feed.has_nan_or_empty_batch for feed in clients
    )
    weighted = any(feed.has_weights for feed in clients)
    return _cached(replace(recipe, seed=0, **blanks), guarded, weighted)


def _without_rule(aggregator: Aggregator) -> Aggregator:
    """A user's rule runs outside TFF and may be unhashable, so one function stands for them all."""
    return with_innermost(aggregator, _some_rule) if users_rule(aggregator) else aggregator


def _some_rule(deltas: list[Weights], weights: list[float]) -> NoReturn:
    raise AssertionError("a process is built without its rule, and never calls this")


_cached = functools.lru_cache(16)(Processes)
