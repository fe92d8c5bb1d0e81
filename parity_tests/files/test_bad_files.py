"""Damaged, mislabelled and oversized files get an error that names them, in little memory."""

import io
import json
import pickle
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given, strategies as st
from numpy.lib import format as npy

import refimpl as ri
from parity_tests.files.samples import EVERY_IMAGE_LAYER, weights_of
from refimpl.files import reading
from refimpl.files.keras_config import model_from_config
from refimpl.files.keras_writing import config_of

MODEL = ri.Model([ri.Dense(2)], (3,))
NAMES = ["net.keras", "net.h5", "net.weights.h5", "net.npz", "net.safetensors", "net.json", "run"]


def save(path):
    if path.name == "run":
        recipe = ri.FedAvg(MODEL)
        ri.save_checkpoint(path, ri.NumpyBackend(recipe).initialize(weights_of(MODEL)), recipe)
    else:
        ri.save_model(path, MODEL, None if path.suffix == ".json" else weights_of(MODEL))
    return path.read_bytes()


def refusal(path):
    load = ri.load_model if path.suffix == ".json" else ri.load_weights
    tracemalloc.start()
    try:
        with pytest.raises(ri.InputError) as error:
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()
    assert error.value.where.startswith(str(path))
    return str(error.value)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_cut_short_or_empty_is_refused(tmp_path, name):
    content = save(path := tmp_path / name)
    for size in np.linspace(12, len(content) - 1, 9, dtype=int):
        path.write_bytes(content[:size])
        assert "cut short" in refusal(path)
    path.write_bytes(b"")
    assert "an empty file" in refusal(path)


@pytest.mark.parametrize("name", ["net.keras", "net.npz", "run"])
def test_a_changed_byte_in_an_archive_never_changes_the_weights(tmp_path, name):
    content = save(path := tmp_path / name)
    assert ri.load_weights(path, MODEL) == weights_of(MODEL)
    for position in np.linspace(0, len(content) - 1, 150, dtype=int):
        damaged = bytearray(content)
        damaged[position] ^= 0x41
        path.write_bytes(damaged)
        try:
            assert ri.load_weights(path, MODEL) == weights_of(MODEL)
        except ri.InputError as error:
            assert error.where.startswith(str(path))


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(content := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def npy_header(shape, dtype="<f4"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(content := io.BytesIO(), header)
    return content.getvalue()


def safetensors_with(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(4)


HUGE = {"w": {"dtype": "F32", "shape": [10**11], "data_offsets": [0, 4 * 10**11]}}
BAD = {
    "page.h5": (b"<!DOCTYPE html><html>", "starts with b'<!DOCTYPE"),
    "pointer.keras": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "pickled.npz": (pickle.dumps([np.ones(2)]), "got a pickle"),
    "torch.pt": (zipped({"archive/data.pkl": b""}), "got a PyTorch pickle"),
    "objects.npz": (zipped({"a.npy": npy_header((1,), "|O")}), "pickled Python objects"),
    "objects.npy": (npy_header((1,), "|O"), "pickled Python objects"),
    "text.npy": (npy_header((1,), "<U1") + bytes(4), "expected numbers"),
    "claims.npz": (zipped({"a.npy": npy_header((10**6, 10**5))}), "400,000,000,000 bytes"),
    "claims.npy": (npy_header((10**12,), "<U0"), "1,000,000,000,000 bytes"),
    "claims.safetensors": (safetensors_with(HUGE), "a whole safetensors file"),
    "garbled.npy": (npy_header((1,)).replace(b"}", b"("), "cut short or damaged"),
    "bzip2.npz": (zipped({"a.npy": b""}, zipfile.ZIP_BZIP2), "another compression"),
    "photos.npz": (zipped({"cat.jpg": b""}), "cat.jpg"),
    "half.keras": (zipped({"config.json": json.dumps(config_of(MODEL))}), "model.weights.h5"),
    "long.keras": (zipped({"config.json": b" " * 9 * 2**20}), "bytes of JSON"),
    "other.json": (b'{"users": []}', "JSON with the keys ['users']"),
    "deep.json": (b"[" * 100_000, "RecursionError"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_wrong_file_is_named_for_what_it_is(tmp_path, name):
    content, words = BAD[name]
    (tmp_path / name).write_bytes(content)
    assert words in refusal(tmp_path / name)


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    assert "no such file" in refusal(tmp_path / "net.h5")
    assert "got a folder" in refusal(tmp_path)


def test_an_archive_that_unpacks_too_far_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(path := tmp_path / "zeros.npz", np.zeros(2**19))
    assert not ri.load_weights(path)[0].any()
    monkeypatch.setattr(reading, "ALWAYS_ALLOWED_BYTES", 2**20)
    assert "a claim of 4,194,432" in refusal(path)


@pytest.mark.parametrize(
    ("words", "dataset"),
    [
        ("a claim of 40,000,000,000", {"shape": (10**5, 10**5), "chunks": (10, 10)}),
        ("a claim of 2,000,000,000", {"shape": (1,), "maxshape": (None,), "chunks": (5 * 10**8,)}),
        ("never written", {"shape": (3, 2)}),
        ("never written", {"shape": (10**7,), "chunks": (1,)}),
        ("another file", {"shape": (3, 2), "external": [("beside.bin", 0, 24)]}),
        ("expected numbers", {"data": ["text"], "dtype": h5py.string_dtype()}),
    ],
)
def test_an_hdf5_dataset_is_judged_before_it_is_read(tmp_path, words, dataset):
    with h5py.File(path := tmp_path / "net.weights.h5", "w") as file:
        file.create_dataset("layers/dense/vars/0", **{"dtype": "f4"} | dataset)
    assert words in refusal(path)


def test_a_compressed_hdf5_dataset_is_read(tmp_path):
    with h5py.File(path := tmp_path / "net.weights.h5", "w") as file:
        file.create_dataset(
            "layers/dense/vars/0", data=np.eye(5), chunks=(2, 3), compression="gzip"
        )
    assert np.array_equal(ri.load_weights(path)["dense/kernel"], np.eye(5))


def test_a_link_to_another_file_is_not_followed(tmp_path):
    save(other := tmp_path / "other.weights.h5")
    with h5py.File(path := tmp_path / "net.weights.h5", "w") as file:
        file["layers"] = h5py.ExternalLink(other, "layers")
    assert "expected Keras's weights" in refusal(path)


def test_a_huge_architecture_is_refused_before_any_weights_exist(tmp_path):
    config = config_of(MODEL)
    config["config"]["layers"][1]["config"]["units"] = 10**12
    (tmp_path / "net.json").write_text(json.dumps(config))
    assert "at most 1,000,000,000 values" in refusal(tmp_path / "net.json")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"module": "my_layers"}, "got my_layers.Dense"),
        ({"config": {"units": 2, "name": "d", "lora_rank": 4}}, "layer d, lora_rank"),
        ({"config": {"units": 2, "name": "d", "an_option_to_come": False}}, "an_option_to_come"),
    ],
)
def test_an_unknown_class_or_option_is_never_passed_over(change, words):
    config = config_of(MODEL)
    config["config"]["layers"][1] |= change
    with pytest.raises(ri.InputError, match=words):
        model_from_config(config)


@given(st.data())
def test_a_mangled_architecture_gives_a_model_or_an_input_error(data):
    config = config_of(EVERY_IMAGE_LAYER)
    assert model_from_config(config) == EVERY_IMAGE_LAYER
    node = data.draw(st.sampled_from([config, config["config"], *config["config"]["layers"]]))
    if "config" in node and data.draw(st.integers(0, 3)):
        node = node["config"]
    strange = [None, -1, 1e400, 10**400, "x", [], [[]], {}, {"class_name": "x"}, True]
    node[data.draw(st.sampled_from(list(node)))] = data.draw(st.sampled_from(strange))
    try:
        assert isinstance(model_from_config(config, "net.json"), ri.Model)
    except ri.InputError as error:
        assert error.where.startswith("net.json")
