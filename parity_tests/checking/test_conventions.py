"""Other frameworks' correct programs pass with a note, unless the recipe states another way."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri
from parity_tests.checking.test_external import COHORT, LOSS, START, TWIN, gradient, logit_gradient
from parity_tests.checking.test_uploads import mean
from refimpl.checking.check.conventions import Conventions


def sgd(rate):
    return lambda memory, t, w, g: w - rate * g


def moments(memory, g, beta_2=0.99):
    memory["m"] = 0.9 * memory.get("m", 0) + 0.1 * g
    memory["v"] = beta_2 * memory.get("v", 0) + (1 - beta_2) * g * g
    return memory["m"], memory["v"]


def pytorch_adam(memory, t, w, g):
    m, v = moments(memory, g)
    return w - 0.01 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.99**t)) + 1e-3)


def reddi_adam(memory, t, w, g):
    memory.setdefault("v", 1e-6)
    m, v = moments(memory, g)
    return w - 0.01 * m / (np.sqrt(v) + 1e-3)


def flower_yogi(memory, t, w, g):
    m = memory["m"] = 0.9 * memory.get("m", 0) + 0.1 * g
    v = memory.get("v", 0)
    v = memory["v"] = v - 0.01 * g * g * np.sign(v - g * g)
    return w - 0.01 * m / (np.sqrt(v) + 1e-3)


def flower_adagrad(memory, t, w, g):
    memory["v"] = memory.get("v", 0) + g * g
    return w - 0.01 * g / (np.sqrt(memory["v"]) + 1e-3)


def keras_momentum(memory, t, w, g):
    memory["m"] = 0.9 * memory.get("m", 0) - 0.5**t * g
    return w + memory["m"]


def pytorch_nesterov(memory, t, w, g):
    g = g + 0.01 * w
    memory["m"] = 0.9 * memory["m"] + g if t > 1 else g
    return w - 0.02 * (g + 0.9 * memory["m"])


def run(client, server, cohort=COHORT, counts=None, order=list):
    weights = START
    trace = ri.Trace(weights)
    kept = [{}, {}]
    counts = counts or [sum(len(y) for _, y in batches) for batches in cohort.values()]
    for number in (1, 2, 3):
        uploads = []
        for batches in cohort.values():
            w, memories = weights, [{}, {}]
            for t, (x, y) in enumerate(order(batches), 1):
                w = list(map(client, memories, [t, t], w, gradient(w, x, y)))
            uploads.append(w)
        deltas = map(np.subtract, weights, mean(uploads, counts))
        weights = [w.astype("f") for w in map(server, kept, [number] * 2, weights, deltas)]
        trace.add(cohort, weights)
    return trace


ADAM = ri.Adam(0.01, 0.9, 0.99, 1e-3)
PLAIN = ri.FedAvg(TWIN, ri.SGD(0.1), loss=LOSS)


@pytest.mark.parametrize(
    ("side", "step", "optimizer", "choice"),
    [
        ("client", pytorch_adam, ADAM, "pytorch"),
        ("server", pytorch_adam, ADAM, "pytorch"),
        ("server", reddi_adam, ADAM, "paper"),
        ("server", flower_yogi, ri.Yogi(0.01, 0.9, 0.99, 1e-3), "flower"),
        ("server", flower_adagrad, ri.Adagrad(0.01, epsilon=1e-3), "pytorch"),
        ("server", keras_momentum, ri.SGD(ri.ExponentialDecay(0.5, 1, 0.5), 0.9), "keras"),
    ],
)
def test_an_optimizers_form_passes_with_a_note_unless_another_is_stated(
    side, step, optimizer, choice
):
    name = f"{side}_optimizer"
    trace = run(step, sgd(1)) if side == "client" else run(sgd(0.1), step)
    recipe = dataclasses.replace(PLAIN, **{name: optimizer})
    report = ri.check(trace, recipe)
    assert report.verdict == "match" and f"{name}={choice!r}" in report.notes[0], str(report)

    stated = dataclasses.replace(recipe, conventions=ri.Conventions(**{name: choice}))
    assert ri.check(trace, stated).verdict == "match" and not ri.check(trace, stated).notes
    only_tff = dataclasses.replace(recipe, conventions=ri.Conventions.tff())
    assert ri.check(trace, only_tff).kinds == ["other-convention"]


def test_a_convention_that_fitted_the_first_round_by_chance_is_given_up(monkeypatch):
    """With these betas, Flower's first step is TFF's, so only rounding can tell them apart."""
    apply = Conventions.apply

    def by_chance(self, variant):
        self.adopt([each for each in self.open if "server_optimizer='flower'" in each.note])
        return apply(self, variant)

    def tffs_adam(memory, t, w, g):
        m, v = moments(memory, g)
        return w - 0.01 * np.sqrt(1 - 0.99**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-3)

    monkeypatch.setattr(Conventions, "apply", by_chance)
    recipe = ri.FedAvg(TWIN, ri.SGD(0.1), ri.Adam(0.01, 0.9, 0.99, 1e-3), loss=LOSS)
    report = ri.check(run(sgd(0.1), tffs_adam), recipe)
    assert report.verdict == "match" and not report.notes


def test_a_convention_does_not_hide_a_fault_or_its_cause():
    trace = run(pytorch_adam, sgd(1), counts=[1, 1, 1])
    report = ri.check(trace, dataclasses.replace(PLAIN, client_optimizer=ADAM))
    assert report.kinds == ["unweighted-mean"] and "PyTorch" in report.notes[0]


def test_pytorchs_nesterov_and_weight_decay_are_settings_of_sgd():
    optimizer = ri.SGD(0.02, 0.9, nesterov=True, weight_decay=0.01)
    trace = run(pytorch_nesterov, sgd(1))
    assert ri.check(trace, ri.FedAvg(TWIN, optimizer, loss=LOSS)).verdict == "match"
    for setting, off in {"nesterov": False, "weight_decay": 0.0}.items():
        recipe = ri.FedAvg(TWIN, dataclasses.replace(optimizer, **{setting: off}), loss=LOSS)
        (cause,) = ri.check(trace, recipe).causes
        assert f"{setting}={getattr(optimizer, setting)}" in cause.evidence


def test_clients_may_count_their_dataset_whatever_their_epochs():
    cohort = COHORT | {"a": list(COHORT["a"]) * 3}
    trace = run(sgd(0.1), sgd(1), cohort, counts=[21, 50, 24])
    report = ri.check(trace, PLAIN)
    assert report.verdict == "match" and "length of their dataset" in report.notes[0]


def test_plain_keras_does_not_clip_probabilities():
    far = [30 * START[0], START[1]]
    x, y = COHORT["a"][0]
    trace = ri.Trace(far)
    trace.add([[(x, y)]], [w - 0.1 * g for w, g in zip(far, gradient(far, x, y), strict=True)])
    model = ri.Model([ri.Flatten(), ri.Dense(10, "softmax")], (8, 8, 1))
    report = ri.check(trace, ri.FedAvg(model, ri.SGD(0.1)))
    assert report.verdict == "match" and "does not clip" in report.notes[0]


def test_a_shuffle_that_the_trace_cannot_show_gets_a_hint_and_no_cause():
    rng = np.random.default_rng(5)

    def shuffled(batches):
        x, y = map(np.concatenate, zip(*batches, strict=True))
        return ri.Examples(x, y).batches(len(batches[0][1]), seed=int(rng.integers(1000)))

    report = ri.check(run(sgd(0.1), sgd(1), order=shuffled), PLAIN)
    assert (report.verdict, report.kinds) == ("mismatch", []) and "shuffles" in report.notes[0]


def test_a_recipe_that_forgot_from_logits_is_told_so():
    (cause,) = ri.check(run(sgd(0.1), sgd(1)), ri.FedAvg(TWIN, ri.SGD(0.1))).causes
    assert cause.kind == "recipe-loss" and "from_logits=True" in cause.fix


class Tensor:
    """What refimpl uses of a PyTorch tensor that needs gradients."""

    def __init__(self, array):
        self.array = np.asarray(array)
        self.shape = self.array.shape

    def detach(self):
        return self

    def cpu(self):
        return self.array


def test_a_state_dict_is_taken_as_it_is_with_unbiased_variance_and_its_counter():
    def train(state, batches):
        state = dict(state)
        for x, y in batches:
            x = x.reshape(len(x), -1)
            normal = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
            hidden = state["bn.weight"] * normal + state["bn.bias"]
            dz = logit_gradient(hidden @ state["fc.weight"].T + state["fc.bias"], y)
            back = dz @ state["fc.weight"]
            steps = {"bn.weight": (back * normal).sum(0), "bn.bias": back.sum(0)}
            steps |= {"fc.weight": dz.T @ hidden, "fc.bias": dz.sum(0)}
            steps["bn.running_mean"] = state["bn.running_mean"] - x.mean(0)
            steps["bn.running_var"] = state["bn.running_var"] - x.var(0, ddof=1)
            state |= {name: state[name] - 0.1 * step for name, step in steps.items()}
            state["bn.num_batches_tracked"] = state["bn.num_batches_tracked"] + 1
        return state

    ones, zeros = np.ones(64, "f"), np.zeros(64, "f")
    state = {"bn.weight": ones, "bn.bias": zeros, "bn.running_mean": zeros, "bn.running_var": ones}
    state |= {"bn.num_batches_tracked": np.array(0), "fc.weight": START[0].T, "fc.bias": START[1]}
    batches = [(np.moveaxis(x, -1, 1), y) for x, y in COHORT["a"]]
    trace = ri.Trace({name: Tensor(array) for name, array in state.items()})
    for _ in range(2):
        state = train(state, batches)
        tensors = {name: Tensor(array) for name, array in state.items()}
        trace.add_uploads([tensors], [21], tensors, cohort=[batches])

    def recipe(**settings):
        layers = [ri.Flatten(), ri.BatchNormalization(**settings), ri.Dense(10)]
        return ri.FedAvg(ri.Model(layers, (8, 8, 1)), ri.SGD(0.1), loss=LOSS)

    report = ri.check(trace, recipe(momentum=0.9, epsilon=1e-5))
    assert report.verdict == "match" and "unbiased" in report.notes[0]
    assert "PyTorch's defaults" in ri.check(trace, recipe()).causes[0].evidence
    alone = ri.check(trace, ri.Server())
    assert alone.verdict == "match" and "num_batches_tracked" in str(alone)
