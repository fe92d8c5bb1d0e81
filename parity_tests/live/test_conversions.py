"""Models, weights and datasets between NumPy and live TensorFlow objects."""

import numpy as np
import pytest

import refimpl as ri

pytestmark = pytest.mark.tff

X, Y = np.arange(14, dtype="float32").reshape(7, 2), np.arange(7, dtype="int32")


def test_a_model_goes_to_keras_and_back():
    import tff_backend as tb

    model = ri.zoo.story000()
    weights, x = ri.initial_weights(model, 3), np.random.default_rng(0).random((2, 28, 28, 1))
    keras_model = tb.to_keras(model, weights)
    np.testing.assert_allclose(keras_model(x), ri.predict(model, weights, x), atol=1e-6)
    back, its_weights = tb.from_keras(keras_model)
    assert (back.shapes, its_weights) == (model.shapes, weights)


def tangle(rng):
    """A random graph of layers that all have the same shapes, some of them used several times."""
    layers, loose = [ri.Input((2,), name="x")], {"x"}
    for number in range(12):
        first, second = (str(it.name) for it in rng.choice(layers, 2))
        owners = [it.name for it in layers if isinstance(it, ri.Dense) and not it.shares]
        shares = str(rng.choice(owners)) if owners and rng.random() < 0.3 else None
        if rng.random() < 0.3:
            layers.append(ri.Add(name=f"n{number}", inputs=[first, second]))
        else:
            layers.append(ri.Dense(2, "tanh", name=f"n{number}", inputs=[first], shares=shares))
        loose = loose - set(layers[-1].inputs) | {layers[-1].name}
    return ri.Model([*layers, ri.Add(inputs=[*sorted(loose), "x"])])


@pytest.mark.parametrize("seed", range(10))
def test_a_graph_keeps_its_weights_through_kerass_order_of_layers(seed, tmp_path):
    import tff_backend as tb

    model = tangle(np.random.default_rng(seed))
    weights, path = ri.initial_weights(model), tmp_path / "net.weights.h5"
    ri.save_model(path, model, weights)
    live = tb.to_keras(model, seed=1)
    live.load_weights(str(path))  # which goes by Keras's order alone
    expected = ri.predict(model, weights, X / 10)
    np.testing.assert_allclose(live(X / 10), expected, rtol=0, atol=1e-5)
    back, its_weights = tb.from_keras(live)
    assert all(map(np.array_equal, its_weights, live.get_weights()))
    np.testing.assert_allclose(ri.predict(back, its_weights, X / 10), expected, rtol=0, atol=1e-5)


def test_a_keras_model_still_works_after_tff_has_traced_one(stock):
    tb, model = stock.tb, ri.Model([ri.Dense(5, "tanh"), ri.Dense(7, "softmax")], (2,))
    mine = tb.to_keras(model)
    backend = tb.TffBackend(ri.FedAvg(model))
    state = backend.next(backend.initialize(mine.get_weights()), [[(X, Y)]]).state
    assert mine(X).shape == (7, 7)
    stock.fed_avg()  # the user's own build, after which Keras needs mending again
    tb.set_keras_weights(mine, state.weights)
    np.testing.assert_allclose(
        mine.predict(X, verbose=0), ri.predict(model, state.weights, X), atol=1e-6
    )


def test_weights_that_do_not_arrive_are_an_error(stock):
    tb, model = stock.tb, ri.Model([ri.Dense(2, use_bias=False)], (1,))
    with pytest.raises(ri.InputError, match=r"the same values back.*float32"):
        tb.set_keras_weights(tb.to_keras(model), [np.full((1, 2), 0.1)])
    with pytest.raises(ri.InputError, match="transpose"):
        tb.set_keras_weights(tb.to_keras(model), [np.zeros((2, 1))])
    with stock.tf.Graph().as_default(), pytest.raises(ri.InputError, match="set_model_weights"):
        tb.to_keras(model, [np.zeros((1, 2))])


@pytest.mark.parametrize("element", [(X, Y), {"x": X, "y": Y[:, None]}, {"pixels": X, "label": Y}])
@pytest.mark.parametrize("batch_size", [None, 3])
def test_datasets_become_arrays_batched_or_not(stock, element, batch_size):
    dataset = stock.tf.data.Dataset.from_tensor_slices(element)
    dataset = dataset.batch(batch_size) if batch_size else dataset
    examples = stock.tb.to_examples(dataset)
    assert (examples.x.tolist(), examples.y.ravel().tolist()) == (X.tolist(), Y.tolist())
    assert stock.tb.to_examples(dataset.take(0)).x.shape == (0, 2)
    if batch_size:
        assert [len(y) for _, y in stock.tb.to_batches(dataset)] == [3, 3, 1]


def test_rows_as_wide_as_their_labels_are_not_taken_for_batches(stock):
    dataset = stock.tf.data.Dataset.from_tensor_slices((X, X))
    with pytest.raises(ri.InputError, match="batched="):
        stock.tb.to_examples(dataset)
    assert stock.tb.to_examples(dataset, batched=False).x.shape == (7, 2)


def test_client_data_becomes_clients(stock):
    stored = {"a": {"x": X, "y": Y}, "b": {"x": X[:2], "y": Y[:2]}}
    client_data = stock.tff.simulation.datasets.TestClientData(stored)
    clients = stock.tb.to_clients(client_data, preprocess=lambda d: d.repeat(2).batch(4))
    assert {name: len(examples) for name, examples in clients.items()} == {"a": 14, "b": 4}
    assert list(stock.tb.to_clients(client_data, ["b"])) == ["b"]


def test_an_endless_or_unlabelled_dataset_is_refused(stock):
    dataset = stock.tf.data.Dataset.from_tensor_slices((X, Y)).batch(2)
    with pytest.raises(ri.InputError, match="endless"):
        stock.tb.to_batches(dataset.repeat())
    with pytest.raises(ri.InputError, match="features"):
        stock.tb.to_batches(dataset.map(lambda x, y: {"features": x}))
