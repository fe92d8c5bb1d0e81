"""Conversions, held to cases that real frameworks made.

Each file in recorded/ has one model's weights as PyTorch 2.13, Keras 3.16 and Flax 0.12 hold them.
They were converted with PyTorch's own operations, and all three forward passes gave `y` on `x`.
Its other entries are the Keras arrays that a faulty converter left, with which Keras did not.
"""

import collections
import functools
import io
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from refimpl.cli.main import main
from refimpl.files.keras_config import model_from_config

NAMES = ["cnn", "resnet", "lstm", "gru", "attention"]
ROUTES = list(itertools.permutations(["pytorch", "keras", "flax"], 2))
RNG = np.random.default_rng(0)


@functools.cache
def case(name):
    sets = collections.defaultdict(dict)
    with np.load(Path(__file__).parent / "recorded" / f"{name}.npz") as file:
        for key, array in file.items():
            group, _, label = key.partition("|")
            sets[group][label] = array
    return dict(sets)


@functools.cache
def model_of(name):
    """refimpl's models have no attention."""
    config = json.loads(case(name)["architecture"][""].tobytes())
    return None if name == "attention" else model_from_config(config, name, None)


def equal(weights, arrays):
    return weights.names == list(arrays) and all(map(np.array_equal, weights, arrays.values()))


def blank(arrays):
    return {name: array * (array.dtype.kind != "f") for name, array in arrays.items()}


@pytest.mark.parametrize("route", ROUTES, ids="-".join)
@pytest.mark.parametrize("name", NAMES)
def test_a_right_conversion_is_the_same_with_or_without_help(name, route):
    first, second = (case(name)[layout] for layout in route)
    # Keras lists a graph's layers by depth, so there only its architecture tells their order.
    is_open = name == "resnet" and "keras" in route
    assert ri.diff(first, second).verdict == ("inconclusive" if is_open else "same")
    assert ri.diff(first, second, model_of(name), layouts=route).verdict == "same"
    listed = first if route[0] == "flax" else list(first.values())
    report = ri.diff(listed, dict(sorted(second.items())), model_of(name), layouts=route)
    assert report.ok or (report.verdict == "inconclusive" and "nor order" in report.notes[0])


@pytest.mark.parametrize(
    ("name", "mistake"), [(name, key) for name in NAMES for key in case(name) if ":" in key]
)
def test_a_mistake_is_named_and_repaired(name, mistake):
    sets = case(name)
    report = ri.diff(sets["pytorch"], sets["keras"] | sets[mistake])
    kinds = set(mistake.partition(":")[0].split(" or "))
    assert report.verdict == "different" and kinds & set(report.kinds)
    assert set(report.kinds) <= kinds | ({"flatten-order"} if " flat " in mistake else set())
    assert {label for cause in report.causes for label in cause.where} == set(sets[mistake])
    assert equal(report.repaired, sets["keras"]) and "right conversion is known" in str(report)


# Flax's GRU has added up some of the biases that Keras held apart.
@pytest.mark.parametrize(
    ("name", "layout"),
    [it for it in itertools.product(NAMES, ["pytorch", "flax"]) if it != ("gru", "flax")],
)
def test_convert_gives_what_keras_held(name, layout):
    sets = case(name)
    weights = ri.convert(sets[layout], "keras", like=blank(sets["keras"]), model=model_of(name))
    assert equal(weights, sets["keras"])


@pytest.mark.parametrize("layout", ["pytorch", "flax"])
@pytest.mark.parametrize("name", NAMES[:4])
def test_weights_predict_what_pytorch_did_after_a_trip_through_another_layout(name, layout):
    sets, model = case(name), model_of(name)
    there = ri.convert(sets["keras"], layout, like=blank(sets[layout]), model=model)
    assert there.names == list(sets[layout])
    for source in (there, sets[layout]):
        weights = ri.load_weights(source, model, layout=layout)
        outputs = ri.predict(model, weights, sets["x"][""])
        np.testing.assert_allclose(outputs, sets["y"][""], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["cnn", "lstm", "gru"])
def test_kernels_that_were_only_renamed_are_transposed(name):
    sets = case(name)
    renamed = {
        label: array.transpose(-1, -2, *range(array.ndim - 2)) if "kernel" in label else array
        for label, array in sets["keras"].items()
    }
    report = ri.diff(sets["pytorch"], renamed)
    assert report.kinds == ["transposed"] and equal(report.repaired, sets["keras"])


def test_attention_goes_back_to_pytorch_and_needs_its_heads_to_leave_it():
    sets = case("attention")
    assert equal(ri.convert(sets["keras"], "pytorch", like=sets["pytorch"]), sets["pytorch"])
    with pytest.raises(ri.InputError, match="number of heads"):
        ri.convert(sets["pytorch"], "keras")


def test_pytorchs_two_biases_may_share_their_sum_but_not_both_hold_it():
    sets = case("lstm")
    first, second = "rnn.bias_ih_l0", "rnn.bias_hh_l0"
    total = sets["pytorch"][first] + sets["pytorch"][second]
    shared, doubled = (sets["pytorch"] | {first: it, second: it} for it in (total / 2, total))
    assert ri.diff(sets["keras"], shared).verdict == "same"
    report = ri.diff(sets["keras"], doubled)
    assert report.kinds == ["recurrent-bias"] and report.repaired.names == list(doubled)
    assert np.array_equal(report.repaired[first] + report.repaired[second], total)


@pytest.mark.parametrize("model", [None, model_of("resnet")], ids=["names", "graph"])
def test_the_normalizations_of_two_branches_are_told_apart(model):
    sets = case("resnet")
    other = {"batch_normalization_3": "batch_normalization_5"}
    other |= {b: a for a, b in other.items()}
    swapped = {
        name: sets["keras"][f"{other.get(layer, layer)}/{term}"]
        for name in sets["keras"]
        for layer, term in [name.split("/")]
    }
    report = ri.diff(sets["pytorch"], swapped, model)
    assert report.kinds == ["reordered"] and equal(report.repaired, sets["keras"])


def test_branches_alike_are_refused_until_their_names_tell():
    def towers(*names):
        layers = [ri.Dense(3, name=name, inputs=["x"]) for name in names]
        return ri.Model([ri.Input((2,), name="x"), *layers, ri.Concatenate(inputs=list(names))])

    state = {
        f"{layer}.{term}": RNG.normal(size=shape)
        for layer in ("left", "right")
        for term, shape in [("weight", (3, 2)), ("bias", 3)]
    }
    with pytest.raises(ri.InputError, match="left and right, alike"):
        ri.load_weights(state, towers("a", "b"), layout="pytorch")
    weights = ri.convert(state, "keras", model=towers("right", "b"))
    arrays = list(weights)
    for unnamed in (arrays, arrays[2:] + arrays[:2]):  # either may be the swapped one
        report = ri.diff(state, unnamed, towers("a", "b"), layouts=("pytorch", "keras"))
        assert report.verdict == "inconclusive"
    assert np.array_equal(weights["b/kernel"], state["left.weight"].T)


SQUARE = {"fc.weight": RNG.normal(size=(4, 4)), "fc.bias": RNG.normal(size=4)}


@pytest.mark.parametrize("kernel", [SQUARE["fc.weight"], SQUARE["fc.weight"].T])
def test_an_unknown_layout_that_matters_is_never_the_same(kernel):
    listed = [kernel, SQUARE["fc.bias"]]
    for report in (ri.diff(SQUARE, listed), ri.diff(listed, SQUARE)):
        assert (report.verdict, report.ok, report.repaired) == ("inconclusive", False, None)
        assert "layouts=" in str(report)
    is_right = kernel is not SQUARE["fc.weight"]
    assert ri.diff(SQUARE, listed, layouts=("pytorch", "keras")).ok == is_right


def test_inputs_that_may_be_joined_branches_leave_a_doubt():
    conv, dense = RNG.normal(size=(4, 3, 2, 2)), RNG.normal(size=(5, 8))
    state = {"conv.weight": conv, "fc.weight": dense, "fc.bias": np.ones(5)}
    result = {"c/kernel": conv.transpose(2, 3, 1, 0), "d/kernel": dense.T, "d/bias": np.ones(5)}
    assert ri.diff(state, result).verdict == "inconclusive"
    with pytest.raises(ri.InputError, match="may be a flattened image"):
        ri.convert(state, "keras")
    flattening = ri.Model([ri.Conv2D(4, 2, use_bias=False), ri.Flatten(), ri.Dense(5)], (2, 3, 3))
    assert ri.diff(state, result, flattening).kinds == ["flatten-order"]


def test_a_layer_of_an_unknown_kind_gets_no_cause():
    kernel, recurrent, bias = RNG.normal(size=(3, 4)), RNG.normal(size=(4, 4)), RNG.normal(size=4)
    state = {"weight_ih_l0": kernel.T, "weight_hh_l0": recurrent.T}
    state |= {"bias_ih_l0": bias / 2, "bias_hh_l0": bias / 2}
    result = {"rnn/kernel": kernel, "rnn/recurrent_kernel": recurrent, "rnn/bias": bias}
    report = ri.diff(state, result)
    assert (report.verdict, report.kinds) == ("inconclusive", [])


def test_a_linear_layer_that_may_pack_attention_in_any_order_gets_no_cause():
    sets = case("attention")
    state = {k.replace("in_proj_", "qkv."): it for k, it in sets["pytorch"].items()}
    report = ri.diff(state, sets["keras"])
    assert (report.verdict, report.kinds) == ("inconclusive", [])


def test_a_gru_without_reset_after_is_another_function():
    state = {k: it for k, it in case("gru")["pytorch"].items() if k.endswith("_l0")}
    model = ri.Model([ri.GRU(6, reset_after=False)], (5, 6))
    assert "reset-after" in ri.diff(state, ri.initial_weights(model)).kinds
    with pytest.raises(ri.InputError, match="reset_after=True"):
        ri.convert(state, "keras", model=model)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_and_counters_are_no_faults(prefix):
    state = case("cnn")["pytorch"]
    wrapped = {prefix + name: it if it.ndim else it + 7 for name, it in state.items()}
    assert equal(ri.diff(state, wrapped).repaired, state)
    assert (
        ri.diff(state, wrapped).verdict == ri.diff(wrapped, case("cnn")["keras"]).verdict == "same"
    )


def test_weights_in_memory_load_in_any_form():
    sets, model = case("cnn"), model_of("cnn")

    def serialized(array):
        np.save(content := io.BytesIO(), array)
        return content.getvalue()

    state = sets["pytorch"]
    flower = SimpleNamespace(tensors=[*map(serialized, state.values())], tensor_type="ndarray")
    for form in (iter(state.items()), state.items(), list(state.values()), flower):
        weights = ri.load_weights(form, model, layout="pytorch")
        assert all(map(np.array_equal, weights, sets["keras"].values()))
    parameters = ((name, it) for name, it in state.items() if name.endswith(("weight", "bias")))
    report = ri.diff(parameters, sets["keras"])
    assert report.verdict == "inconclusive" and "named_parameters()" in str(report)


def test_tffs_layout_has_the_statistics_last():
    sets, model = case("cnn"), model_of("cnn")
    joined = [it for _, it in sorted(sets["keras"].items(), key=lambda it: "moving" in it[0])]
    assert all(map(np.array_equal, ri.convert(sets["pytorch"], "tff", model=model), joined))
    assert ri.load_weights(joined, model, layout="tff") == ri.load_weights(sets["keras"], model)
    for layout in ("pytorch", "keras"):
        assert ri.diff(sets[layout], joined, layouts=(layout, "tff")).verdict == "same"
    in_layers = list(sets["keras"].values())
    assert ri.diff(sets["keras"], in_layers, layouts=("keras", "tff")).kinds == ["reordered"]


@pytest.mark.parametrize("layer", [ri.LSTM(16), ri.GRU(16), ri.Bidirectional(ri.LSTM(8))], ids=str)
def test_two_new_recurrent_models_are_reinitialized(layer):
    model = ri.Model([ri.Embedding(20, 8), layer, ri.Dense(3)], (5,))
    first, second = (ri.initial_weights(model, seed=seed) for seed in (1, 2))
    for arguments in [(first, second), (list(first), list(second)), (first, second, model)]:
        assert ri.diff(*arguments).kinds == ["reinitialized"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ri.diff(SQUARE, SQUARE, layouts="pytorch"), "one for each set"),
        (lambda: ri.diff(SQUARE, SQUARE, layouts=("torch", "keras")), "one of 'keras'"),
        (lambda: ri.convert(list(SQUARE.values()), "keras"), "known layout"),
        (lambda: ri.convert(list(SQUARE.values()), "keras", layout="flax"), "by name"),
        (lambda: ri.convert({"a.weight": np.ones((2, 2))}, "keras"), "an Embedding's"),
        (lambda: ri.convert(SQUARE, "keras", model=ri.Model([ri.Dense(3)], (4,))), "shape"),
        (lambda: ri.convert(SQUARE, "keras", like=case("cnn")["keras"]), "another model"),
        (lambda: ri.convert(SQUARE | {"fc.weight": np.ones((4, 4), "i1")}, "flax"), "scale"),
    ],
)
def test_what_cannot_be_known_is_refused(call, words):
    with pytest.raises(ri.InputError, match=words):
        call()


def test_the_commands_convert_and_judge_in_both_directions(tmp_path, monkeypatch):
    def run(line):
        return CliRunner().invoke(main, line.split(), catch_exceptions=False).exit_code

    monkeypatch.chdir(tmp_path)
    sets = case("cnn")
    np.savez("state.npz", **sets["pytorch"])
    np.savez("wrong.npz", **sets["pytorch"] | {"fc2.weight": sets["pytorch"]["fc2.weight"].T})
    ri.save_model("net.json", model_of("cnn"))
    assert run("convert state.npz net.keras --to keras --model net.json --json") == 0
    assert all(map(np.array_equal, ri.load_model("net.keras")[1], sets["keras"].values()))
    assert run("convert net.keras back.safetensors --to pytorch --like wrong.npz") == 0
    assert run("diff state.npz back.safetensors") == run("diff state.npz net.keras") == 0
    options = "--layouts keras pytorch --model net.json --repair fixed.npz"
    assert run(f"diff net.keras wrong.npz {options}") == 1
    assert equal(ri.load_weights("fixed.npz"), sets["pytorch"])
    assert run("convert net.keras out.keras --to pytorch") == 2
    assert run("convert state.npz state.npz --to flax") == 2
