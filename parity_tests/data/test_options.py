"""From the commands' options to training and test clients."""

import click
import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from refimpl.cli.data_options import DataOptions, data_options


@pytest.fixture
def people(write):
    rows = "".join(f"{'ab'[i % 2]},{i % 3},{3000 + 7 * i},{i % 2}\n" for i in range(100))
    return {"data": str(write("site,y,grams,on\n" + rows)), "client": "site", "label": "y"}


def pooled(clients):
    return ri.Examples.pool(clients.values())


def test_flags_arrive_as_one_record():
    received = []
    command = click.command()(data_options(lambda data: received.append(data)))
    CliRunner().invoke(command, [])
    CliRunner().invoke(command, ["--features", "a, b", "--features", "c", "--no-scale"])
    assert received == [DataOptions(), DataOptions(features=("a", "b", "c"), scale=False)]


def test_the_default_is_the_digits_with_their_credit():
    data = DataOptions().load()
    assert (len(data.train), data.input_shape, data.classes) == (10, (8, 8, 1), 10)
    assert len(pooled(data.train)) + len(pooled(data.test)) == 1797
    assert "Alpaydin" in data.description


def test_the_digits_grow_to_fit_a_model_for_mnist():
    small, large = DataOptions().load(), DataOptions().load(input_shape=(784,))
    images = large.test[0].x.reshape(-1, 28, 28, 1)
    np.testing.assert_array_equal(images[:, 3:26:3, 3:26:3], small.test[0].x)
    assert "enlarged" in large.notes[0]


def test_held_out_rows_are_apart_and_follow_the_seed(people):
    def grams(seed):
        data = DataOptions(**people, scale=False).load(seed)
        return [set(pooled(part).x[:, 0]) for part in (data.train, data.test)]

    train, test = grams(0)
    assert (len(train), len(test), len(train | test)) == (80, 20, 100)
    assert grams(0) == [train, test] != grams(1)


def test_scaling_is_learnt_from_training_rows_alone(people):
    raw, data = (DataOptions(**people, scale=scale).load() for scale in (False, True))
    grams = pooled(raw.train).x[:, 0]
    for before, after in ((raw.train, data.train), (raw.test, data.test)):
        expected = (pooled(before).x - [grams.mean(), 0]) / [grams.std(), 1]
        np.testing.assert_allclose(pooled(after).x, expected, atol=1e-5)
    assert "Scaled" in data.notes[0]


def test_large_quantities_to_predict_are_scaled_too(people):
    data = DataOptions(**people | {"label": "grams"}, holdout=0).load()
    y = pooled(data.train).y
    assert data.classes is None and "(label - 3346.5) / 202.06" in data.notes[-1]
    assert (y.mean(), y.std()) == pytest.approx((0, 1), abs=1e-6)


def test_a_test_file_replaces_the_held_out_share(people, write):
    data = DataOptions(**people, test_data=str(write("on,grams,y\n1,3346.5,4\n", "t.csv"))).load()
    assert len(pooled(data.train)) == 100 and data.classes == 5
    assert data.test["all"].x.tolist() == [[0, 1]]


def test_a_partition_deals_existing_clients_anew(people):
    data = DataOptions(**people, partition="shards", clients=5, holdout=0).load()
    assert list(map(len, data.train.values())) == [20] * 5 and not data.test


def test_inputs_follow_the_model(tmp_path):
    pixels = np.arange(10 * 784).reshape(10, 784) % 256
    np.savez(tmp_path / "a.npz", x=pixels, y=np.eye(10))
    options = DataOptions(str(tmp_path / "a.npz"), clients=1)
    first = options.load().train[0]
    assert (first.x.shape, first.x.max(), first.y.shape) == ((8, 28, 28, 1), 1, (8,))
    own = options.load(model=ri.Model([ri.Rescaling(1 / 255), ri.Dense(10)], (784,))).train[0]
    assert (own.x.shape, own.x.max()) == ((8, 784), 255)


def test_channels_are_never_reshaped_into_place(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((50, 3, 4, 4)), y=np.zeros(50))
    with pytest.raises(ri.InputError, match=r"shape \(4, 4, 3\), got \(3, 4, 4\)"):
        DataOptions(str(tmp_path / "a.npz")).load(input_shape=(4, 4, 3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients": 7}, "the 2 clients"),
        ({"alpha": 0.1}, "--partition dirichlet"),
        ({"client": "grams"}, "examples to spare"),
        ({"data": "digits"}, "no --client"),
    ],
)
def test_options_that_cannot_work_are_refused(people, changes, message):
    with pytest.raises(ri.InputError, match=message):
        DataOptions(**people | changes).load()


@pytest.mark.parametrize("white", [np.uint8(255), 255.0, 1.0])
@pytest.mark.parametrize("light", [True, False])
def test_the_background_becomes_0(tmp_path, white, light):
    ink = np.random.default_rng(0).random((40, 6, 6)) < 0.2
    np.savez(tmp_path / "a.npz", x=(ink != light) * white, y=np.arange(40) % 2)
    options = {"data": str(tmp_path / "a.npz"), "clients": 1, "holdout": 0}
    assert DataOptions(**options).load().train[0].x.sum() == ink.sum()
    assert DataOptions(**options, defaults=1).load().train[0].x.sum() == (ink != light).sum()


def test_a_wide_table_is_pixels_only_if_it_has_nothing_else(write):
    def load(last_column):
        header = "y," + ",".join(f"p{i}" for i in range(783)) + ",last\n"
        rows = "".join(f"{i % 2}," + f"{i}," * 783 + f"{last_column(i)}\n" for i in range(20))
        return DataOptions(
            str(write(header + rows)),
            label="y",
            clients=1,
            holdout=0,
            features=(*header.strip().split(",")[1:],),
        ).load()

    pixels = load(lambda i: 255)
    assert (pixels.input_shape, pixels.train[0].x.max()) == ((28, 28, 1), 1)
    for other in (load(lambda i: i + 0.5), load(lambda i: "north")):
        assert other.input_shape == (784,)
        assert other.train[0].x[:, 0].std() == pytest.approx(1)
