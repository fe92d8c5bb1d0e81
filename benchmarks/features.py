"""Every layer, optimizer, algorithm and aggregator, and odd cohorts: a round on both backends."""

import argparse
import dataclasses
import statistics
import timeit
from collections.abc import Iterator
from typing import Any

from workloads import Workload, classifier, conv

import refimpl as ri
import tff_backend as tb
from refimpl import zoo
from refimpl.descriptions import regularizers

Case = tuple[str, Any, Any]  # (name, recipe, cohort)

LAYERS = {
    "dilation": ri.Conv2D(16, 3, dilation_rate=2, padding="same"),
    "MaxPooling2D 3x3 by 2": ri.MaxPooling2D(3, 2, "same"),
    "AveragePooling2D": ri.AveragePooling2D(),
    "GlobalAveragePooling2D": ri.GlobalAveragePooling2D(),
    "tanh": ri.Activation("tanh"),
    "sigmoid": ri.Activation("sigmoid"),
    "ReLU(6)": ri.ReLU(6),
    "LeakyReLU": ri.LeakyReLU(),
    "Rescaling": ri.Rescaling(0.5, 0.1),
    "Dropout": ri.Dropout(0.3),
    "BatchNormalization": ri.BatchNormalization(),
    "LayerNormalization": ri.LayerNormalization(),
    "GroupNormalization": ri.GroupNormalization(4),
    "frozen, L2": ri.Dense(16, trainable=False, kernel_regularizer=regularizers.L2()),
}
OPTIMIZERS = [
    ri.SGD(0.01, 0.9),
    ri.Adam(1e-3),
    ri.AdamW(1e-3),
    ri.Adagrad(0.01),
    ri.RMSprop(1e-3),
    ri.Yogi(1e-3),
]


def case(name: str, workload: Workload, **changes: Any) -> Case:
    return name, dataclasses.replace(workload.recipe(), **changes), workload.cohort()


def layer_cases(large: bool) -> Iterator[Case]:
    side, filters = (32, 32) if large else (8, 8)
    for name, layer in LAYERS.items():
        yield case(
            name, Workload(classifier(conv(filters), layer, ri.Flatten(), shape=(side, side, 3)))
        )
    table = ri.Embedding(20_000, 96) if large else ri.Embedding(100, 8)
    yield case("Embedding", Workload(classifier(table, ri.GlobalAveragePooling1D(), shape=(80,))))


def optimizer_cases(large: bool) -> Iterator[Case]:
    workload = Workload(classifier(ri.Dense(2000 if large else 20, "relu"), shape=(784,)))
    for each in OPTIMIZERS:
        yield case(type(each).__name__, workload, client_optimizer=each, server_optimizer=each)
    yield case("gradient clipping", workload, gradient_clip_norm=0.5)
    yield case("robust_aggregator", workload, aggregator=ri.robust_aggregator())
    model, cohort = workload.model, workload.cohort()
    yield "FedProx", ri.FedProx(model, proximal_strength=0.1), cohort
    yield "FedSGD", ri.FedSGD(model), cohort
    yield "MimeLite", ri.MimeLite(model, OPTIMIZERS[0]), cohort


def cohort_cases(large: bool) -> Iterator[Case]:
    model = zoo.story000() if large else zoo.mlp()
    yield case("batch 1", Workload(model, 10, 20, 1))
    yield case("float64", Workload(dataclasses.replace(model, dtype="float64"), 4))
    yield case("batch 512", Workload(model, 2, 512, 512))
    yield case("one huge client", Workload(model, 1, 1000))
    yield case("very unequal clients", Workload(model, 10, 20, first_has=800))


def milliseconds(call: Any) -> float:
    call()
    return 1e3 * statistics.median(timeit.repeat(call, number=1, repeat=3))


def compare(size: str, name: str, recipe: Any, cohort: Any, method: str = "next") -> None:
    state = ri.NumpyBackend(recipe).initialize()
    calls = (getattr(kind(recipe), method) for kind in (ri.NumpyBackend, tb.TffBackend))
    ours, theirs = (milliseconds(lambda call=call: call(state, cohort)) for call in calls)
    print(f"{name:<26}{size:<7}{ours:10.1f}{theirs:10.1f}{theirs / ours:8.1f}x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the cases with these names")
    wanted = parser.parse_args().names
    print(f"{'':33}{'NumPy ms':>10}{'TFF ms':>10}")
    for size, large in [("small", False), ("large", True)]:
        evaluation = case("evaluation", Workload(zoo.story000() if large else zoo.mlp()))
        for each in (
            *layer_cases(large),
            *optimizer_cases(large),
            *cohort_cases(large),
            evaluation,
        ):
            if not wanted or each[0] in wanted:
                compare(size, *each, method="evaluate" if each is evaluation else "next")
