"""Small float64 runs that cover every algorithm, optimizer, schedule, aggregator, loss and layer.

Version 0.1.0 wrote all that is in files/. To add a run, copy this folder into a checkout of that
version (commit 503e35a), and there run `python -m parity_tests.released.runs`.
"""

import json
from pathlib import Path

import numpy as np

import refimpl as ri
from refimpl import initializers, regularizers

FILES = Path(__file__).with_name("files")
ROUNDS = 3
SETTINGS = {"batch_size": 3, "data": "Zürich.csv", "features": ["a", "b"], "more": {"alpha": None}}


def halving(step):
    return 0.2 * 0.5**step


def median(deltas, weights):
    return [np.median(arrays, axis=0) for arrays in zip(*deltas, strict=True)]


def _model(*layers, inputs=(3,)):
    return ri.Model(layers, inputs, dtype="float64")


_MLP = _model(ri.Dense(3, "tanh"), ri.Dense(3, "softmax"))
_LOGITS = ri.SparseCategoricalCrossentropy(from_logits=True)

RECIPES = {
    "defaults": ri.FedAvg(_MLP),
    "convolution": ri.FedAvg(
        _model(
            ri.Rescaling(0.5, 0.1),
            ri.Conv2D(2, 3, padding="same", activation="relu", kernel_initializer="he_normal"),
            ri.MaxPooling2D(2),
            ri.Conv2D(2, 2, dilation_rate=2, padding="same", kernel_regularizer="l2"),
            ri.LeakyReLU(),
            ri.AveragePooling2D(2, padding="same"),
            ri.Flatten(),
            ri.Dense(3),
            ri.Softmax(),
            inputs=(6, 6, 1),
        ),
        ri.SGD(ri.CosineDecay(0.2, 4, alpha=0.1), momentum=0.9),
        ri.SGD(0.8, momentum=0.5),
        seed=5,
    ),
    "batch_norm": ri.FedAvg(
        _model(
            ri.Reshape((4, 4, 1)),
            ri.Conv2D(2, 2, strides=2, use_bias=False),
            ri.BatchNormalization(momentum=0.9),
            ri.ReLU(max_value=1.5, negative_slope=0.1, threshold=0.2),
            ri.GlobalAveragePooling2D(),
            ri.Dense(3),
            inputs=(16,),
        ),
        ri.Adam(ri.ExponentialDecay(0.05, 2, 0.5)),
        ri.Yogi(0.05),
        loss=_LOGITS,
    ),
    "frozen": ri.FedAvg(
        _model(
            ri.Dense(3, trainable=False, name="base"),
            ri.BatchNormalization(),
            ri.BatchNormalization(trainable=False),
            ri.Dense(3, "softmax", kernel_initializer=initializers.RandomUniform(-1, 1, seed=3)),
        ),
        ri.Adagrad(ri.InverseTimeDecay(0.2, 2, 0.5, staircase=True)),
        statistics="frozen",
        weighting="uniform",
    ),
    "other_norms": ri.FedAvg(
        _model(
            ri.Dense(6, kernel_initializer=initializers.RandomNormal(0, 1, seed=1)),
            ri.GroupNormalization(2),
            ri.Activation("sigmoid"),
            ri.LayerNormalization(gamma_regularizer=regularizers.L1(0.01)),
            ri.Dense(3, "softmax", bias_initializer=initializers.Constant(0.1)),
        ),
        ri.AdamW(ri.PerBatch(ri.PiecewiseConstantDecay([0, 1], [0.03, 0.02, 0.01]))),
        ri.Adagrad(0.3),
        loss=ri.CategoricalCrossentropy(),
    ),
    "dropout": ri.FedAvg(
        _model(ri.Dropout(0.2), ri.Dense(4, "tanh"), ri.Dropout(0.5, seed=2), ri.Dense(3)),
        ri.SGD(ri.LinearDecay(0.1, 0.03, floor=0.03, before_use=True, dtype="float32")),
        ri.RMSprop(0.02),
        loss=ri.CategoricalCrossentropy(from_logits=True),
        weighting="unweighted",
        gradient_clip_norm=0.5,
    ),
    "embedding": ri.FedAvg(
        _model(
            ri.Embedding(5, 2, initializers.TruncatedNormal(0, 1), regularizers.L1L2(0.01, 0.02)),
            ri.GlobalAveragePooling1D(),
            ri.Dense(1, "sigmoid"),
            inputs=(4,),
        ),
        ri.RMSprop(0.02),
        ri.AdamW(ri.ExponentialDecay(0.05, 1, 0.7)),
        loss=ri.BinaryCrossentropy(),
    ),
    "fed_prox": ri.FedProx(
        _model(ri.Dense(3, "tanh"), ri.Dense(1)),
        ri.Yogi(0.05),
        proximal_strength=0.5,
        gradient_clip_norm=1.0,
        loss=ri.MeanSquaredError(),
    ),
    "fed_sgd": ri.FedSGD(
        _model(ri.Dense(3, "relu"), ri.Dense(1)),
        ri.Adam(0.05),
        loss=ri.BinaryCrossentropy(from_logits=True),
    ),
    "mime_lite": ri.MimeLite(_MLP, ri.Adam(0.05, epsilon=0.1), aggregator=ri.robust_aggregator()),
    "fixed_bounds": ri.FedAvg(
        _MLP, ri.SGD(0.3), aggregator=ri.Zeroing(0.4, ri.Clipping(0.25), norm_order=2)
    ),
    "functions": ri.FedAvg(
        _MLP, ri.SGD(halving), aggregator=ri.Clipping(ri.AdaptiveNorm(0.1, 0.5, 0.2), median)
    ),
}


def cohort_for(recipe):
    """Three unequal clients, an empty one and, where inputs are real numbers, one with a NaN."""
    random = np.random.RandomState(0)  # NumPy promises never to change this generator's numbers
    has_tokens = isinstance(recipe.model.layers[0], ri.Embedding)
    cohort = {"empty": []}
    for client, rows in {"ann": 5, 7: 8, "Zoë": 11, "broken": 3}.items():
        shape = (rows, *recipe.model.input_shape)
        x = random.randint(5, size=shape) if has_tokens else random.normal(size=shape)
        if client == "broken" and not has_tokens:
            x[0] = np.nan
        classes = random.randint(3, size=rows)
        y = {
            ri.SparseCategoricalCrossentropy: classes,
            ri.CategoricalCrossentropy: np.eye(3)[classes],
            ri.BinaryCrossentropy: classes[:, None] % 2.0,
            ri.MeanSquaredError: classes[:, None] - 0.5,
        }[type(recipe.loss)]
        cohort[client] = [(x[at : at + 3], y[at : at + 3]) for at in range(0, rows, 3)]
    return cohort


def train(recipe):
    """The result of each round."""
    backend = ri.NumpyBackend(recipe)
    results = [backend.next(backend.initialize(), cohort_for(recipe))]
    while len(results) < ROUNDS:
        results.append(backend.next(results[-1].state, cohort_for(recipe)))
    return results


def state_numbers(state):
    """All of a state, as a flat list of numbers under each name."""
    numbers = {"round": state.round}
    numbers |= {f"weights/{name}": array for name, array in state.weights.items()}
    numbers |= {f"estimates/{name}": value for name, value in state.estimates.items()}
    for role in ("server_optimizer", "base_optimizer"):
        optimizer = getattr(state, role)
        numbers[f"{role}/steps"] = optimizer.steps
        for slot, arrays in optimizer.slots.items():
            numbers[f"{role}/{slot}"] = np.concatenate([array.ravel() for array in arrays])
    return {name: np.ravel(value).tolist() for name, value in numbers.items()}


def round_numbers(recipe, results):
    """Each figure of the rounds as a list, and the final weights' scores on one client."""
    numbers = {}
    for result in results:
        figures = {
            "client_learning_rate": result.client_learning_rate or 0,  # FedSGD has none
            "server_learning_rate": result.server_learning_rate,
            "dropped": len(result.dropped),
            "empty": len(result.empty),
            **result.metrics,
            **result.measurements,
        }
        for name, value in figures.items():
            numbers.setdefault(name, []).append(float(value))
    scores = ri.NumpyBackend(recipe).evaluate(results[-1].state, [cohort_for(recipe)["Zoë"]])
    return numbers | {f"evaluation/{name}": [value] for name, value in scores.pooled.items()}


def late_trace():
    """From round 1 on, with functions in its recipe and every figure, each wrong on purpose."""
    recipe = ri.FedAvg(_MLP, ri.SGD(halving), aggregator=median)
    first, *later = train(recipe)
    trace = ri.Trace(first.state.weights, recipe, first_round=1)
    for result in later:
        figures = {"client_rate": 0.4321, "server_rate": 0.6789}
        metrics = {"loss": 9.8765, "num_examples": 99}
        trace.add(cohort_for(recipe), result.state.weights, metrics=metrics, **figures)
    return trace, recipe


def bare_trace():
    """With no recipe, weights and clients in plain lists, and one-hot labels."""
    recipe = RECIPES["other_norms"]
    trace = ri.Trace(ri.NumpyBackend(recipe).initialize().weights.to_list())
    for result in train(recipe):
        trace.add(list(cohort_for(recipe).values()), result.state.weights.to_list())
    return trace, recipe


TRACES = {"late": late_trace, "bare": bare_trace}


def write_files():
    baseline = {}
    for name, recipe in RECIPES.items():
        results = train(recipe)
        state = results[-1].state
        baseline[name] = {"state": state_numbers(state), "rounds": round_numbers(recipe, results)}
        ri.save_checkpoint(FILES / f"{name}.npz", state, recipe, SETTINGS)
    lines = [f"{json.dumps(name)}: {json.dumps(numbers)}" for name, numbers in baseline.items()]
    (FILES / "baseline.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    for name, make in TRACES.items():
        trace, _ = make()
        trace.save(FILES / f"{name}.trace")


if __name__ == "__main__":
    write_files()
