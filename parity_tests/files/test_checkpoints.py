"""Checkpoints and the descriptions inside them."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

import refimpl as ri
from parity_tests import strategies
from refimpl.files import archive, descriptions

MODEL = ri.Model([ri.Dense(3), ri.BatchNormalization(), ri.Dense(2, "softmax")], (2,), "float64")
OPTIMIZERS = [ri.SGD(0.5), ri.SGD(0.5, 0.9)]
OPTIMIZERS += [kind(0.1) for kind in (ri.Adam, ri.AdamW, ri.Yogi, ri.Adagrad, ri.RMSprop)]
# It uses every part of a state. checkpoint_v1.npz holds it after two rounds of `cohort`.
FULL = ri.MimeLite(
    MODEL,
    ri.SGD(0.1, 0.9),
    ri.Adam(ri.ExponentialDecay(0.05, 2, 0.5), epsilon=0.1),
    aggregator=ri.robust_aggregator(),
)


def cohort(number):
    x = np.sin(np.arange(24.0) ** 2 + number).reshape(2, 2, 3, 2)  # clients, batches, rows, inputs
    return [[(batch, (batch[:, 0] > 0).astype(int)) for batch in client] for client in x]


def run(backend, state, until):
    while state.round < until:
        state = backend.next(state, cohort(state.round)).state
    return state


def arrays_of(state):
    slots = [*state.server_optimizer.slots.values(), *state.base_optimizer.slots.values()]
    arrays = [array.ravel() for weights in (state.weights, *slots) for array in weights]
    return np.concatenate(arrays)


@pytest.fixture
def saved(tmp_path):
    backend = ri.NumpyBackend(FULL)
    ri.save_checkpoint(tmp_path / "run", run(backend, backend.initialize(), 2), FULL, {"b": (3, 4)})
    return tmp_path / "run"


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize("kind", [ri.FedAvg, ri.MimeLite])
def test_every_optimizer_resumes_bit_for_bit(tmp_path, kind, optimizer):
    recipe = kind(MODEL, optimizer, optimizer, aggregator=ri.robust_aggregator())
    backend = ri.NumpyBackend(recipe)
    ri.save_checkpoint(tmp_path / "run", run(backend, backend.initialize(), 2), recipe)
    saved = ri.load_checkpoint(tmp_path / "run")
    resumed = run(ri.NumpyBackend(saved.recipe), saved.state, 4)
    assert resumed == run(backend, backend.initialize(), 4)
    assert resumed.server_optimizer.steps == 4


@given(data=st.data(), dtype=st.sampled_from(["float32", "float64"]), seed=strategies.seeds)
def test_any_recipe_resumes_bit_for_bit(tmp_path_factory, data, dtype, seed):
    recipe = data.draw(strategies.recipes(dtype).flatmap(strategies.with_rates))
    clients = strategies.random_cohort(recipe, [[3, 2], [4]], np.random.default_rng(seed))
    backend, path = ri.NumpyBackend(recipe), tmp_path_factory.getbasetemp() / "any"
    state = backend.next(backend.initialize(), clients).state
    ri.save_checkpoint(path, state, recipe)
    saved = ri.load_checkpoint(path, recipe)
    assert saved.state == state
    assert backend.next(saved.state, clients).state == backend.next(state, clients).state
    text = json.dumps(descriptions.to_json(recipe), allow_nan=False)
    is_whole = descriptions.from_json(json.loads(text)) == recipe
    assert is_whole != ("UnstoredFunction" in text)


@pytest.mark.tff
def test_a_checkpoint_moves_between_backends(saved):
    import tff_backend

    ours, theirs = ri.NumpyBackend(FULL), tff_backend.TffBackend(FULL)
    state = run(theirs, ri.load_checkpoint(saved).state, 3)
    ri.save_checkpoint(saved, state, FULL)
    assert run(theirs, ri.load_checkpoint(saved).state, 4) == run(theirs, state, 4)
    moved, straight = run(ours, ri.load_checkpoint(saved).state, 4), run(ours, ours.initialize(), 4)
    np.testing.assert_allclose(arrays_of(moved), arrays_of(straight), rtol=0, atol=1e-12)
    assert moved.estimates == pytest.approx(straight.estimates, rel=1e-6)  # TFF's are float32


def test_format_1_still_opens():
    """This file was written once. Never write it again; add one for each new format."""
    old = ri.load_checkpoint(Path(__file__).with_name("checkpoint_v1.npz"), FULL, {"batch_size": 3})
    backend = ri.NumpyBackend(FULL)
    resumed, straight = run(backend, old.state, 4), run(backend, backend.initialize(), 4)
    assert old.state.round == 2 and resumed.estimates == pytest.approx(straight.estimates)
    np.testing.assert_allclose(arrays_of(resumed), arrays_of(straight), rtol=0, atol=1e-12)


def test_another_run_is_refused_with_the_difference(saved):
    assert ri.load_checkpoint(saved, FULL, {"b": (3, 4)}).settings == {"b": [3, 4]}
    slower = dataclasses.replace(FULL, base_optimizer=ri.SGD(0.2, 0.9), aggregator=ri.Mean())
    with pytest.raises(ri.InputError) as error:
        ri.load_checkpoint(saved, slower, {"b": [3, 5]})
    rate = "recipe.base_optimizer.learning_rate"
    assert error.value.expected.endswith(f"recipe.aggregator = Zeroing, {rate} = 0.1, b[1] = 4")
    assert error.value.found == f"recipe.aggregator = Mean, {rate} = 0.2, b[1] = 5"


def test_a_function_is_kept_by_name_and_never_run_from_a_file(tmp_path):
    def halving(step):
        return 0.1 / 2**step

    recipe = ri.FedAvg(MODEL, ri.SGD(halving))
    ri.save_checkpoint(path := tmp_path / "run", ri.NumpyBackend(recipe).initialize(), recipe)
    assert ri.load_checkpoint(path, recipe).recipe is recipe
    saved = ri.load_checkpoint(path)
    with pytest.raises(ri.InputError, match="the Python function halving, got only its name"):
        run(ri.NumpyBackend(saved.recipe), saved.state, 1)
    assert ri.load_checkpoint(path, saved.recipe).state == saved.state


def with_rate(field, rate):
    kind = ri.MimeLite if field == "base_optimizer" else ri.FedAvg
    return kind(MODEL, **{field: ri.SGD(rate)})


@pytest.mark.parametrize("field", ["client_optimizer", "server_optimizer", "base_optimizer"])
@pytest.mark.parametrize("step", [0, 17, 29, 30, 100])
def test_functions_are_compared_by_the_rates_that_they_give(tmp_path, field, step):
    def same_by_another_name(step):
        return 0.1

    recipe = with_rate(field, lambda step: 0.1)
    state = dataclasses.replace(ri.NumpyBackend(recipe).initialize(), round=30)
    ri.save_checkpoint(path := tmp_path / "run", state, recipe)
    assert ri.load_checkpoint(path, with_rate(field, same_by_another_name)).state == state
    with pytest.raises(ri.InputError) as error:
        ri.load_checkpoint(path, with_rate(field, lambda at: 0.2 if at == step else 0.1))
    assert error.value.found == f"recipe.{field}.learning_rate({step}) = 0.2"


def test_a_list_of_rates_may_grow_but_not_shrink(tmp_path):
    def listed(*rates):
        return with_rate("client_optimizer", lambda step: rates[step])

    backend = ri.NumpyBackend(listed(0.3, 0.2))
    state = run(backend, backend.initialize(), 2)
    ri.save_checkpoint(path := tmp_path / "run", state, backend.recipe)
    assert ri.load_checkpoint(path, listed(0.3, 0.2, 0.1)).state == state
    with pytest.raises(ri.InputError, match=r"learning_rate\(1\) = an error"):
        ri.load_checkpoint(path, listed(0.3))


def test_a_function_without_saved_rates_is_compared_by_name(tmp_path):
    """Version 0.1.0 saved none."""
    recipe = with_rate("client_optimizer", lambda step: 0.1)
    ri.save_checkpoint(path := tmp_path / "run", ri.NumpyBackend(recipe).initialize(), recipe)
    good = archive.read_archive(path, "checkpoint", 1)
    del good.header["rates"]
    archive.write_archive(path, "checkpoint", 1, good.header, good.arrays)
    assert ri.load_checkpoint(path, recipe).recipe is recipe
    with pytest.raises(ri.InputError, match=r"name = '<lambda>', got .*name = 'abs'"):
        ri.load_checkpoint(path, with_rate("client_optimizer", abs))


def test_a_failed_save_keeps_the_last_checkpoint(saved, monkeypatch):
    def disk_full(*arguments):
        raise OSError("no space left")

    before, state = saved.read_bytes(), ri.load_checkpoint(saved).state
    with pytest.raises(ri.InputError, match="another recipe"):
        ri.save_checkpoint(saved, state, ri.FedAvg(MODEL))
    with pytest.raises(ri.InputError, match="plain JSON"):
        ri.save_checkpoint(saved, state, FULL, {"data": saved})
    monkeypatch.setattr(archive, "write_arrays", disk_full)
    with pytest.raises(OSError, match="no space"):
        ri.save_checkpoint(saved, state, FULL)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    ("kind", "version", "changes", "words"),
    [
        ("trace", 1, {}, "expected a refimpl checkpoint, got a trace"),
        ("checkpoint", 2, {}, "got format 2. A newer refimpl"),
        ("checkpoint", 1, {"round": -1}, "round: expected a whole number"),
        ("checkpoint", 1, {"estimates": None}, "a whole checkpoint"),
        ("checkpoint", 1, {"recipe": {"class": "os.system"}}, "got 'os.system'"),
        ("checkpoint", 1, {"recipe": {"class": "SGD", "x": 1}}, "the fields of SGD"),
        ("checkpoint", 1, {"recipe": json.loads("[" * 50 + "]" * 50)}, "levels of nesting"),
    ],
)
def test_a_wrong_header_is_named(saved, kind, version, changes, words):
    good = archive.read_archive(saved, "checkpoint", 1)
    archive.write_archive(saved, kind, version, good.header | changes, good.arrays)
    with pytest.raises(ri.InputError, match=words) as error:
        ri.load_checkpoint(saved)
    assert error.value.where.startswith(str(saved))


def test_a_checkpoint_is_also_a_model_file(saved):
    weights = ri.load_checkpoint(saved).state.weights
    assert ri.load_model(saved) == (MODEL, weights)
    assert ri.load_weights(saved) == weights
