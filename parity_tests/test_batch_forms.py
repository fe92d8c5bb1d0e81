"""Every entry point reads every form of a client's batches alike, and refuses the same ones."""

import collections
import functools

import numpy as np
import pytest

import refimpl as ri

MODEL = ri.Model([ri.Dense(3, "softmax")], (2,))
RECIPE = ri.FedAvg(MODEL, ri.SGD(0.5))
START = ri.initial_weights(MODEL)
# Large enough that doctor, too, reports a figure from the data.
X = np.arange(10, dtype=np.float32).reshape(5, 2) * 8
Y = np.array([0, 1, 2, 2, 1], np.int32)
PLAIN = [(X[:3], Y[:3]), (X[3:], Y[3:])]


def named(**fields):
    return collections.namedtuple("Batch", fields)(**fields)


def each(form):
    return lambda: [form(x, y) for x, y in PLAIN]


def live():
    import tff_backend as tb

    # isort: split
    import tensorflow as tf
    import tensorflow_federated as tff

    return tb, tf, tff


def dataset(element):
    return live()[1].data.Dataset.from_tensor_slices(element).batch(3)


def needs_tff(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.tff)


def cases(table, live_table):
    plain = [pytest.param(value, id=name) for name, value in table.items()]
    return plain + [needs_tff(value, name=name) for name, value in live_table.items()]


FORMS = cases(
    {
        "lists": each(lambda x, y: [x.tolist(), y.tolist()]),
        "generator": lambda: (batch for batch in PLAIN),
        "Examples.batches": lambda: ri.Examples(X, Y).batches(3),
        "other dtypes": each(lambda x, y: (x.astype(np.uint8), y.astype(np.float64))),
        "column order, labels (n, 1)": each(lambda x, y: (np.asfortranarray(x), y[:, None])),
        "y and x": each(lambda x, y: {"y": y, "x": x}),
        "x, y and id": each(lambda x, y: {"x": x, "y": y, "id": ["a"] * len(y)}),
        "EMNIST's": each(lambda x, y: collections.OrderedDict(label=y, pixels=x)),
        "CIFAR-100's": each(lambda x, y: {"coarse_label": 0 * y, "image": x, "label": y}),
        "target and one other": each(lambda x, y: {"target": y, "tokens": x}),
        "named tuple, y first": each(lambda x, y: named(y=y, x=x)),
        "named tuple with an id": each(lambda x, y: named(id=y, x=x, y=y)),
        "named tuple of other names": each(lambda x, y: named(a=x, b=y)),
    },
    {
        "tensors": each(lambda x, y: (live()[1].constant(x), live()[1].constant(y))),
        "dataset": lambda: dataset((X, Y)),
        "dataset with an id": lambda: dataset({"pixels": X, "label": Y, "id": list("abcde")}),
    },
)
REFUSED = cases(
    {
        "no list": (lambda: 3, "a list of batches"),
        "one batch": (lambda: PLAIN[0], r"a pair \(x, y\)"),
        "four parts": (each(lambda x, y: (x, y, y, y)), r"a pair \(x, y\)"),
        "other names": (each(lambda x, y: {"a": x, "b": y}), r"the fields \['a', 'b'\]"),
        "weights": (each(lambda x, y: {"x": x, "y": y, "weights": y}), "'weights'"),
        "mask": (each(lambda x, y: {"x": x, "y": y, "__mask__": y}), "'__mask__'"),
        "ragged": (lambda: [([[1, 2], [3]], [0, 1])], "batch 0, x.*unequal length"),
        "nested inputs": (each(lambda x, y: ({"a": {"b": x}}, y)), "batch 0, x.*a dict"),
    },
    {"endless": (lambda: dataset((X, Y)).repeat(), "endless")},
)


def model_fn(order="xy", as_tuple=False):
    tb, tf, tff = live()
    specs = {"x": tf.TensorSpec([None, 2]), "y": tf.TensorSpec([None, 1], tf.int32)}
    spec = collections.OrderedDict((key, specs[key]) for key in order)
    if as_tuple:
        spec = tuple(spec.values())
    loss = tf.keras.losses.SparseCategoricalCrossentropy()
    return tff.learning.models.from_keras_model(tb.to_keras(MODEL), loss, spec)


@functools.cache
def process(**form):
    _, _, tff = live()
    sgd = tff.learning.optimizers.build_sgdm(0.5)
    return tff.learning.algorithms.build_weighted_fed_avg(lambda: model_fn(**form), sgd)


def values(batches):
    return [(np.asarray(x).tolist(), np.ravel(y).tolist()) for x, y in batches]


def trained(backend, client):
    return backend.next(backend.initialize(START), [client]).state.weights


def traced(client):
    trace = ri.Trace(START)
    trace.add([client], START)
    return values(trace.rounds[0].cohort[0])


def recorded(client, **form):
    (only,) = live()[0].record(process(**form), [[client]]).rounds
    return values(only.cohort[0]), only.weights


NUMPY = ri.NumpyBackend(RECIPE)
ENTRY_POINTS = cases(
    {
        "next": lambda client: trained(NUMPY, client),
        "client_updates": lambda client: (
            next(NUMPY.client_updates(ri.State(START), [client])).delta
        ),
        "evaluate": lambda client: NUMPY.evaluate(START, [client]).pooled,
        "Trace": traced,
        "doctor": lambda client: str(ri.doctor(RECIPE, [client])),
    },
    {
        "TffBackend": lambda client: trained(live()[0].TffBackend(RECIPE), client),
        "tb.doctor": lambda client: str(live()[0].doctor(model_fn, [client])),
        "to_batches": lambda client: values(live()[0].to_batches(client)),
        "record": recorded,
    },
)


@functools.cache
def from_plain_pairs(entry_point):
    result = entry_point(PLAIN)
    assert result != entry_point([(x[:, ::-1], y) for x, y in PLAIN[:1]])  # it depends on the data
    return result


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("client", FORMS)
def test_every_form_gives_what_plain_pairs_give(client, entry_point):
    assert entry_point(client()) == from_plain_pairs(entry_point)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("case", REFUSED)
def test_every_entry_point_refuses_the_same_forms(case, entry_point):
    client, words = case
    with pytest.raises(ri.InputError, match=words):
        entry_point(client())


@pytest.mark.parametrize(
    "batch",
    [(X, Y[:3]), (X[:, :1], Y), (X, Y + 1), (X, Y / 2), (X, list("abcde")), (X[0], Y[0]), ([], [])],
)
def test_a_batch_that_does_not_fit_the_model_is_a_fault_for_doctor_too(batch):
    with pytest.raises(ri.InputError, match="client 0, batch 2"):
        trained(NUMPY, [*PLAIN, batch])
    (cause,) = ri.doctor(RECIPE, [[*PLAIN, batch]]).faults
    assert cause.kind in ("input-shape", "label-form", "labels-out-of-range")


@pytest.mark.tff
@pytest.mark.parametrize("form", [{"order": "yx"}, {"as_tuple": True}])
def test_record_doctor_and_probe_follow_the_structure_that_a_model_declares(form):
    tb = live()[0]
    assert recorded(PLAIN, **form) == from_plain_pairs(recorded)
    assert tb.doctor(model_fn(**form), [PLAIN]) == tb.doctor(model_fn(), [PLAIN])
    ours, theirs = (tb.probe(model)(START, X, Y, True) for model in (model_fn(**form), model_fn()))
    np.testing.assert_equal(ours, theirs)


@pytest.mark.tff
@pytest.mark.parametrize(
    ("batch", "words"), [((X, Y / 2), "cannot hold"), ((X[:, :1], Y), r"shape \(5, 1\)")]
)
def test_record_refuses_what_the_process_cannot_take(batch, words):
    with pytest.raises(ri.InputError, match=words):
        recorded([batch])


@pytest.mark.tff
def test_record_gives_a_process_every_field_that_it_declares():
    tb, tf, tff = live()
    data = dataset(collections.OrderedDict(id=np.float32([1, 2, 3, 4, 5]), x=X, y=Y))
    state_type = tff.FederatedType([tff.TensorType(np.float32, [1])], tff.SERVER)
    fields = [
        (name, tff.TensorType(spec.dtype.as_numpy_dtype, spec.shape.as_list()))
        for name, spec in data.element_spec.items()
    ]
    data_type = tff.SequenceType(collections.OrderedDict(fields))

    @tff.tensorflow.computation(data_type)
    def sum_of_ids(batches):
        return [
            batches.reduce(tf.zeros(1), lambda total, batch: total + tf.reduce_sum(batch["id"]))
        ]

    @tff.federated_computation
    def initialize():
        return tff.federated_value([np.zeros(1, np.float32)], tff.SERVER)

    @tff.federated_computation(state_type, tff.FederatedType(data_type, tff.CLIENTS))
    def next_fn(state, clients):
        return tff.federated_sum(tff.federated_map(sum_of_ids, clients))

    (only,) = tb.record(tff.templates.IterativeProcess(initialize, next_fn), [[data]]).rounds
    assert only.weights[0].tolist() == [15]
    assert values(only.cohort[0]) == values(PLAIN)
