"""Examples with several labels: sequences, tags, and an autoencoder's inputs."""

import numpy as np
import pytest

import refimpl as ri
from refimpl.data.chance import chance
from refimpl.data.federation import DataOptions

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(200, size=(12, 301), dtype=np.uint8)  # as wide and as small as pixels
X = RNG.normal(size=(12, 5))
TAGS = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]] * 4)


@pytest.mark.parametrize("scale", [None, True])
def test_tokens_are_never_scaled(scale):
    x, y = TOKENS[:, :-1].copy(), TOKENS[:, 1:]
    x[:, 0] = 250  # it begins each row, and so is no label
    clients = ri.load_clients((x, y), scale=scale)
    assert (clients.label_type, clients.classes) == ("sequence", 251)
    np.testing.assert_array_equal(clients["all"].x, x)
    np.testing.assert_array_equal(clients["all"].y, y)


@pytest.mark.parametrize(
    ("y", "asked", "label_type", "classes"),
    [
        (TAGS, None, "tags", 3),
        (TAGS, "quantity", None, None),
        (TAGS, "sequence", "sequence", 2),
        (np.eye(3)[TAGS[:, 0]], None, None, 3),
        (np.eye(3)[TAGS[:, 0]], "tags", "tags", 3),
        (np.eye(4)[TAGS], "sequence", "sequence", 2),
        (7 * TAGS, None, None, None),
    ],
)
def test_what_a_row_of_labels_is_taken_for(y, asked, label_type, classes):
    clients = ri.load_clients((X[..., None], y), label_type=asked)
    assert (clients.label_type, clients.classes) == (label_type, classes)
    assert clients["all"].y.shape == (12, 3)


def test_test_examples_with_one_tag_each_still_have_tags(tmp_path):
    np.savez(path := tmp_path / "tags.npz", x_train=X, y_train=TAGS, x_test=X[:3], y_test=np.eye(3))
    np.testing.assert_array_equal(DataOptions(str(path)).load().test["all"].y, np.eye(3))


def test_an_autoencoder_s_labels_are_its_inputs_after_scaling():
    images = RNG.integers(100, size=(12, 4, 4), dtype=np.uint8)
    examples = ri.load_clients((images, np.arange(12) * 9), label_type="inputs", scale=True)["all"]
    np.testing.assert_array_equal(examples.y, images / np.float32(255))


@pytest.mark.parametrize("y", [TAGS, TAGS @ [[4, 1], [2, 1], [3, 1]]], ids=["tags", "sequence"])
def test_shards_go_by_the_first_of_several_labels(y):
    clients = ri.partition.shards(ri.Examples(X, y), 3, per_client=1)
    assert [len(np.unique(each.y, axis=0)) for each in clients.values()] == [1, 1, 1]


@pytest.mark.parametrize(
    ("loss", "y", "logits"),
    [
        (ri.BinaryCrossentropy(True), TAGS, np.log([1 / 2] * 3)),
        (
            ri.SparseCategoricalCrossentropy(True, masked_tokens=[0]),
            np.array([[1, 1, 2], [1, 0, 0]] * 6),
            np.log([2, 3, 1]),
        ),
    ],
)
def test_chance_is_the_score_of_a_model_that_knows_only_frequencies(loss, y, logits):
    x = np.zeros((12, 1) if y is TAGS else (12, 3, 1))
    backend = ri.NumpyBackend(ri.FedAvg(ri.Model([ri.Dense(3)], x.shape[1:]), loss=loss))
    scores = backend.evaluate(backend.initialize([np.zeros((1, 3)), logits]), [[(x, y)]]).pooled
    assert chance(loss, y) == pytest.approx((scores["loss"], scores["accuracy"]))
