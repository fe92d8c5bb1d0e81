"""Files go both ways between refimpl and the real Keras 2.14 and Keras 3."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refimpl as ri
from parity_tests.files.samples import (
    BRANCHES,
    EVERY_IMAGE_LAYER,
    FINE_TUNED,
    RECURRENT,
    TOKENS,
    assert_trains_like,
    same_arrays,
    weights_of,
)

OURS = {"image": EVERY_IMAGE_LAYER, "tokens": TOKENS, "branches": BRANCHES, "recurrent": RECURRENT}
CHAINS = ["every_image_layer", "twelve_alike", "nested", "tokens", "built_late", "one_relu_twice"]
CHAINS += ["signal"]
THEIRS = [*CHAINS, "residual", "towers", "masked"]
SUFFIXES = [".keras", ".h5", ".weights.h5"]
VERSIONS = [pytest.param(2, marks=pytest.mark.tff), pytest.param(3, marks=pytest.mark.keras3)]


def run_keras(version, folder, given, task="run"):
    (folder / "given.json").write_text(json.dumps(given, default=str))
    if version == 2:
        import tff_backend  # noqa: F401  (it sets up TensorFlow)
        from parity_tests.files import keras_side

        return getattr(keras_side, task)(folder)
    if not (python := os.environ.get("REFIMPL_KERAS3_PYTHON")):
        pytest.skip("set REFIMPL_KERAS3_PYTHON to an interpreter with Keras 3 and JAX")
    script = Path(__file__).with_name("keras_side.py")
    settings = os.environ | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(folder)}
    subprocess.run([python, script, task, folder], env=settings, check=True)


@pytest.fixture(scope="module", params=VERSIONS)
def folder(request, tmp_path_factory):
    """Keras has saved its own models here, and has loaded ours."""
    folder, given = tmp_path_factory.mktemp("keras"), {}
    for name, model in OURS.items():
        ri.save_model(architecture := folder / f"our_{name}.json", model)
        for suffix in SUFFIXES:
            ri.save_model(path := folder / f"our_{name}{suffix}", model, weights_of(model))
            given[name + suffix] = (architecture, path) if "weights" in suffix else (path, None)
    run_keras(request.param, folder, given)
    return folder


def assert_is_what_keras_had(model, weights, record, in_order=None):
    """`in_order` are the weights in Keras's order, if the model has another."""
    with np.load(record) as keras:
        arrays = [keras[name] for name in keras if name.startswith("arr_")]
        assert same_arrays(in_order or weights, arrays)
        x = {name[2:]: keras[name] for name in keras if name.startswith("x_")} or keras["x"]
        gap = np.abs(ri.predict(model, weights, x) - keras["y"]).max()
    assert gap < 1e-5
    return gap


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", THEIRS)
def test_a_file_from_keras_predicts_as_keras_does(folder, name, suffix):
    path = folder / (name + suffix)
    files = (folder / f"{name}.json", path) if "weights" in suffix else (path,)
    assert_is_what_keras_had(*ri.load_model(*files), folder / f"{name}.truth.npz")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", CHAINS)
def test_weights_fit_a_model_with_other_names_or_are_refused(folder, name, suffix):
    model, weights = ri.load_model(folder / f"{name}.keras")
    renamed = [type(layer)(**vars(layer) | {"name": None}) for layer in model.layers]
    model = ri.Model(renamed, model.input_shape)
    if (name, suffix) == ("nested", ".weights.h5"):  # it does not say where the inner models sit
        with pytest.raises(ri.InputError, match="tell layers apart"):
            ri.load_weights(folder / (name + suffix), model)
    else:
        assert same_arrays(ri.load_weights(folder / (name + suffix), model), weights)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["residual", "towers", "masked"])
def test_a_graphs_weights_reach_their_layers_or_are_refused(folder, name, suffix):
    model, weights = ri.load_model(folder / f"{name}.keras")
    try:
        assert ri.load_weights(folder / (name + suffix), model) == weights
    except ri.InputError as error:  # Keras 2 does not note the names of inner models' layers there
        assert suffix == ".weights.h5" and name != "residual", error


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_needs_no_wiring(folder, name):
    model, _ = ri.load_model(folder / f"{name}.keras")
    assert not any(it.inputs or it.shares or isinstance(it, ri.Input) for it in model.layers)


@pytest.mark.parametrize("name", ["namesakes", "shared_core"])
def test_a_keras_file_tells_a_shared_layer_from_its_namesake(folder, name):
    model, weights = ri.load_model(folder / f"{name}.keras")
    assert_is_what_keras_had(model, weights, folder / f"{name}.truth.npz")
    assert any(layer.shares for layer in model.layers) == (name == "shared_core")


def test_an_initializer_matters_only_when_it_is_drawn(folder):
    model, _ = ri.load_model(folder / "residual.json")
    with pytest.raises(ri.InputError, match=r"kernel: .* got Identity"):
        ri.initial_weights(model)


def test_open_lengths_can_be_closed(folder):
    assert ri.load_model(folder / "masked.keras")[0].input_shape == (None,)
    assert ri.load_model(folder / "masked.keras", input_shape=(4,))[0].input_shape == (4,)
    with pytest.raises(ri.InputError, match=r"a mapping .* \['right', 'left'\]"):
        ri.load_model(folder / "towers.keras", input_shape=(3,))


def test_masks_are_refused_where_keras_3_treats_them_otherwise(folder, tmp_path):
    for number, words in enumerate(json.loads((folder / "masks.json").read_text())):
        path = folder / f"mask_{number}.keras"
        if "keras_version" not in json.loads((folder / "masked.json").read_text()):  # Keras 3
            with pytest.raises(ri.InputError, match=words):
                ri.load_model(path)
            continue
        model, weights = ri.load_model(path)
        assert_is_what_keras_had(model, weights, folder / f"mask_{number}.truth.npz")
        is_only_late = words == "drops the mask"  # in Keras 3.16, and not before
        told = (
            pytest.warns(match=words) if is_only_late else pytest.raises(ri.InputError, match=words)
        )
        with told:
            ri.save_model(tmp_path / "net.keras", model, weights)


def test_attention_weights_have_keras_names_and_order(folder):
    weights = ri.load_weights(folder / "attention.keras")
    assert same_arrays(weights, list(np.load(folder / "attention.npz").values()))
    assert weights.names[6].endswith("/attention_output/kernel")


def test_every_obstacle_is_in_one_error(folder):
    with pytest.raises(ri.InputError) as error:
        ri.load_model(folder / "many_obstacles.json")
    layers = [", dropout", "recurrent_dropout", "MultiHeadAttention", "selu", "NonNeg"]
    for words in [*layers, "one output", "training=True", "ExternalModel", "tff_backend.check"]:
        assert words in str(error.value)


@pytest.mark.parametrize("name", THEIRS)
def test_without_a_model_a_whole_file_keeps_the_layers_order(folder, name):
    _, weights = ri.load_model(folder / f"{name}.keras")
    legacy = ri.load_weights(folder / f"{name}.h5")
    assert same_arrays(legacy, weights)
    assert legacy.names == weights.names or name == "residual"  # Keras 3 has no "depthwise_kernel"
    assert same_arrays(ri.load_weights(folder / f"{name}.keras"), weights)
    assert len(ri.load_weights(folder / f"{name}.weights.h5")) == len(weights)  # no optimizer slots


def test_frozen_layers_and_penalties_arrive(folder):
    model, _ = ri.load_model(folder / "nested.keras")
    frozen = [not layer.trainable for layer in model.layers]
    assert frozen == [False, False, True, False, False, True, True, False]
    model, _ = ri.load_model(folder / "every_image_layer.h5")
    assert model.layers[1].kernel_regularizer == ri.regularizers.L2(0.01)
    assert model.layers[5].kernel_initializer == ri.initializers.HeNormal()
    assert model.layers[11].seed == 1


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("name", FINE_TUNED)
def test_a_model_set_up_for_fine_tuning_trains_as_in_keras(folder, name, suffix):
    facts = json.loads((folder / f"{name}.facts").read_text())
    if name == "thawed_in_sequential" and facts["trainable"] == 2:
        # Keras 2 does not save that a Sequential is frozen. Its own load_model finds 4 too.
        facts["trainable"] = 4
    assert_trains_like(facts, *ri.load_model(folder / (name + suffix)))


def test_training_false_is_read_as_the_version_that_wrote_it_means_it(folder, tmp_path):
    def dropout_rate(config):
        (tmp_path / "net.json").write_text(json.dumps(config))
        return ri.load_model(tmp_path / "net.json")[0].layers[2].rate

    config = json.loads((folder / "idle_dropout.json").read_text())
    for version, rate in [("2.14.0", 0), ("3.0.5", 0.5), ("3.15.1", 0.5), ("3.16.0", 0)]:
        assert dropout_rate(config | {"keras_version": version}) == rate
    if "keras_version" in config:  # only Keras 2 puts it in JSON, and not in get_config()
        assert dropout_rate(config["config"]) == 0
        return
    with pytest.raises(ri.InputError, match="expected Keras's version"):
        dropout_rate(config)
    del config["config"]["layers"][0]["config"]["optional"]  # as before Keras 3.13
    assert dropout_rate(config) == 0.5


def test_what_is_unsupported_is_refused_by_name(folder, tmp_path):
    cases = json.loads((folder / "unsupported.json").read_text())
    assert len(cases) > 20
    for words, architecture in cases.items():
        (path := tmp_path / "net.json").write_text(architecture)
        with pytest.raises(ri.InputError, match=rf"net\.json, .*{re.escape(words)}"):
            ri.load_model(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", OURS)
def test_keras_loads_our_files(folder, name, suffix):
    model, weights = OURS[name], weights_of(OURS[name])
    in_order = ri.load_model(folder / f"our_{name}.keras")[1]
    assert_is_what_keras_had(model, weights, folder / f"{name}{suffix}.loaded.npz", in_order)


WITHOUT_TENSORFLOW = """
import sys
import numpy as np
import refimpl as ri

for stem in sys.argv[1:]:
    ours = ri.predict(*ri.load_model(stem + ".keras"), np.load(stem + ".npz")["x"])
    np.save(stem + ".npy", ours)
assert not {"tensorflow", "keras"} & set(sys.modules)
"""


@pytest.mark.parametrize("version", VERSIONS)
def test_resnet50_and_mobilenet_v2_predict_as_keras_does(version, tmp_path, record_property):
    run_keras(version, tmp_path, {}, "save_applications")
    stems = [tmp_path / name for name in ("ResNet50", "MobileNetV2")]
    subprocess.run([sys.executable, "-c", WITHOUT_TENSORFLOW, *stems], check=True)
    gaps = []
    for stem in stems:
        logits = np.load(f"{stem}.npz")["y"]
        assert np.abs(logits[0] - logits[1]).max() > 1e-3  # the input still matters at the output
        gaps.append(np.abs(np.load(f"{stem}.npy") - logits).max())
    assert max(gaps) < 1e-5
    record_property(
        "summary", f"Keras {version}: ResNet50 {gaps[0]:.1e}, MobileNetV2 {gaps[1]:.1e}"
    )


@pytest.mark.real_data
@pytest.mark.parametrize("version", VERSIONS)
def test_public_files_predict_as_keras_does(version, data_folder, tmp_path, record_property):
    """Each version of Keras reads the files of its own generation."""
    public = data_folder / "keras"
    layers = [ri.Flatten(), ri.Dense(128, "relu"), ri.Dense(64, "relu"), ri.Dense(10, "softmax")]
    ri.save_model(tmp_path / "aimed.json", ri.Model(layers, (28, 28)))
    given = {
        2: {
            "whole": (public / "tensorspace_keras_seq_model.h5", None),
            "apart": (public / "tensorspace_topology.json", public / "tensorspace_weights.h5"),
        },
        3: {
            "whole": (public / "mnistmodels_mnist_model.keras", None),
            "apart": (tmp_path / "aimed.json", public / "aimed_model.weights.h5"),
        },
    }[version]
    run_keras(version, tmp_path, given, "load_given")
    gaps = [
        assert_is_what_keras_had(*ri.load_model(*files), tmp_path / f"{name}.loaded.npz")
        for name, files in given.items()
    ]
    record_property("summary", f"Public Keras {version} files: largest gap {max(gaps):.1e}")
