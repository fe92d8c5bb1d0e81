import itertools
import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from refimpl.cli.data_options import DataOptions
from refimpl.cli.main import main

pytestmark = pytest.mark.real_data
HEART = {"client": "dataset_location", "label": "heart_disease_status"}


def test_penguins_train_from_raw_columns(data_folder):
    path = str(data_folder / "tables/penguins.csv")
    data = DataOptions(path, client="island", label="species", missing="fill").load()
    backend = ri.NumpyBackend(
        ri.FedAvg(ri.zoo.softmax(data.input_shape, data.classes), ri.SGD(0.1))
    )
    state = backend.initialize()
    for round in range(30):
        state = backend.next(state, ri.sample_cohort(data.train, round)).state
    assert backend.evaluate(state, ri.sample_cohort(data.test)).pooled["accuracy"] > 0.9


def test_no_hospital_is_lost_unasked(data_folder):
    path = data_folder / "tables/heart_disease_uci.csv"
    with pytest.raises(ri.InputError, match="keeps 299 of 920"):
        ri.load_clients(path, **HEART)
    clients = ri.load_clients(path, **HEART, missing="fill")
    assert len(clients) == 4 and sum(map(len, clients.values())) == 920
    assert "id" not in clients.feature_names and clients.classes == 5


def test_writers(data_folder):
    data = DataOptions(str(data_folder / "femnist/writers.npz")).load()
    sizes = [sum(map(len, part.values())) for part in (data.train, data.test)]
    assert (len(data.train), sizes, data.classes) == (110, [14_697, 1_695], 62)


@pytest.mark.parametrize("model", ["softmax", "mlp"])
def test_the_defaults_learn_the_writers(data_folder, model):
    """The convolutional models take minutes; docs/evidence.md gives their figures."""
    flags = ["--data", str(data_folder / "femnist/writers.npz"), "--model", model, "--rounds", "6"]
    result = CliRunner().invoke(main, ["train", *flags, "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["rounds"][-1]["test_accuracy"] > 0.45


def test_a_leaf_shard(data_folder):
    path = data_folder / "femnist/leaf_shard.json"
    clients = ri.load_clients(path)
    for user, entry in json.loads(path.read_text())["user_data"].items():
        np.testing.assert_array_equal(clients[user].x, np.float32(entry["x"]))
        assert clients[user].y.tolist() == entry["y"]


def test_tff_s_sample(data_folder):
    examples = ri.Examples.pool(ri.load_clients(data_folder / "femnist/tff_sample.sqlite").values())
    assert examples.x.shape == (74, 28, 28) and np.median(examples.x) == 1


def test_fedavg_needs_far_fewer_rounds_than_fedsgd(fashion_folder):
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples/mcmahan.py"))
    lines = itertools.islice(script["table"](fashion_folder, target=0.62, limit=20), 2, 4)  # IID
    fedsgd, fedavg = (int(line.split("|")[3]) for line in lines)
    assert 3 * fedavg <= fedsgd
