import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

import refimpl as ri
from parity_tests.diff.planting import as_pytorch, plant
from parity_tests.strategies import random_weights

MODEL = ri.Model(
    [
        *(ri.Conv2D(4, 3), ri.BatchNormalization(), ri.Flatten()),
        *(ri.Dense(4, "relu"), ri.Dense(4, "relu"), ri.Dense(4, "relu"), ri.Dense(3)),
    ],
    (6, 5, 2),
)
RNG = np.random.default_rng(0)
ARRAYS = random_weights(MODEL, RNG)
NAMED = {parameter.name: array for parameter, array in zip(MODEL.parameters, ARRAYS, strict=True)}


def state_dict():
    """The model as PyTorch would hold it, sorted by name as in a safetensors file."""
    layers = {"conv2d": "conv1", "batch_normalization": "bn1", "dense": "fc8"}
    layers |= {"dense_1": "fc9", "dense_2": "fc10", "dense_3": "fc11"}
    roles = {"kernel": "weight", "gamma": "weight", "bias": "bias", "beta": "bias"}
    roles |= {"moving_mean": "running_mean", "moving_variance": "running_var"}
    converted = {"bn1.num_batches_tracked": np.array(12)}
    for name, array in plant("flatten-order", MODEL, NAMED, RNG):
        layer, role = name.split("/")
        converted[f"{layers[layer]}.{roles[role]}"] = as_pytorch(array) if array.ndim > 1 else array
    return dict(sorted(converted.items()))


def model_weights(arrays=NAMED):
    return SimpleNamespace(
        trainable=[array for name, array in arrays.items() if "moving" not in name],
        non_trainable=[array for name, array in arrays.items() if "moving" in name],
    )


def test_a_pytorch_copy_is_correctly_converted_in_either_order():
    for report in (ri.diff(NAMED, state_dict()), ri.diff(state_dict(), NAMED)):
        assert (report.verdict, set(report.conversion)) == ("same", {"pytorch", "keras"})
        assert report.repaired == ri.Weights(NAMED)


def test_pytorchs_arrays_where_kerass_are_expected_are_named_and_repaired():
    report = ri.diff(NAMED, state_dict(), layouts=("keras", "keras"))
    assert set(report.kinds) == {"transposed", "flatten-order", "extra-arrays"}
    assert report.repaired == ri.Weights(NAMED)


@pytest.mark.parametrize("kind", ["transposed", "reshaped", "flatten-order", "flipped-kernel"])
@pytest.mark.parametrize("name", ["conv2d/kernel", "dense/kernel"])
def test_the_code_in_a_fix_undoes_the_fault(kind, name):
    ways = (dict(plant(kind, MODEL, NAMED, np.random.default_rng(seed))) for seed in range(20))
    for observed in ways:
        if not np.array_equal(array := observed[name], NAMED[name]):
            (cause,) = ri.diff([NAMED[name]], [array]).causes
            code = re.search(r"array\S.*", cause.fix)[0]
            assert np.array_equal(eval(code, {"array": array}), NAMED[name])
            return
    assert (kind, name) in [("flatten-order", "conv2d/kernel"), ("flipped-kernel", "dense/kernel")]


def test_a_second_keras_model_is_not_paired_by_its_shifted_numbers():
    def shifted(name):
        return re.sub(r"dense(?:_(\d))?", lambda found: f"dense_{int(found[1] or 0) + 1}", name)

    assert ri.diff(NAMED, {shifted(name): a for name, a in NAMED.items()}).verdict == "same"


@pytest.mark.parametrize("suffix", [None, ".safetensors"])
def test_a_layer_without_a_number_may_come_last(tmp_path, suffix):
    expected = {name: NAMED[name] for name in NAMED if name.startswith(("dense_1", "dense_2"))}
    layers = {"dense_1": "fc1", "dense_2": "fc"}
    observed = {layers[name[:7]] + name[7:]: array for name, array in expected.items()}
    if suffix:
        safetensors.numpy.save_file(observed, tmp_path / f"w{suffix}")
    assert ri.diff(expected, tmp_path / f"w{suffix}" if suffix else observed).verdict == "same"


def test_names_outrank_order_and_the_report_says_so():
    report = ri.diff(NAMED, dict(sorted(NAMED.items())))
    assert report.verdict == "same"
    assert "do not pass them on as a list" in str(report)


def test_savez_names_are_positions():
    stored = dict(sorted((f"arr_{index}", array) for index, array in enumerate(ARRAYS)))
    assert ri.diff(NAMED, stored).verdict == "same"


def test_nested_mappings_and_lists_of_layers_are_flattened():
    nested = {}
    for name, array in NAMED.items():
        nested.setdefault(name.split("/")[0], {})[name.split("/")[1]] = array
    assert ri.diff(NAMED, {"params": nested}).verdict == "same"
    assert ri.diff(NAMED, [[], *(list(layer.values()) for layer in nested.values())]).ok


@pytest.mark.parametrize("expected", [ARRAYS, NAMED, model_weights()])
def test_tffs_two_lists_are_no_fault_until_they_are_joined(expected):
    split = model_weights()
    assert ri.diff(expected, split).verdict == ri.diff(split, expected).verdict == "same"
    swapped = NAMED | {"dense_1/bias": NAMED["dense_2/bias"], "dense_2/bias": NAMED["dense_1/bias"]}
    assert ri.diff(expected, model_weights(swapped)).kinds == ["reordered"]
    (cause,) = ri.diff(NAMED, split.trainable + split.non_trainable).causes
    assert "Trainable arrays come first" in cause.evidence


@pytest.mark.parametrize("expected", [ARRAYS, NAMED])
def test_statistics_are_named_in_tffs_two_lists(expected):
    left = dict(plant("statistics-left-behind", MODEL, NAMED, RNG))
    left["conv2d/bias"] = left["conv2d/bias"] + 1  # so that the zeros are nearer than it is
    assert ri.diff(expected, model_weights(left)).kinds == ["statistics-left-behind"]


def test_states_and_results_stand_for_their_weights():
    backend = ri.NumpyBackend(ri.FedAvg(MODEL))
    state = backend.initialize(ARRAYS)
    assert ri.diff(state, backend.next(state, [])).verdict == "same"
    assert ri.diff(state, backend.initialize(), MODEL).kinds == ["reinitialized"]


def test_statistics_are_named_on_either_side():
    left = [array for _, array in plant("statistics-left-behind", MODEL, NAMED, RNG)]
    assert "expected mean is still 0" in ri.diff(left, ARRAYS).causes[0].evidence
    assert "observed mean is still 0" in ri.diff(ARRAYS, left).causes[0].evidence


def test_the_start_of_a_training_run_is_reinitialized_though_related():
    model = ri.zoo.cnn((8, 8, 1))
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.1)))
    start = backend.initialize()
    trained = backend.next(start, [ri.load_digits()[:100].batches(10)]).state
    assert ri.diff(trained, start).kinds == ["reinitialized"]
    assert ri.diff(start, trained).kinds == []


def test_a_model_of_zeros_tells_fresh_zeros_from_an_integer_cast():
    model = ri.zoo.softmax((20,))
    trained, zeros = [array / 9 for array in random_weights(model, RNG)], ri.initial_weights(model)
    assert ri.diff(trained, zeros, model).kinds == ["reinitialized"]
    assert ri.diff(trained, zeros).kinds == ["reinitialized", "precision-loss"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: np.where(np.arange(a.size).reshape(a.shape) == 5, 9, a), "1 of 192 values"),
        (lambda a: a + RNG.normal(0, 1e-3, a.shape), "off by"),
        (lambda a: (a + RNG.normal(0, 1e-3, a.shape)).T, "once transposed is undone"),
        (lambda a: RNG.permutation(a), "the same values in another order"),
        (lambda a: a[:-1], "another size"),
    ],
)
def test_an_unknown_fault_is_located_and_not_named(change, words):
    report = ri.diff(NAMED, NAMED | {"dense/kernel": change(NAMED["dense/kernel"])})
    (tensor,) = [tensor for tensor in report.tensors if tensor.verdict != "same"]
    assert (report.verdict, report.causes, report.repaired) == ("different", (), None)
    assert tensor.name == "dense/kernel" and words in tensor.unexplained


def test_a_cause_must_hold_for_every_value_and_not_only_for_the_sample():
    kernel = RNG.normal(size=(400, 300))
    observed = kernel.T.copy()
    observed[123, 45] += 1e-3
    assert ri.diff([kernel], [observed]).causes == ()
    assert ri.diff([kernel], [observed.T]).verdict == "different"


def test_one_huge_value_does_not_hide_the_others():
    expected = np.append(RNG.normal(size=99), 1e9)
    assert ri.diff([expected], [expected + (np.arange(100) == 3)]).verdict == "different"


def test_nan_never_passes_even_against_itself():
    spoilt = [np.array([[1.0, 2.0], [np.nan, 3.0]])]
    report = ri.diff(spoilt, spoilt)
    assert (report.verdict, report.kinds, report.repaired) == ("different", ["non-finite"], None)
    assert "first at [1, 0]" in report.causes[0].evidence


@pytest.mark.parametrize("array", [np.empty((0, 3)), np.array(2.0), np.array([True]), np.arange(3)])
@pytest.mark.parametrize(
    "other", [np.empty((3, 0)), np.array(np.inf), np.full(3, 1e308), np.ones(1)]
)
def test_odd_arrays_get_a_verdict(array, other):
    assert ri.diff([array], [array.copy()]).verdict == "same"
    for report in (ri.diff([array], [other]), ri.diff([other, array], [array])):
        assert report.ok == (report.verdict == "same") and str(report)


def test_float64_against_float32_is_rounding_and_a_hidden_cast_is_noted():
    doubles = [RNG.normal(size=(5, 4))]
    assert ri.diff(doubles, [doubles[0].astype("f4")]).verdict == "rounding"
    assert "float32 step" in ri.diff(doubles, [doubles[0].astype("f4").astype("f8")]).notes[0]


def test_inputs_are_not_changed_or_shared():
    observed = [array * 2 for array in ARRAYS]
    for array in observed:
        array.flags.writeable = False
    repaired = ri.diff(ARRAYS, observed).repaired
    assert all(map(np.array_equal, repaired, ARRAYS))
    assert not any(map(np.shares_memory, ri.diff(ARRAYS, ARRAYS).repaired, ARRAYS))


def test_a_report_reads_well_everywhere():
    report = ri.diff({"[b]<i>w</i>": ARRAYS[0]}, {"[b]<i>w</i>": -ARRAYS[0]})
    with pytest.raises(AssertionError, match=r"(?s)DIFFERENT.*scaled.*\[b\]<i>w</i>.*sign"):
        report.assert_ok()
    assert not report and "<i>" not in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["causes"][0]["kind"] == "scaled"
    ri.diff(ARRAYS, ARRAYS).assert_ok()


def test_a_long_report_shows_the_arrays_that_differ():
    arrays = list(RNG.normal(size=(300, 4)))
    text = str(ri.diff(arrays, [*arrays[:-1], arrays[-1] + 1]))
    assert "[299]" in text and "299 more same" in text and text.count("\n") < 10


def nest(depth):
    return {"a": nest(depth - 1)} if depth else np.ones(1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([], ARRAYS), "expected: expected at least one array"),
        ((ARRAYS, None), "observed: expected weights, got None"),
        ((ARRAYS, ["text"]), "an array of numbers"),
        ((ARRAYS, [[[1], [2, 3]]]), "rows of unequal length"),
        ((ARRAYS, nest(40)), "nesting of at most 32"),
        ((ARRAYS, iter(lambda: 1.0, None)), "at most 5,000 arrays"),
        ((ARRAYS[:-1], ARRAYS, MODEL), "the model's 14 arrays"),
        ((ARRAYS[::-1], ARRAYS, MODEL), "conv2d/kernel: expected shape"),
        ((ARRAYS, ARRAYS, "cnn"), "refimpl's Model"),
    ],
)
def test_bad_input_is_refused_clearly(arguments, words):
    with pytest.raises(ri.InputError, match=re.escape(words)):
        ri.diff(*arguments)


def test_no_heavy_library_is_imported():
    code = "import refimpl, sys; refimpl.diff([[1.]], [[2.]]); refimpl.doctor; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "h5py", "pandas", "rich"}.intersection(loaded)
