import numpy as np
import pytest

import refimpl as ri
from refimpl.summaries import MAX_ROWS, short

MODEL = ri.Model([ri.Dense(4, "relu", name="[red]a/b"), ri.Dense(2, "softmax")], input_shape=(3,))
GOOD, BROKEN = [(np.ones((2, 3)), [0, 1])], [(np.full((1, 3), np.nan), [0])]


def text(record):
    return " ".join(str(record).split())


def test_a_model_shows_each_layers_output_and_weights():
    assert "26 float32 weights" in text(MODEL)
    assert "[red]a/b Dense(4, activation='relu') (4,) 16" in text(MODEL)


def test_weights_count_what_is_not_finite_and_describe_the_rest():
    weights = ri.Weights({"k": np.array([[1.0, 3.0, np.nan]]), "b": np.array([np.inf])})
    assert "k 1×3 float64 2 1 1 3 1 b 1 float64 1" in text(weights)


def test_a_round_says_what_went_wrong():
    backend = ri.NumpyBackend(ri.FedAvg(MODEL, server_optimizer=ri.Adam(0.1)))
    state = backend.initialize()
    assert "accumulator, preconditioner" in text(state)
    assert "DROPPED" in text(next(backend.client_updates(state, [BROKEN])))
    assert "REJECTED" not in text(backend.next(state, [GOOD]))
    said = text(backend.next(state, {"x": BROKEN, "y": []}))
    assert "Round 0 was REJECTED" in said
    assert "dropped (not finite): 'x' without examples: 'y'" in said


def test_names_stay_text_in_a_notebook():
    html = ri.Weights({"<b>k</b>": np.ones(2)})._repr_html_()
    assert "&lt;b&gt;k&lt;/b&gt;" in html


def test_many_clients_make_a_short_table():
    backend = ri.NumpyBackend(ri.FedAvg(MODEL))
    said = text(backend.evaluate(backend.initialize(), [GOOD] * (MAX_ROWS + 60)))
    assert said.endswith("and 60 more")


@pytest.mark.parametrize(
    "call",
    [
        "SGD(0.01)",
        "SGD(CosineDecay(0.1, 10, alpha=0.5), momentum=0.9)",
        "Conv2D(8, (3, 3), strides=(2, 2), activation='relu')",
        "Dense(3, trainable=False)",
        "MaxPooling2D((3, 3))",
        "Clipping(1.0, inner=Zeroing(2.0))",
    ],
)
def test_a_short_description_is_the_call_that_makes_it(call):
    names = {name: getattr(ri, name) for name in ri.__all__ if name[0].isupper() and name in call}
    assert short(eval(call, names)) == call
