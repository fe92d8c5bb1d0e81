"""Single layers that fit an input of a given shape, whose first size may be open."""

from dataclasses import replace

from hypothesis import strategies as st

import refimpl as ri
from parity_tests.strategies.choices import between, evenly, maybe, mostly, rarely
from refimpl.descriptions.regularizers import L1L2

_SMOOTH = ["tanh", "sigmoid", "gelu", "elu", "swish"]
activations = st.sampled_from([None, "relu", "relu", "relu", "softmax", *_SMOOTH])
paddings = st.sampled_from(["valid", "same"])
penalties = maybe(st.builds(L1L2, st.sampled_from([0, 0.01]), st.sampled_from([0, 0.03])))


def _pairs(largest):
    return st.tuples(*(st.integers(1, size) for size in largest))


def _affine(kernel="kernel"):
    return {
        "activation": activations,
        "use_bias": mostly,
        "trainable": mostly,
        f"{kernel}_regularizer": penalties,
        "bias_regularizer": penalties,
    }


def dense(units=None):
    return st.builds(ri.Dense, st.just(units) if units else st.integers(1, 6), **_affine())


def embeddings(mask_zero):
    sizes = st.integers(2, 7), st.integers(1, 4)
    return st.builds(ri.Embedding, *sizes, embeddings_regularizer=penalties, mask_zero=mask_zero)


def _room(length, padding, largest, dilation=1):
    """The largest window that fits."""
    return min(largest, (length - 1) // dilation + 1) if length and padding == "valid" else largest


@st.composite
def convolutions(draw, shape, depthwise=False):
    padding = draw(paddings)
    strides, dilation = draw(_pairs((3, 3))), (1, 1)
    if draw(rarely):
        strides, dilation = dilation, strides
    size = draw(_pairs(_room(shape[axis], padding, 4, dilation[axis]) for axis in (0, 1)))
    settings = draw(st.fixed_dictionaries(_affine("depthwise" if depthwise else "kernel")))
    settings["dilation_rate"] = dilation
    if depthwise:
        return ri.DepthwiseConv2D(size, strides[0], padding, draw(st.integers(1, 2)), **settings)
    return ri.Conv2D(draw(st.integers(1, 4)), size, strides, padding, **settings)


@st.composite
def convolutions_1d(draw, shape):
    padding = draw(st.sampled_from(["causal", "valid", "same"]))
    strides, dilation = draw(st.sampled_from([(1, 1), (2, 1), (1, 2), (3, 1), (1, 3)]))
    size = draw(st.integers(1, _room(shape[0], padding, 4, dilation)))
    settings = draw(st.fixed_dictionaries(_affine())) | {"dilation_rate": dilation}
    return ri.Conv1D(draw(st.integers(1, 4)), size, strides, padding, **settings)


@st.composite
def poolings(draw, shape):
    kind = draw(st.sampled_from([ri.MaxPooling2D, ri.MaxPooling2D, ri.AveragePooling2D]))
    padding = draw(paddings)
    size = draw(_pairs(_room(length, padding, 3) for length in shape[:2]))
    return kind(size, draw(maybe(_pairs((3, 3)))), padding)


@st.composite
def poolings_1d(draw, shape):
    kind = draw(st.sampled_from([ri.MaxPooling1D, ri.AveragePooling1D]))
    padding = draw(paddings)
    size = draw(st.integers(1, _room(shape[0], padding, 3)))
    return kind(size, draw(maybe(st.integers(1, 3))), padding)


def global_poolings(shape, keepdims):
    kinds = {
        2: [ri.GlobalAveragePooling1D, ri.GlobalMaxPooling1D],
        3: [ri.GlobalAveragePooling2D, ri.GlobalMaxPooling2D],
    }
    return st.one_of(st.builds(kind, keepdims=st.just(keepdims)) for kind in kinds[len(shape)])


@st.composite
def recurrent(draw, return_sequences):
    settings = {
        **_affine(),
        "activation": st.sampled_from(["tanh", "tanh", "relu", "linear", *_SMOOTH]),
        "recurrent_activation": st.sampled_from(["sigmoid", "sigmoid", "sigmoid", "tanh"]),
        "recurrent_regularizer": penalties,
        "go_backwards": st.booleans(),
        "return_sequences": st.just(return_sequences),
        "trainable": st.just(True),
    }
    units = st.integers(1, 4)
    lstm = st.builds(ri.LSTM, units, unit_forget_bias=mostly, **settings)
    layer = draw(lstm | st.builds(ri.GRU, units, reset_after=st.booleans(), **settings))
    if draw(st.booleans()):
        layer = ri.Bidirectional(layer, draw(st.sampled_from(["concat", "sum", "mul", "ave"])))
    return replace(layer, trainable=draw(mostly))


def _normalizations(channels):
    def numbers(low, high):
        return between(low, high) | st.tuples(*[between(low, high)] * channels)

    given = st.builds(ri.Normalization, mean=numbers(-0.4, 0.5), variance=numbers(0.5, 2))
    return st.just(ri.Normalization()) | given


_NORMAL = {
    "center": mostly,
    "scale": mostly,
    "trainable": mostly,
    "gamma_regularizer": penalties,
    "epsilon": st.sampled_from([1e-3, 0.05]),
}
batch_norms = st.builds(
    ri.BatchNormalization, momentum=between(0.5, 0.99), training=st.booleans(), **_NORMAL
)


def shape_keeping(shape, is_masked):
    groups = [-1, *(count for count in range(1, shape[-1] + 1) if shape[-1] % count == 0)]
    group_norms = st.builds(ri.GroupNormalization, st.sampled_from(groups), **_NORMAL)
    # TffBackend refuses a seed on an open length, and a model refuses a mask at these two norms.
    seeds = st.none() if None in shape else st.none() | st.integers(0, 1000)
    return st.one_of(
        st.builds(ri.Activation, activations.filter(bool)),
        st.just(ri.ReLU()),
        st.builds(
            ri.ReLU, maybe(between(0.7, 2)), st.sampled_from([0, 0.1]), st.sampled_from([0, 0.2])
        ),
        st.builds(ri.LeakyReLU, between(0.05, 0.5)),
        st.builds(ri.Rescaling, between(-1.7, 1.5), between(-0.3, 0.4)),
        st.builds(ri.Dropout, between(0.1, 0.5), seed=seeds),
        st.builds(ri.LayerNormalization, **_NORMAL),
        _normalizations(shape[-1]),
        *([] if is_masked else [batch_norms, group_norms]),
    )


def rank_keeping(shape, is_masked):
    options = [dense(), shape_keeping(shape, is_masked), shape_keeping(shape, is_masked)]
    if len(shape) == 2:
        options += [convolutions_1d(shape), poolings_1d(shape), recurrent(return_sequences=True)]
    if is_masked:  # most other layers would end the mask
        options += [dense(), recurrent(return_sequences=True), recurrent(return_sequences=True)]
    if len(shape) == 3:
        borders = st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * 2)
        options += [convolutions(shape), convolutions(shape), poolings(shape), poolings(shape)]
        options += [convolutions(shape, depthwise=True), st.builds(ri.ZeroPadding2D, borders)]
    pooled = [global_poolings(shape, keepdims=True)] if len(shape) > 1 else []
    return evenly(*options, *options, *pooled)


def flatteners(shape, is_masked):
    options = [global_poolings(shape, keepdims=False)]
    if None not in shape:
        options.append(st.sampled_from([ri.Flatten(), ri.Reshape((-1,))]))
    if len(shape) == 2:
        options.append(recurrent(return_sequences=False))
    if is_masked:
        options += [recurrent(return_sequences=False), st.just(ri.GlobalAveragePooling1D())]
    return evenly(*options)
