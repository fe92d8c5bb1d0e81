"""Weights that are split over several files load as the whole does, and only from one folder."""

import json
import shutil

import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

import refimpl as ri
from parity_tests.files.samples import SQUARE, weights_of
from parity_tests.files.test_against_keras import run_keras
from refimpl.cli.main import main
from refimpl.files import reading

WEIGHTS = weights_of(SQUARE)
NO_SHARDS = [1, [[]], "", "..", "a\0", "a" * 999, "index.json", list(map(str, range(1001)))]


@pytest.fixture
def index(tmp_path):
    """As Hugging Face writes it."""
    (folder := tmp_path / "net").mkdir()
    weight_map = {}
    for number in range(3):
        file, arrays = f"model-{number + 1:05}-of-00003.safetensors", WEIGHTS.items()[number::3]
        save_file(dict(arrays), folder / file)
        weight_map |= {name: file for name, _ in arrays}
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return path


def first_shard(index):
    return index.with_name("model-00001-of-00003.safetensors")


def test_safetensors_shards_load_by_their_index_or_folder(index, tmp_path):
    assert ri.load_weights(index, SQUARE) == ri.load_weights(index.parent) == WEIGHTS
    ri.save_model(tmp_path / "net.json", SQUARE)
    assert ri.load_model(tmp_path / "net.json", index) == (SQUARE, WEIGHTS)


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "linked folder"])
def test_an_index_cannot_lead_out_of_its_folder(index, tmp_path, way):
    shard = first_shard(index)
    outside = shard.rename(tmp_path / shard.name)
    (index.parent / "link").symlink_to(outside)
    (index.parent / "up").symlink_to(tmp_path)
    names = {"relative": f"../{shard.name}", "absolute": str(outside), "link": "link"}
    name = names.get(way, f"up/{shard.name}")
    index.write_text(index.read_text().replace(json.dumps(shard.name), json.dumps(name)))
    with pytest.raises(ri.InputError, match="shards in its own folder"):
        ri.load_weights(index)


def test_a_folder_of_links_to_one_other_folder_loads(index, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(index.parent.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(file.with_name(f"blob{number}")))
    assert ri.load_weights(snapshot) == WEIGHTS


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda shard: shard.unlink(), "no such file"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-1]), "cut short"),
        (lambda shard: save_file(dict(WEIGHTS.items()[3::3]), shard), "got no dense/kernel"),
        (lambda shard: save_file(dict(WEIGHTS.items()), shard), "got also dense/bias"),
    ],
)
def test_a_shard_that_is_not_as_listed_is_named(index, damage, words):
    damage(first_shard(index))
    with pytest.raises(ri.InputError, match=f"00001-of-00003.*{words}"):
        ri.load_weights(index)


@pytest.mark.parametrize(
    "weight_map",
    [{}, [], None, *({"w": files} for files in NO_SHARDS)],
)
def test_a_mangled_index_is_an_input_error(tmp_path, weight_map):
    (path := tmp_path / "index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ri.InputError, match=r"index\.json"):
        ri.load_weights(path)


def test_the_limit_on_content_counts_the_shards_and_not_the_index(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "ALWAYS_ALLOWED_BYTES", 0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["layers/dense/vars/0"] = np.eye(100)
    weight_map = {"/layers/dense/vars": ["a.h5"]}
    (index := tmp_path / "net.weights.json").write_text(json.dumps({"weight_map": weight_map}))
    assert np.array_equal(ri.load_weights(index)["dense/kernel"], np.eye(100))

    shutil.copy(tmp_path / "a.h5", tmp_path / "b.h5")
    index.write_text(index.read_text().replace('"a.h5"', '"a.h5", "b.h5"'))
    with pytest.raises(ri.InputError, match="each array in one shard"):
        ri.load_weights(index)


@pytest.mark.keras3
def test_keras_shards_hold_what_its_whole_file_does(tmp_path):
    run_keras(3, tmp_path, {}, "save_shards")
    for name in ("twelve_alike", "nested", "towers"):
        assert len(list(tmp_path.glob(f"{name}_*.weights.h5"))) > 3
        model, weights = ri.load_model(whole := tmp_path / f"{name}.keras")
        assert ri.load_model(whole, tmp_path / f"{name}.weights.json") == (model, weights)
    with pytest.raises(ri.InputError, match="one index"):
        ri.load_weights(tmp_path)


def test_no_command_writes_over_a_shard_of_its_input(index):
    before = first_shard(index).read_bytes()
    line = ["convert", str(index), str(first_shard(index)), "--to", "pytorch"]
    result = CliRunner().invoke(main, line)
    assert result.exit_code == 2 and "read as part of" in " ".join(result.output.split())
    assert first_shard(index).read_bytes() == before
