"""The three contracts and the hook, used as docs/architecture.md says."""

import dataclasses
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import MSE, digits_cohort, line, rows
from refimpl.descriptions import layers
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.engine import algorithms, fedavg
from refimpl.engine.objective import Layout, MetricSums


class Parabola:
    """An objective with no network behind it: (w − the batch's mean label)²."""

    metric_names = "loss", "num_examples", "num_batches"
    layout = Layout(line().parameters, line().parameters, "float64")

    def gradient(self, w, batch, key):
        error = w - batch[1].mean()
        return 2 * error, MetricSums(len(batch[1]) * error.item() ** 2, 0, len(batch[1]), 1)


def test_a_round_runs_on_any_objective_and_a_hook_sees_and_changes_each_step():
    recipe = ri.FedAvg(line(), ri.SGD(0.25), loss=MSE)
    round = algorithms.plan_round(recipe, Parabola(), ri.NumpyBackend(recipe).initialize([[[0]]]))
    cohort = [("a", [rows(1, y=4), rows(1, y=4)]), ("b", [rows(2, y=2)])]
    assert fedavg.run_round(round, cohort).state.weights[0].item() == (3 + 1) / 2

    seen = []

    def only_first_steps(step):
        seen.append((step.client, step.index, step.weights.item(), step.gradient.item()))
        step.learning_rate *= step.index == 0

    result = fedavg.run_round(round.with_hook(only_first_steps), cohort)
    assert seen == [("a", 0, 0, -8), ("a", 1, 2, -4), ("b", 0, 0, -4)]
    assert result.state.weights[0].item() == (2 + 1) / 2


def test_each_missing_piece_of_a_new_layer_is_an_error(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Negate(layers.Layer):
        times: int = 1

    with pytest.raises(TypeError, match=r"Negate\(times\) has no entry in `checks`"):
        Negate()
    Negate.checks = layers.Layer.checks | {"times": lambda where, value: value}
    with pytest.raises(ri.InputError, match="No other layer is supported"):
        ri.Model([Negate()], (2,))
    monkeypatch.setitem(DEFAULT_NAMES, Negate, "negate")
    with pytest.raises(NotImplementedError, match="Negate must give its output_shape"):
        ri.Model([Negate()], (2,))
    Negate.output_shape = lambda self, shape: shape
    model = ri.Model([Negate(), ri.Dense(1)], (2,))
    with pytest.raises(ri.InputError, match=r"NumpyBackend: expected one of Dense.*got Negate"):
        ri.predict(model, ri.initial_weights(model), [[1, 2]])


def test_a_subclass_of_a_description_is_refused_by_name():
    class MyDense(ri.Dense): ...

    class MySGD(ri.SGD): ...

    with pytest.raises(ri.InputError, match="MyDense"):
        ri.Model([MyDense(1)], (1,))
    with pytest.raises(ri.InputError, match="MySGD"):
        ri.FedAvg(line(), MySGD(0.1))


def test_functions_as_rate_and_aggregator_need_not_reach_other_processes():
    optimizer = ri.SGD(lambda round: 0.1)
    recipe = ri.FedAvg(ri.zoo.softmax((8, 8, 1)), optimizer, aggregator=lambda d, w: d[1])
    state = ri.NumpyBackend(recipe).initialize()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        result = ri.NumpyBackend(recipe, executor=pool).next(state, digits_cohort())
    assert result == ri.NumpyBackend(recipe).next(state, digits_cohort())


@pytest.mark.parametrize("kind", [ri.Adam, ri.Yogi, ri.RMSprop])
def test_an_epsilon_of_zero_is_accepted_as_in_tff(kind, make_backend):
    def after(epsilon):
        backend = make_backend(ri.FedAvg(line(), kind(0.1, epsilon=epsilon), loss=MSE))
        return backend.next(backend.initialize([[[0.0]]]), [[rows(2)]]).state.weights[0].item()

    assert after(0) > 0 and np.isclose(after(0), after(1e-30), rtol=1e-12, atol=0)
