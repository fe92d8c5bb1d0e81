"""Shakespeare, from TFF's database and from LEAF's JSON, as the tokens of TFF's task."""

import json

import numpy as np
import pytest

import refimpl as ri
from parity_tests.data.samples import change_database, snippet, write_database
from refimpl.data.characters import BEGIN, CHARACTERS, END, PADDING, UNKNOWN

LINE = "To be, or not to be, that is the question:\nWhether 'tis nobler in the mind to suffer"


def spelled(tokens):
    marks = {PADDING: "·", UNKNOWN: "¿", BEGIN: "<", END: ">"}
    return "".join(marks.get(token) or CHARACTERS[token - 1] for token in tokens)


def shard(**users):
    return json.dumps({"user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()}})


@pytest.mark.tff
def test_shakespeare_is_tokenized_as_tff_s_task_does(tmp_path, monkeypatch):
    import tensorflow as tf
    import tensorflow_federated as tff

    from tff_backend import safe_runtime

    speeches = {
        "HAMLET": [LINE.encode(), b"", "Fiancée €".encode(), bytes(range(256))],
        "GHOST": [b"x" * length for length in (78, 79, 80, 160)],  # around a whole row
        "OPHELIA": [b"My lord?"],
    }
    datasets, baselines = tff.simulation.datasets, tff.simulation.baselines
    path = tmp_path / "shakespeare.sqlite"
    monkeypatch.setattr(datasets.shakespeare.download, "get_compressed_file", lambda **_: str(path))
    in_order = baselines.ClientSpec(num_epochs=1, batch_size=100, shuffle_buffer_size=1)

    def dataset(client):
        return tf.data.Dataset.from_tensor_slices({"snippets": speeches[client]})

    with safe_runtime():
        datasets.save_to_sql_client_data(list(speeches), dataset, str(path))
        for table in ("examples", "client_metadata"):
            splits = "CASE client_id WHEN 'OPHELIA' THEN 'test' ELSE 'train' END"
            change_database(path, f"UPDATE {table} SET split_name = {splits}")
        task = baselines.shakespeare.create_character_prediction_task(in_order, in_order).datasets
        for split, theirs in {"train": task.train_data, "test": task.test_data}.items():
            ours = ri.load_clients(path, split=split, scale=True)
            assert list(ours) == sorted(theirs.client_ids) != []
            for client in ours:
                snippets = theirs.create_tf_dataset_for_client(client)
                ((x, y),) = task.train_preprocess_fn(snippets).as_numpy_iterator()
                np.testing.assert_array_equal(ours[client].x, x)
                np.testing.assert_array_equal(ours[client].y, y)


def test_a_database_of_text_is_read_one_client_at_a_time(tmp_path):
    rows = [("train", "a", snippet(LINE.encode())), ("train", "b", snippet(b"Ay")[:-1])]
    clients = ri.load_clients(write_database(tmp_path / "plays.sqlite", rows), scale=True)
    text = f"<{LINE}>".ljust(162, "·")
    assert [spelled(row) for row in clients["a"].x] == [text[:80], text[81:161]]
    assert [spelled(row) for row in clients["a"].y] == [text[1:81], text[82:]]
    assert (clients.classes, clients.label_type) == (90, "sequence")
    with pytest.raises(ri.InputError, match=r"client 'b'.*snippets"):
        clients["b"]


def test_leaf_s_targets_are_its_window_moved_on_by_one(write):
    windows = [LINE[:80], LINE[1:81]], [LINE[80], LINE[81]]
    odd = ["é吹\0".ljust(80)], [" "]
    clients = ri.load_clients(write(shard(a=windows, b=odd, c=([], [])), "plays.json"), scale=True)
    assert [spelled(row) for row in clients["a"].x] == [LINE[:80], LINE[1:81]]
    assert [spelled(row) for row in clients["a"].y] == [LINE[1:81], LINE[2:82]]
    assert spelled(clients["b"].x[0]) == "¿¿¿".ljust(80)
    assert "in 1 of the rows" in clients.notes[-1]
    assert (clients.classes, clients["c"].x.shape) == (90, (0, 80))


@pytest.mark.parametrize(
    ("users", "options", "message"),
    [
        ({"a": (["To be", "o be"], [",", " "])}, {}, "user 'a', row 1: expected 5 characters"),
        ({"a": (["To be"], ["or"])}, {}, "row 0.*'or' in y"),
        ({"a": (["To be"], [",", " "])}, {}, "1 in x and 2 in y"),
        ({"a": (["To be"], [","]), "b": (["To"], [" "])}, {}, r"client 'b'.*shape \(5,\)"),
        ({"a": (["To be"], [","])}, {"label_type": "quantity"}, "a label for each step"),
    ],
)
def test_text_that_is_not_in_leaf_s_form_is_refused(write, users, options, message):
    with pytest.raises(ri.InputError, match=message):
        ri.load_clients(write(shard(**users), "plays.json"), **options)
