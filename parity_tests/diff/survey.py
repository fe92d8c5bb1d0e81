"""The table of hits, misses and wrong causes. `python -m parity_tests.diff.survey` prints it."""

import collections
import os
import sys
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, Phase, assume, given, settings, strategies as st

import refimpl as ri
from parity_tests import strategies
from parity_tests.diff.planting import FORMS, PLANTERS, plant

OUTCOMES = ["named", "named, with another", "no cause", "wrong cause", "passed"]


@st.composite
def networks(draw):
    """The CNNs that people write, with layers of equal sizes, so that shapes say little."""
    widths = st.sampled_from([2, 4, 4, 8, 16])
    layers = []
    for _ in range(draw(st.integers(1, 3))):
        size, bias = draw(st.sampled_from([1, 3, 3, 4])), draw(strategies.mostly)
        layers.append(ri.Conv2D(draw(widths), size, padding="same", use_bias=bias))
        layers += [ri.BatchNormalization()] * draw(st.booleans())
        layers += [ri.MaxPooling2D(2)] * draw(strategies.rarely)
    layers.append(ri.Flatten())
    for _ in range(draw(st.integers(1, 4))):
        layers += [ri.Dense(draw(widths)), *[ri.BatchNormalization()] * draw(strategies.rarely)]
    shape = (8, draw(st.integers(8, 10)), draw(st.sampled_from([1, 3])))
    return ri.Model(layers, shape, draw(st.sampled_from(["float32", "float32", "float64"])))


@st.composite
def random_models(draw):
    model = draw(networks() | strategies.models(ri.SparseCategoricalCrossentropy(), "float32"))
    arrays = strategies.random_weights(model, np.random.default_rng(draw(strategies.seeds)))
    return model, {p.name: array for p, array in zip(model.parameters, arrays, strict=True)}


def real_writers(folder, count=10):
    with np.load(Path(folder) / "femnist" / "writers.npz") as file:
        x = 1 - file["train_pixels"].reshape(-1, 28, 28, 1) / np.float32(255)
        y, writer = file["train_label"], file["train_writer"]
    return {index: ri.Examples(x[writer == index], y[writer == index]) for index in range(count)}


def trained_on_writers(folder):
    block = [ri.BatchNormalization(momentum=0.9), ri.ReLU(), ri.MaxPooling2D(2)]
    layers = [ri.Conv2D(8, 5), *block, ri.Conv2D(8, 3), *block, ri.Flatten()]
    layers += [ri.Dense(32, "relu"), ri.Dense(32, "relu"), ri.Dense(62, "softmax")]
    model, clients = ri.Model(layers, (28, 28, 1)), real_writers(folder)
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.1)), threads=1)
    state = backend.initialize()
    for number in range(5):
        state = backend.next(state, ri.sample_cohort(clients, number, size=5)).state
    return model, dict(state.weights.items())


def outcome(kind, report):
    if report.verdict != "different":
        return "passed"
    if kind in report.kinds:
        return "named" if report.kinds == [kind] else "named, with another"
    return "wrong cause" if report.kinds else "no cause"


def sweep(examples):
    """The same cases on every run, to be counted; nothing is shrunk."""
    fixed = {"derandomize": True, "database": None, "deadline": None, "phases": [Phase.generate]}
    return settings(max_examples=examples, suppress_health_check=list(HealthCheck), **fixed)


def tally(kind, models, examples, on_report=None):
    counts = collections.Counter()

    @sweep(examples)
    @given(models, st.sampled_from(list(FORMS)), strategies.seeds)
    def run(drawn, form, seed):
        model, arrays = drawn
        observed = plant(kind, model, arrays, np.random.default_rng(seed))
        assume(observed is not None)
        report = ri.diff(*FORMS[form](model, arrays, observed))
        counts[outcome(kind, report)] += 1
        if on_report:
            on_report(report, arrays)

    run()
    return counts


def verdicts_on_copies(examples):
    """Counts of (the float32 steps that each value was moved, the verdict, any causes)."""
    counts = collections.Counter()

    @sweep(examples)
    @given(
        random_models(), st.sampled_from(list(FORMS)), st.sampled_from([0, 1, 3]), strategies.seeds
    )
    def run(drawn, form, steps, seed):
        (model, arrays), rng = drawn, np.random.default_rng(seed)
        nudged = [
            (
                name,
                array + rng.choice([-steps, steps], array.shape) * np.spacing(array.astype("f4")),
            )
            for name, array in arrays.items()
        ]
        report = ri.diff(*FORMS[form](model, arrays, nudged))
        counts[(steps, report.verdict, *report.kinds)] += 1

    run()
    return counts


def verdicts_on_training(examples):
    """A round of training is no fault: the sets differ, and nothing should be named."""
    counts = collections.Counter()

    @sweep(examples)
    @given(networks(), st.sampled_from(list(FORMS)), strategies.seeds)
    def run(body, form, seed):
        rng = np.random.default_rng(seed)
        model = ri.Model([*body.layers, ri.Dense(3, "softmax")], body.input_shape, body.dtype)
        recipe = ri.FedAvg(model, ri.SGD(float(rng.choice([0.003, 0.03]))), seed=seed)
        backend, cohort = ri.NumpyBackend(recipe), strategies.random_cohort(recipe, [[8, 8]], rng)
        before = backend.next(backend.initialize(), cohort).state
        after = backend.next(before, cohort)
        assume(not after.rejected)
        arguments = FORMS[form](model, dict(before.weights.items()), after.state.weights.items())
        report = ri.diff(*arguments)
        counts[(report.verdict, *report.kinds)] += 1

    run()
    return counts


def print_table(title, outcomes, rows):
    print(f"\n{title}\n\n| Planted | {' | '.join(outcomes)} |\n|---|{'---|' * len(outcomes)}")
    total = sum(rows.values(), collections.Counter())
    for name, counts in [*((f"`{kind}`", row) for kind, row in rows.items()), ("All", total)]:
        print(f"| {name} | {' | '.join(str(counts[each]) for each in outcomes)} |", flush=True)


def main(examples):
    sources = {"Random models": random_models()}
    if folder := os.environ.get("REFIMPL_DATA"):
        sources["A CNN trained on real writers"] = st.just(trained_on_writers(folder))
    for title, models in sources.items():
        print_table(title, OUTCOMES, {kind: tally(kind, models, examples) for kind in PLANTERS})
    print("\nCopies:", dict(verdicts_on_copies(5 * examples)))
    print("A round of training apart:", dict(verdicts_on_training(5 * examples)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
