"""Saving and loading without Keras: round trips, matching arrays to a model, PyTorch's layouts."""

import itertools
import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, reject, strategies as st

import refimpl as ri
from parity_tests import strategies
from parity_tests.files.samples import (
    BRANCHES,
    EVERY_IMAGE_LAYER,
    RECURRENT,
    SQUARE,
    same_arrays,
    weights_of,
)
from refimpl.files.keras_writing import config_of


def save(path, arrays):
    arrays = {name: np.array(array, order="C") for name, array in dict(arrays).items()}
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)
    return path


def as_keras_spells_it(layer):
    """A frozen layer has no use for `training`, and a mean and a variance have one length."""
    if isinstance(layer, ri.BatchNormalization) and not layer.trainable:
        return replace(layer, training=True)
    if not (isinstance(layer, ri.Normalization) and layer.mean):
        return layer
    mean, variance = np.broadcast_arrays(layer.mean, layer.variance)
    return replace(layer, mean=mean, variance=variance)


def graph_of(model):
    """What it computes, whatever the order of its list and the name of a single input."""
    inputs = {each.name: index for index, each in enumerate(model.inputs)}
    labels = {}
    for node in (node for node in model.nodes if node.sources):
        uses = [inputs[it] if it in inputs else labels[it] for it in node.sources]
        owner = node.owner if node.layer.weight_shapes(node.inputs) else None
        layer = replace(node.layer, name=owner, inputs=None, shares=None)
        labels[node.name] = hash((layer, *uses))
    return labels[model.nodes[-1].name], [each[1:] for each in model.inputs], model.dtype


@pytest.mark.filterwarnings("ignore:.*from 3.16 on")
@given(
    model=st.sampled_from(["float32", "float64"]).flatmap(
        lambda dtype: strategies.models(ri.MeanSquaredError(), dtype)
    ),
    suffix=st.sampled_from([".keras", ".h5", ".safetensors", ".weights.h5", ".npz"]),
)
def test_any_model_comes_back_as_it_was_saved(tmp_path_factory, model, suffix):
    model = replace(model, layers=list(map(as_keras_spells_it, model.layers)))
    folder, weights = tmp_path_factory.getbasetemp(), weights_of(model)
    try:
        ri.save_model(folder / "any.json", model)
    except ri.InputError as error:
        assert error.expected in ("no mask", "training=True", "one use")
        reject()
    ri.save_model(path := folder / f"any{suffix}", model, weights.map(lambda it: it.copy("F")))
    assert ri.load_weights(path, model) == weights
    sources = [
        (folder / "any.json", path),
        *([] if suffix in (".weights.h5", ".npz") else [(path,)]),
    ]
    for back, its_weights in (ri.load_model(*files) for files in sources):
        assert graph_of(back) == graph_of(model)
        assert ri.Weights((name, its_weights[name]) for name in weights.names) == weights
        if not any(it.inputs or it.shares or isinstance(it, ri.Input) for it in model.layers):
            assert (back, its_weights) == (model, weights)


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".safetensors", ".weights.h5", ".npz"])
@pytest.mark.parametrize("model", [BRANCHES, RECURRENT], ids=["branches", "recurrent"])
def test_a_graph_gets_its_own_weights_back(tmp_path, model, suffix):
    weights = weights_of(model)
    ri.save_model(path := tmp_path / f"net{suffix}", model, weights)
    ri.save_model(tmp_path / "net.json", model)
    assert ri.load_weights(path, model) == weights
    back, its_weights = ri.load_model(tmp_path / "net.json", path)
    assert back.parameters != model.parameters  # they are in Keras's order
    assert all(np.array_equal(its_weights[name], array) for name, array in weights.items())


def test_keras_3_16s_training_false_reaches_later_layers_and_is_refused_beside_them(tmp_path):
    def rates(version, last_reads):
        drops = [ri.Dropout(0.5, name=name) for name in ("before", "idle")]
        last = ri.Dropout(0.5, name="last", inputs=[last_reads])
        config = config_of(ri.Model([*drops, last, ri.Add(inputs=["idle", "last"])], (3,)))
        idle = next(each for each in config["config"]["layers"] if each["name"] == "idle")
        idle["inbound_nodes"][0][0][3] = {"training": False}
        (tmp_path / "net.json").write_text(json.dumps(config | {"keras_version": version}))
        return [layer.rate for layer in ri.load_model(tmp_path / "net.json")[0].layers[:3]]

    assert rates("2.14.0", "idle") == rates("2.14.0", "before") == [0.5, 0, 0.5]
    assert rates("3.16.0", "idle") == [0.5, 0, 0]
    with pytest.raises(ri.InputError, match=r"layer last .* beside that of idle"):
        rates("3.16.0", "before")


def test_a_recurrent_kernel_is_not_taken_for_a_kernel():
    model = ri.Model([ri.GRU(2, use_bias=False)], (3, 2))
    kernel, recurrent = weights = weights_of(model)
    for scope in ("gru/gru_cell", "sequential/gru/gru_cell_4"):
        named = {f"{scope}/recurrent_kernel:0": recurrent, f"{scope}/kernel:0": kernel}
        assert ri.load_weights(named, model) == weights
    with pytest.raises(ri.InputError, match="another array's"):
        ri.load_weights({"rnn/recurrent_kernel": recurrent, "rnn/kernel": kernel}, model)


def test_masks_that_early_keras_3_spells_out_must_be_those_of_mask_zero(tmp_path):
    """Keras 3.0 to 3.15 list a NotEqual among the layers, and pass its output as `mask`."""

    def tensor(name):
        return {"class_name": "__keras_tensor__", "config": {"keras_history": [name, 0, 0]}}

    def entry(kind, name, *arguments, mask=None, **config):
        calls = [{"args": arguments, "kwargs": {"mask": mask}}] if arguments else []
        return {"class_name": kind, "config": {"name": name, **config}, "inbound_nodes": calls}

    def load(mask_zero, padding):
        layers = [
            entry("InputLayer", "x", batch_shape=[None, 4], dtype="int32"),
            entry(
                "Embedding", "words", tensor("x"), input_dim=5, output_dim=2, mask_zero=mask_zero
            ),
            entry("NotEqual", "real", tensor("x"), padding),
            entry("LSTM", "lstm", tensor("words"), mask=tensor("real"), units=2),
        ]
        config = {"layers": layers, "input_layers": ["x", 0, 0], "output_layers": ["lstm", 0, 0]}
        (tmp_path / "net.json").write_text(json.dumps(config))
        return ri.load_model(tmp_path / "net.json")[0]

    assert load(True, 0) == ri.Model(
        [ri.Embedding(5, 2, mask_zero=True, name="words"), ri.LSTM(2)], (4,)
    )
    for mask_zero, padding in [(False, 0), (True, 1)]:
        with pytest.raises(ri.InputError, match="another mask"):
            load(mask_zero, padding)


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        (".npz", lambda index, own: f"arr_{index}"),
        (".safetensors", lambda index, own: str(index)),
        (".npz", lambda index, own: f"{own}:0"),
        (".npz", lambda index, own: f"layer_{index // 2 + 1}/{own.split('/')[1]}"),
        (".safetensors", lambda index, own: f"fc{index // 2}.{own.split('/')[1]}"),
    ],
)
@pytest.mark.parametrize("arrange", [list, sorted])
def test_names_put_twelve_equal_layers_in_order(tmp_path, suffix, name, arrange):
    weights = weights_of(SQUARE)
    named = {name(index, own): array for index, (own, array) in enumerate(weights.items())}
    path = save(tmp_path / f"w{suffix}", {key: named[key] for key in arrange(named)})
    assert ri.load_weights(path, SQUARE) == weights


def test_without_a_model_the_files_own_names_and_types_stay(tmp_path):
    arrays = {"z": np.ones(2, "float16"), "step": np.array(3), "a": np.ones(1, ">f8")}
    weights = ri.load_weights(save(tmp_path / "w.npz", arrays))
    assert weights.names == ["z", "step", "a"]
    assert [array.dtype for array in weights] == ["float16", "int64", "float64"]


def test_equal_layers_with_no_order_are_refused(tmp_path):
    model = ri.Model([ri.Dense(3, use_bias=False), ri.Dense(3, use_bias=False)], (3,))
    arrays = dict(zip(["second/kernel", "first/kernel"], weights_of(model), strict=True))
    assert ri.load_weights(save(tmp_path / "w.npz", arrays), model) == weights_of(model)
    with pytest.raises(ri.InputError, match="first/kernel and second/kernel, alike"):
        ri.load_weights(save(tmp_path / "w.safetensors", arrays), model)


@pytest.mark.parametrize(
    "layers", [("fc1", "fc2", "fc"), ("fc_1", "fc_2", "fc"), ("in1", "hidden2", "out3")]
)
def test_numbers_order_equal_layers_only_if_all_are_numbered_alike(tmp_path, layers):
    model = ri.Model([ri.Dense(3, use_bias=False)] * 3, (3,))
    weights = weights_of(model)
    state = {f"{layer}.weight": kernel.T for layer, kernel in zip(layers, weights, strict=True)}
    assert ri.load_weights(save(tmp_path / "w.npz", state), model, layout="pytorch") == weights
    path = save(tmp_path / "w.safetensors", state)
    with pytest.raises(ri.InputError, match="tell layers apart"):
        ri.load_weights(path, model, layout="pytorch")
    with pytest.raises(ri.InputError, match="tell layers apart"):
        ri.load_weights(dict(sorted(state.items())), model, layout="pytorch")
    named = ri.Model([ri.Dense(3, use_bias=False, name=layer) for layer in layers], (3,))
    assert same_arrays(ri.load_weights(path, named, layout="pytorch"), weights)


def test_kerass_first_layer_of_a_kind_needs_no_number(tmp_path):
    model = ri.Model([ri.Dense(3, name=f"layer_{letter}") for letter in "abcdefghijkl"], (3,))
    path = save(tmp_path / "w.safetensors", weights_of(SQUARE).items())
    assert same_arrays(ri.load_weights(path, model), weights_of(SQUARE))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "bool"])
def test_a_quantized_kernel_is_refused(tmp_path, dtype):
    model = ri.Model([ri.Dense(2)], (3,))
    arrays = {"dense/kernel": np.ones((3, 2), dtype), "dense/bias": np.zeros(2)}
    for load in [
        lambda: ri.load_weights(save(tmp_path / "w.npz", arrays), model),
        lambda: ri.load_weights(save(tmp_path / "w.safetensors", arrays), model),
        lambda: ri.predict(model, arrays, np.ones((1, 3))),
        lambda: ri.NumpyBackend(ri.FedAvg(model)).initialize(arrays),
    ]:
        with pytest.raises(ri.InputError, match=rf"dense/kernel.*dtype {dtype}.*scale"):
            load()
    assert ri.load_weights(tmp_path / "w.npz")["dense/kernel"].dtype == dtype


def test_a_safetensors_file_keeps_its_architecture_under_the_key_of_format_1(tmp_path):
    ri.save_model(path := tmp_path / "net.safetensors", SQUARE, weights_of(SQUARE))
    with safetensors.safe_open(path, "numpy") as file:
        assert "refimpl.model.v1" in file.metadata()


def test_weights_of_another_model_are_refused(tmp_path):
    def model(*layers):
        return ri.Model(layers, (3,))

    for suffix in (".h5", ".weights.h5", ".npz"):
        saved = model(ri.Dense(2))
        ri.save_model(path := tmp_path / f"w{suffix}", saved, weights_of(saved))
        with pytest.raises(ri.InputError, match=r"expected 4 arrays .* got 2"):
            ri.load_weights(path, model(ri.Dense(2), ri.Dense(2)))
        with pytest.raises(ri.InputError, match=r"dense/kernel: expected shape \(3, 4\).*\(3, 2\)"):
            ri.load_weights(path, model(ri.Dense(4)))
        table = ri.Model([ri.Embedding(3, 2)], (1,))
        ri.save_model(path, table, weights_of(table))
        with pytest.raises(ri.InputError, match="kernel"):
            ri.load_weights(path, model(ri.Dense(2, use_bias=False)))


def channels_first_network(state, x):
    """What PyTorch documents for Conv2d, BatchNorm, flatten and Linear, on (n, c, h, w)."""

    def norm(name, x):
        mean, variance, scale, shift = (
            state[f"{name}.{part}"].reshape(-1, *[1] * (x.ndim - 2))
            for part in ("running_mean", "running_var", "weight", "bias")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + shift

    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 2), axis=(2, 3))
    x = np.einsum("nchwij,ocij->nohw", windows, state["features.0.weight"])
    x = np.maximum(norm("features.1", x + state["features.0.bias"][:, None, None]), 0)
    x = norm("flat_norm", x.reshape(len(x), -1))
    for name in ("fc1", "fc2"):
        x = np.tanh(x @ state[f"{name}.weight"].T + state[f"{name}.bias"])
    return x


@pytest.mark.parametrize("form", ["w.safetensors", "w.npz", "list.npz"])
def test_a_pytorch_state_dict_predicts_what_it_did(tmp_path, form):
    rng, state = np.random.default_rng(0), {}
    shapes = {"features.0": (2, 2, 2, 2), "features.1": (2,), "flat_norm": (12,)}
    for layer, shape in (shapes | {"fc1": (12, 12), "fc2": (12, 12)}).items():
        state[f"{layer}.weight"] = rng.normal(size=shape) / 2
        state[f"{layer}.bias"] = rng.normal(size=shape[0])
        if len(shape) == 1:
            state[f"{layer}.running_mean"] = rng.normal(size=shape)
            state[f"{layer}.running_var"] = rng.uniform(1, 2, shape)
            state[f"{layer}.num_batches_tracked"] = np.array(5)
    norm, dense = ri.BatchNormalization(epsilon=1e-5), ri.Dense(12, "tanh")
    layers = [ri.Conv2D(2, 2), norm, ri.ReLU(), ri.Flatten(), norm, dense, dense]
    model, x = ri.Model(layers, (4, 3, 2), "float64"), rng.normal(size=(5, 2, 4, 3))
    numbered = {f"arr_{index}": array for index, array in enumerate(state.values())}
    path = save(tmp_path / form, numbered if form == "list.npz" else state)

    weights = ri.load_weights(path, model, layout="pytorch")
    ours = ri.predict(model, weights, x.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(ours, channels_first_network(state, x), rtol=0, atol=1e-12)
    if form != "list.npz":
        with pytest.raises(ri.InputError, match="layout='pytorch'"):
            ri.load_weights(path, model)


def pytorch_windows(x, span, stride, padding, fill):
    """Of (n, height, width), padded alike on all sides as PyTorch documents."""
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (span, span), axis=(1, 2))
    return windows[:, ::stride, ::stride]


@pytest.mark.parametrize("kind", [ri.Conv2D, ri.MaxPooling2D, ri.AveragePooling2D])
def test_same_padding_loads_exactly_where_pytorch_computes_the_same(tmp_path, kind):
    rng, outcomes = np.random.default_rng(0), set()
    for size, span, stride in itertools.product(range(6, 12), range(1, 6), range(1, 4)):
        x, kernel = rng.normal(size=(20, size, size)), rng.normal(size=(span, span))
        if kind is ri.Conv2D:
            layers = [ri.Conv2D(1, span, stride, "same", use_bias=False)]
            weights = [kernel[:, :, None, None]]
        else:
            layers = [ri.Conv2D(1, 1, use_bias=False), kind(span, stride, "same")]
            weights = [np.ones((1, 1, 1, 1))]
        model = ri.Model(layers, (size, size, 1), "float64")
        ours = ri.predict(model, weights, x[..., None])[..., 0]
        agreements = []
        for padding in range(span // 2 + 1):
            fill = -np.inf if kind is ri.MaxPooling2D else 0
            windows = pytorch_windows(x, span, stride, padding, fill)
            if windows.shape[:3] == ours.shape:
                reduce = {ri.Conv2D: np.sum, ri.MaxPooling2D: np.max}.get(kind, np.mean)
                theirs = reduce(windows * kernel if kind is ri.Conv2D else windows, axis=(3, 4))
                agreements.append(np.allclose(ours, theirs))
        path = save(tmp_path / "w.npz", {"conv.weight": weights[0].transpose(3, 2, 0, 1)})
        if not all(agreements):
            with pytest.raises(ri.InputError, match="padding"):
                ri.load_weights(path, model, layout="pytorch")
        elif agreements:
            assert same_arrays(ri.load_weights(path, model, layout="pytorch"), weights)
        outcomes.add((stride > 1, all(agreements)))
    assert outcomes >= {(True, True), (True, False), (False, True)}


def test_a_pytorch_embedding_is_neither_transposed_nor_reordered(tmp_path):
    model = ri.Model([ri.Embedding(3, 3), ri.Flatten(), ri.Dense(2, use_bias=False)], (2,))
    table, kernel = weights_of(model)
    path = save(tmp_path / "w.safetensors", {"words.weight": table, "out.weight": kernel.T})
    assert same_arrays(ri.load_weights(path, model, layout="pytorch"), [table, kernel])


def test_a_reshape_that_pytorch_reads_otherwise_is_refused(tmp_path):
    model = ri.Model([ri.Dense(8, use_bias=False), ri.Reshape((2, 2, 2))], (3,))
    path = save(tmp_path / "w.npz", {"fc.weight": np.ones((8, 3))})
    with pytest.raises(ri.InputError, match=r"layer reshape.*channels first"):
        ri.load_weights(path, model, layout="pytorch")


def test_bfloat16_is_widened_exactly(tmp_path):
    header = b'{"w":{"dtype":"BF16","shape":[2],"data_offsets":[0,4]}}'
    content = len(header).to_bytes(8, "little") + header + b"\xc0\x3f\x20\xc1"
    (tmp_path / "w.safetensors").write_bytes(content)
    assert ri.load_weights(tmp_path / "w.safetensors")["w"].tolist() == [1.5, -10.0]

    with h5py.File(tmp_path / "w.weights.h5", "w") as file:  # as Keras 3 stores it
        file["layers/dense/vars/0"] = np.frombuffer(content[-4:], "V2")
        file["layers/dense/vars/0"].attrs["dtype"] = "bfloat16"
    assert ri.load_weights(tmp_path / "w.weights.h5")[0].tolist() == [1.5, -10.0]


def test_a_type_that_numpy_lacks_is_named(tmp_path):
    header = b'{"w":{"dtype":"F8_E4M3","shape":[2],"data_offsets":[0,2]}}'
    (tmp_path / "w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(2))
    with pytest.raises(ri.InputError, match="got F8_E4M3"):
        ri.load_weights(tmp_path / "w.safetensors")


@pytest.mark.parametrize(
    "encode",
    [
        lambda config: json.dumps(json.dumps(config)).encode(),
        lambda config: json.dumps(config["config"]).encode(),
        lambda config: json.dumps(config).encode("utf-16"),
        lambda config: json.dumps(config, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_architecture_json_loads_as_people_save_it(tmp_path, encode):
    (tmp_path / "net.json").write_bytes(encode(config_of(EVERY_IMAGE_LAYER)))
    assert ri.load_model(tmp_path / "net.json") == (EVERY_IMAGE_LAYER, None)


def test_fixed_statistics_are_saved_only_where_they_come_back(tmp_path):
    model = ri.Model([ri.BatchNormalization(training=False)], (3,))
    ri.save_model(tmp_path / "net.safetensors", model, weights_of(model))
    assert ri.load_model(tmp_path / "net.safetensors")[0] == model
    with pytest.raises(ri.InputError, match="got training=False"):
        ri.save_model(tmp_path / "net.keras", model, weights_of(model))


def test_content_decides_the_format_and_not_the_suffix(tmp_path):
    """Before TensorFlow 2.13, model.save("net.keras") wrote HDF5."""
    ri.save_model(tmp_path / "net.h5", SQUARE, weights_of(SQUARE))
    path = (tmp_path / "net.h5").rename(tmp_path / "net.keras")
    assert ri.load_model(path) == (SQUARE, weights_of(SQUARE))


def test_groups_named_on_windows_are_found(tmp_path):
    ri.save_model(path := tmp_path / "w.weights.h5", SQUARE, weights_of(SQUARE))
    with h5py.File(path, "r+") as file:
        for name in list(file["layers"]):
            file.move(f"layers/{name}", f"layers\\{name}")
    assert ri.load_weights(path, SQUARE) == weights_of(SQUARE)


@pytest.mark.parametrize(
    ("name", "layer", "weights", "words"),
    [
        ("net.pt", "dense", [[[1.0]]], "a name that ends in .keras"),
        ("net.json", "dense", [[[1.0]]], "expected no weights"),
        ("net.keras", "dense", None, "expected weights"),
        ("net.keras", "a/b", [[[1.0]]], "'a/b'"),
        ("net.keras", "dense", [[1.0]], "expected shape"),
        ("missing/net.npz", "dense", [[[1.0]]], "an existing folder"),
    ],
)
def test_a_refused_save_writes_nothing(tmp_path, name, layer, weights, words):
    model = ri.Model([ri.Dense(1, use_bias=False, name=layer)], (1,))
    with pytest.raises(ri.InputError, match=words):
        ri.save_model(tmp_path / name, model, weights)
    assert not list(tmp_path.iterdir())
