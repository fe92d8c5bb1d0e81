import numpy as np
import pytest
from hypothesis import given, strategies as st

import refimpl as ri

SPLITS = [ri.partition.iid, ri.partition.uneven, ri.partition.dirichlet, ri.partition.shards]


def numbered(size, classes=10):
    return ri.Examples(np.arange(size)[:, None], np.arange(size) % classes)


def rows(clients):
    return [client.x.ravel().tolist() for client in clients.values()]


@given(st.sampled_from(SPLITS), st.integers(1, 20), st.integers(0, 100), st.integers(0, 2**32))
def test_every_example_goes_to_one_client_and_none_is_empty(split, count, spare, seed):
    clients = split(numbered(2 * count + spare), count, seed=seed)
    pooled = ri.Examples.pool(clients.values())
    assert list(clients) == list(range(count)) and all(map(len, clients.values()))
    assert sorted(pooled.x.ravel()) == list(range(2 * count + spare))
    assert (pooled.y == pooled.x.ravel() % 10).all()


@pytest.mark.parametrize("split", SPLITS)
def test_the_seed_alone_decides(split):
    first, again, other = (rows(split(numbered(200), seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_uneven_sizes_span_the_ratio():
    sizes = sorted(map(len, ri.partition.uneven(numbered(10_000), ratio=5).values()))
    assert len(set(sizes)) == 10 and sizes[-1] / sizes[0] == pytest.approx(5, rel=0.02)


def test_two_shards_give_each_client_at_most_two_classes():
    counts = ri.partition.label_table(ri.partition.shards(numbered(6000), 100)).counts
    assert set(counts.sum(axis=1)) == {60} and set((counts > 0).sum(axis=1)) == {1, 2}


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_distribution_s_variance(alpha):
    clients = ri.partition.dirichlet(numbered(400_000, 400), 5, alpha=alpha)
    shares = ri.partition.label_table(clients).counts / 1000
    assert shares.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.15)


def test_one_hot_labels_split_as_their_classes_do():
    examples = numbered(100)
    one_hot = ri.Examples(examples.x, np.eye(10)[examples.y])
    assert rows(ri.partition.shards(one_hot)) == rows(ri.partition.shards(examples))


def test_by_column_keeps_ids_and_row_order():
    clients = ri.partition.by_column(numbered(4), ["7", "007", "7", "007"])
    assert list(clients) == ["007", "7"] and rows(clients) == [[1, 3], [0, 2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ri.partition.iid(numbered(3), 4), "at most 3"),
        (lambda: ri.partition.shards(numbered(5), 3), "shards: expected at most 5"),
        (lambda: ri.partition.iid((np.zeros(3), np.zeros(3))), "Examples"),
        (lambda: ri.partition.dirichlet(numbered(30), alpha=0), "alpha"),
        (lambda: ri.partition.shards(ri.Examples(np.ones(30), np.full(30, 0.5))), "not classes"),
        (lambda: ri.partition.by_column(numbered(2), ["a"]), "each of 2 rows"),
        (lambda: ri.partition.by_column(numbered(2), ["a", None]), "1 without"),
    ],
)
def test_impossible_splits_are_refused(call, message):
    with pytest.raises(ri.InputError, match=message):
        call()


def test_the_label_table_shows_names_as_text():
    clients = ri.load_clients((np.eye(3), ["[red]cat", "<b>", "[red]cat"]), client=["b", "a", "b"])
    table = ri.partition.label_table(clients)
    assert table.counts.tolist() == [[1, 0], [0, 2]]
    assert "[red]cat" in str(table) and "<b>" not in table._repr_html_()


def test_a_large_label_table_fits_a_screen():
    lines = str(ri.partition.label_table(ri.partition.iid(numbered(6200, 62), 100))).splitlines()
    assert len(lines) < 50 and lines[-2].split()[:3] == ["60", "more", "3720"]
