"""Arrays, .npz, IDX, LEAF, and TFF's SQLite and HDF5."""

import gzip
import json

import h5py
import numpy as np
import pytest

import refimpl as ri
from parity_tests.data.samples import (
    change_database,
    example,
    field,
    idx_bytes,
    plain,
    varint,
    write_database,
)
from refimpl.data.formats.tf_example import feature_values, parse_features

X, Y = np.array([[0.5, 1], [2, 3], [4, 5]]), np.array([2, 0, 1])
OWNERS = ["b", "a", "b"]
PARTS = {"a": (X[[1]], Y[[1]]), "b": (X[[0, 2]], Y[[0, 2]])}
EXPECTED = {"a": ([[2, 3]], [0]), "b": ([[0.5, 1], [4, 5]], [2, 1])}
IMAGES = np.random.default_rng(0).integers(256, size=(3, 28, 28), dtype=np.uint8)


def shard(*users, **changes):
    data = {user: dict(zip("xy", EXPECTED[user], strict=True)) for user in users}
    sizes = [len(entry["y"]) for entry in data.values()]
    return json.dumps({"users": users, "num_samples": sizes, "user_data": data} | changes)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ((X, Y), {"client": OWNERS}),
        (ri.Examples(X, Y.astype(float)), {"client": np.array(OWNERS, "S")}),
        (PARTS, {}),
        ({"X": X, "labels": Y, "client": OWNERS}, {}),
        (
            {"p": X[:, 0], "q": X[:, 1], "r": Y, "s": OWNERS},
            {"features": ["p", "q"], "label": "r", "client": "s"},
        ),
    ],
)
def test_arrays_in_every_arrangement(source, options):
    clients = ri.load_clients(source, **options)
    assert plain(clients) == EXPECTED and clients.classes == 3 and clients["a"].y.dtype == np.int32


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ((X, Y[:2]), {}, "one label for each row"),
        ((X, Y), {"client": ["a"]}, "each of 3 rows"),
        ((X, Y), {"client": ["a", None, "b"]}, "client: 1"),
        ((X, Y), {"label": "y"}, "no --label"),
        ((X * [1, np.nan], Y), {"client": OWNERS}, r"x: 3 \(a 1, b 2\)"),
        ((X * [1, np.inf], Y), {}, "infinity in row 0"),
        (([[1, 2], [3]], [0, 1]), {}, "equally long rows"),
        ({"a": (X, Y), "b": (X[:, :1], Y)}, {}, r"client 'b'.*shape \(2,\)"),
        ({"p": X, "q": Y}, {}, "p, q.*--label"),
        ((X, Y), {"split": "test"}, "the split 'test'"),
        (X, {}, "a pair"),
    ],
)
def test_bad_arrays_are_refused(source, options, message):
    with pytest.raises(ri.InputError, match=message):
        ri.load_clients(source, **options)


def test_npz_with_splits_and_a_list_of_writers(tmp_path):
    path = tmp_path / "writers.npz"
    train = {"train_pixels": IMAGES, "train_label": Y, "train_writer": [0, 1, 0]}
    np.savez(path, writers=["b", "a"], **train, x_test=IMAGES[:1], y_test=Y[:1])
    clients = ri.load_clients(path)
    np.testing.assert_array_equal(clients["a"].x, IMAGES[[1]] / np.float32(255))
    np.testing.assert_array_equal(ri.load_clients(path, scale=False)["b"].x, IMAGES[[0, 2]])
    assert ri.load_clients(path, split="test", like=clients)["all"].x.max() == 1


def test_one_npz_for_each_client(tmp_path):
    for client, (x, y) in PARTS.items():
        np.savez(tmp_path / client, x=x, y=y)
    assert plain(ri.load_clients(tmp_path)) == EXPECTED


def test_idx_plain_or_gzipped(write):
    images = write(gzip.compress(idx_bytes(IMAGES)), "train-images-idx3-ubyte.gz")
    write(gzip.compress(idx_bytes(Y.astype(np.uint8))), "train-labels-idx1-ubyte.gz")
    write(idx_bytes(IMAGES[:1]), "t10k-images.idx3-ubyte")
    write(idx_bytes(np.uint8([7])), "t10k-labels.idx1-ubyte")
    for source in (images, images.parent):
        assert plain(ri.load_clients(source, scale=False)) == {"all": (IMAGES.tolist(), Y.tolist())}
    assert ri.load_clients(images.parent, split="test")["all"].y.tolist() == [7]


def test_leaf_shards_in_folders(write):
    write(shard("b"), "train/0.json", "utf-8-sig")
    write(shard("a").replace("[[2, 3]]", '[["2", "3"]]').replace("[0]", '["0"]'), "test/0.json")
    folder = write(shard("a"), "train/1.json").parent.parent
    assert plain(ri.load_clients(folder)) == EXPECTED
    assert plain(ri.load_clients(folder, split="test")) == {"a": EXPECTED["a"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (shard("a", num_samples=[5]), "the 5 examples that are listed"),
        (shard("a", users=["z"]), "user 'z'"),
        (shard("a").replace("[[2, 3]]", '["To be"]'), "token numbers"),
        ('{"config": {}}', "the key user_data"),
        ("[" * 100_000, "a JSON document"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_leaf_shards_are_refused(write, text, message):
    with pytest.raises(ri.InputError, match=message):
        ri.load_clients(write(text, "shard.json"))


def test_examples_may_hold_unpacked_values_in_any_order():
    integers = field(3, b"\x08" + varint(300) + b"\x08" + varint(-2))
    floats = field(2, b"".join(b"\x0d" + np.float32(value).tobytes() for value in (0.5, 2)))
    entries = field(1, field(2, integers) + field(1, b"n")) + field(
        1, field(1, b"f") + field(2, floats)
    )
    found = {name: feature_values(each) for name, each in parse_features(field(1, entries)).items()}
    assert found["n"].tolist() == [300, -2] and found["f"].tolist() == [0.5, 2]


@pytest.mark.parametrize("order", [[1, 0, 2], [0, 1, 2]], ids=["by client", "interleaved"])
def test_sqlite_rows_keep_their_order(tmp_path, order):
    rows = [("train", OWNERS[i], example(X[i], int(Y[i]))) for i in order]
    path = write_database(tmp_path / "a ?#b.sqlite", [("test", "o'b", example([9, 9], 0)), *rows])
    assert plain(ri.load_clients(path)) == EXPECTED and ri.load_clients(path).classes == 3
    assert plain(ri.load_clients(path, split="test")) == {"o'b": ([[9, 9]], [0])}


def test_sqlite_reads_only_the_client_asked_for(tmp_path):
    rows = [("s", "a", example(X[1], 0)), ("s", "b", example(X[0], 2)[:-3]), ("s", "c", b"")]
    path = write_database(tmp_path / "clients.sqlite", rows)
    change_database(path, "DELETE FROM examples WHERE client_id = 'c'")
    clients = ri.load_clients(path)
    assert clients["a"].x.tolist() == [[2, 3]]
    with pytest.raises(ri.InputError, match=r"client 'b'.*Error parsing"):
        clients["b"]
    with pytest.raises(ri.InputError, match=r"client 'c'.*1 listed examples, got 0"):
        clients["c"]


def test_hdf5_reads_only_the_client_asked_for(tmp_path):
    with h5py.File(path := tmp_path / "fed_train.h5", "w") as file:
        for client, (x, y) in PARTS.items():
            file[f"examples/{client}/pixels"], file[f"examples/{client}/label"] = x, y
    assert plain(ri.load_clients(path)) == EXPECTED and ri.load_clients(path).classes == 3
    with h5py.File(path, "a") as file:
        file.create_dataset("examples/huge/pixels", (10**9, 784), "f4", chunks=(1, 784))
        file["examples/linked"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
    clients = ri.load_clients(path)
    assert clients["a"].x.tolist() == [[2, 3]]
    for client, message in {"huge": "a claim of", "linked": "a link"}.items():
        with pytest.raises(ri.InputError, match=message):
            clients[client]


@pytest.mark.tff
def test_a_database_from_tff_s_own_writer(tmp_path):
    import tensorflow as tf
    import tensorflow_federated as tff

    pixels, labels = IMAGES / np.float32(255), {"b": [61, 0, 200], "a": [1, 2, 3]}

    def dataset(client):
        return tf.data.Dataset.from_tensor_slices({"pixels": pixels, "label": labels[client]})

    path = str(tmp_path / "clients.sqlite")
    tff.simulation.datasets.save_to_sql_client_data(list(labels), dataset, path)
    assert plain(ri.load_clients(path)) == {id: (pixels.tolist(), y) for id, y in labels.items()}


@pytest.mark.tff
def test_cifar_100_is_read_as_tff_reads_it(tmp_path, monkeypatch):
    import tensorflow as tf
    import tensorflow_federated as tff

    from tff_backend import safe_runtime

    datasets, path = tff.simulation.datasets, tmp_path / "cifar100.sqlite"
    synthetic = datasets.cifar100.get_synthetic()

    def as_stored(client):
        dataset = synthetic.create_tf_dataset_for_client(client)
        return dataset.map(lambda example: {k: tf.cast(v, tf.int64) for k, v in example.items()})

    with safe_runtime():
        datasets.save_to_sql_client_data(synthetic.client_ids, as_stored, str(path))
    for table in ("examples", "client_metadata"):
        splits = "CASE client_id WHEN 'synthetic1' THEN 'train' ELSE 'test' END"
        change_database(path, f"UPDATE {table} SET split_name = {splits}")
    monkeypatch.setattr(datasets.cifar100.download, "get_compressed_file", lambda **_: str(path))
    for split, theirs in zip(["train", "test"], datasets.cifar100.load_data(), strict=True):
        ours = ri.load_clients(path, split=split)
        (client,) = theirs.client_ids
        (batch,) = theirs.create_tf_dataset_for_client(client).batch(100).as_numpy_iterator()
        assert (list(ours), ours.classes) == ([client], 100)
        np.testing.assert_array_equal(ours[client].x, batch["image"] / np.float32(255))
        np.testing.assert_array_equal(ours[client].y, batch["label"])


def test_counting_classes_converts_no_image(tmp_path, monkeypatch):
    def message(**features):
        lists = {k: field(3, field(1, b"".join(map(varint, v)))) for k, v in features.items()}
        entries = (field(1, field(1, k.encode()) + field(2, v)) for k, v in lists.items())
        return field(1, b"".join(entries))

    image = [100] * 3072
    cifar = [("train", c, message(image=image, label=[7], coarse_label=[1])) for c in "abc"]
    write_database(tmp_path / "cifar.db", [*cifar, ("train", "d", b"never parsed")])
    assert ri.load_clients(tmp_path / "cifar.db").classes == 100
    assert ri.load_clients(tmp_path / "cifar.db", label="coarse_label").classes == 20

    own = [("train", c, message(image=image, label=[n])) for n, c in enumerate("abc")]
    clients = ri.load_clients(write_database(tmp_path / "own.db", own), scale=True)
    assert clients["a"].x.max() == 100 / 255
    sizes = []

    def watched(feature):
        sizes.append((values := feature_values(feature)).size)
        return values

    monkeypatch.setattr("refimpl.data.formats.tff_sqlite.feature_values", watched)
    assert (clients.classes, sizes) == (3, [1, 1, 1])
