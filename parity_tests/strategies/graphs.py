"""Whole models. Each grows along a main line, which branches leave and join again."""

import collections
from dataclasses import replace
from typing import NamedTuple

from hypothesis import strategies as st

import refimpl as ri
from parity_tests.strategies import layers
from parity_tests.strategies.choices import evenly, mostly, rarely
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.layers import GlobalPooling


class Value(NamedTuple):
    """What a layer gives."""

    name: str | None
    shape: tuple
    is_masked: bool = False
    length_from: str | None = None  # the last layer that may have changed an open length

    def lines_up_with(self, other):
        has_same_length = None not in self.shape or self.length_from == other.length_from
        return self.shape[:-1] == other.shape[:-1] and has_same_length


class Growing:
    """A model's layers so far. Each public method grows it, and returns the new value."""

    def __init__(self, draw, first):
        self.draw, self.layers, self.values = draw, [], [first]
        self.inputs = [ri.Input(first.shape, name=first.name)] if first.name else []
        self.counts = collections.Counter()

    @property
    def last(self):
        return self.values[-1]

    def _name(self, stem):
        self.counts[stem] += 1
        return f"{stem}_{self.counts[stem] - 1}".removesuffix("_0")

    def add(self, layer, *read):
        """`layer` may be a strategy. It reads the last value, unless others are given."""
        layer = self.draw(layer) if isinstance(layer, st.SearchStrategy) else layer
        read = read or (self.last,)
        name = self._name(DEFAULT_NAMES[type(layer)])
        inputs = None if read == (self.last,) else [value.name for value in read]
        self.layers.append(replace(layer, name=name, inputs=inputs))

        shapes = [value.shape for value in read]
        shape = layer.merged_shape(shapes) if len(read) > 1 else layer.output_shape(*shapes)
        keeps_steps = (
            layer.mask != "drops" and len(shape) > 1 and not isinstance(layer, GlobalPooling)
        )
        is_masked = keeps_steps and any(value.is_masked for value in read)
        resizes = hasattr(layer, "strides") or getattr(layer, "axis", 0) in (1, -2)
        length_from = name if resizes else read[0].length_from
        self.values.append(Value(name, shape, getattr(layer, "mask_zero", is_masked), length_from))
        return self.last

    def any_layer(self):
        return self.add(layers.rank_keeping(self.last.shape, self.last.is_masked))

    def skip(self):
        """Joins one or two earlier values to the main line."""
        earlier = [value for value in self.values if value.name and not self._is_tokens(value)]
        if not earlier:
            return self.any_layer()
        some = st.lists(st.sampled_from(earlier[::-1]), min_size=1, max_size=2)
        return self._join(self.last, self.draw(some))

    def second_input(self):
        """Either one like the first, which may share its Embedding, or a vector."""
        main, first = self.last, self.values[0]
        if len(self.inputs) != 1:
            return self.skip()
        is_alike = self.draw(st.booleans())
        shape = first.shape if is_alike else (self.draw(st.integers(1, 3)),)
        self.inputs.append(ri.Input(shape, name="extra"))  # it sorts before the first
        self.layers[0] = replace(self.layers[0], inputs=[first.name])
        side = Value("extra", shape)
        if is_alike and self._is_tokens(first):
            shared = st.just(replace(self.layers[0], shares=self.layers[0].name))
            side = self.add(shared | layers.embeddings(st.booleans()), side)
        return self._join(main, [side])

    def used_twice(self):
        """A layer, another, and the first again."""
        start = self.last
        options = [
            layers.dense(start.shape[-1]),
            layers.shape_keeping(start.shape, start.is_masked),
        ]
        options += [] if start.is_masked else [layers.batch_norms] * 2
        options.append(layers.rank_keeping(start.shape, start.is_masked))
        first = self.add(evenly(*options))
        again = replace(self.layers[-1], shares=first.name)
        if first.shape == start.shape and None not in start.shape:
            self.add(layers.dense(start.shape[-1]))
            return self.add(again)
        self.add(layers.dense(start.shape[-1]), start)
        second = self.add(again)._replace(length_from=first.length_from)
        return self._merge([first, second])

    def nested(self):
        """A model as a layer, which may have a skip of its own."""
        start = self.last
        inner = Growing(self.draw, start._replace(name=self.draw(st.sampled_from(["start", None]))))
        inner.any_layer()
        if self.draw(st.booleans()):
            inner.skip()
        self.layers.append(ri.Model(inner.inputs + inner.layers, start.shape))
        name = f"{self._name('model')}_{inner.last.name}"
        length_from = start.length_from if inner.last.lines_up_with(start) else name
        self.values.append(inner.last._replace(name=name, length_from=length_from))
        return self.last

    def _is_tokens(self, value):
        return value == self.values[0] and self.layers and isinstance(self.layers[0], ri.Embedding)

    def _join(self, main, others):
        if main.is_masked and not all(map(main.lines_up_with, others)):
            main = self.add(ri.Rescaling(0.9), main)  # it ends the mask, which may not stretch
        return self._merge([main, *(self._fitted(other, main) for other in others)])

    def _fitted(self, value, main):
        """A branch from `value` to something that has the shape of `main`, or stretches to it."""
        if not value.lines_up_with(main) and len(value.shape) > 1:
            keepdims = len(value.shape) == len(main.shape) and self.draw(st.booleans())
            value = self.add(layers.global_poolings(value.shape, keepdims), value)
        if value.shape[-1] == main.shape[-1] and self.draw(mostly):
            return value
        return self.add(layers.dense(1 if self.draw(rarely) else main.shape[-1]), value)

    def _merge(self, values):
        main, rank = values[0], len(values[0].shape)
        axes = [rank] if all(map(main.lines_up_with, values)) else []
        for axis in range(1, rank):
            rest = {(len(v.shape), v.shape[: axis - 1], v.shape[axis:]) for v in values}
            if len(rest) == 1 and not any(value.is_masked for value in values):
                axes.append(axis)
        joins = [ri.Concatenate(axis - (rank + 1) * self.draw(st.booleans())) for axis in axes]
        merge = self.draw(st.sampled_from([ri.Add(), ri.Multiply(), *joins]))
        merged = self.add(merge, *self.draw(st.permutations(values)))
        if not isinstance(merge, ri.Concatenate) or merge.axis in (-1, rank):
            self.values[-1] = merged._replace(length_from=main.length_from)
        return self.last


@st.composite
def _input_shapes(draw, kind):
    if kind == "image":
        return draw(st.integers(3, 9)), draw(st.integers(3, 9)), draw(st.integers(1, 3))
    if kind == "vector":
        return (draw(st.integers(1, 6)),)
    steps = draw(st.integers(1, 6) | st.none())
    return (steps,) if kind == "tokens" else (steps, draw(st.integers(1, 3)))


def _add_head(draw, model, loss):
    one_class_each = isinstance(loss, ri.SparseCategoricalCrossentropy | ri.CategoricalCrossentropy)
    outputs = draw(st.integers(2 if one_class_each else 1, 5))
    if isinstance(loss, ri.BinaryCrossentropy) and loss.class_weight:
        outputs = 1
    if getattr(loss, "from_logits", False) or not loss.has_accuracy:
        model.add(ri.Dense(outputs))
    elif one_class_each and not model.last.is_masked and draw(st.booleans()):
        model.add(ri.Dense(outputs))
        model.add(ri.Softmax())
    else:
        model.add(ri.Dense(outputs, "softmax" if one_class_each else "sigmoid"))


@st.composite
def models(draw, loss, dtype="float64", may_branch=True):
    """A model whose last layer suits `loss`."""
    kind = draw(st.sampled_from(["image", "tokens", "image", "sequence", "vector", "tokens"]))
    input_shape, is_graph = draw(_input_shapes(kind)), may_branch and draw(st.booleans())
    model = Growing(draw, Value("main" if is_graph and draw(mostly) else None, input_shape))
    if kind == "tokens":
        model.add(layers.embeddings(mostly))

    blocks = [model.skip, model.used_twice, model.second_input, model.nested, model.skip]
    for _ in range(draw(st.sampled_from([2, 3, 4, 1, 0]))):
        model.any_layer()
        if is_graph and len(model.layers) < 7 and draw(mostly):
            draw(st.sampled_from(blocks))()
    rank = len(model.last.shape)
    # Unless it is flattened, each step or pixel has a label of its own.
    if rank > 1 and draw(st.integers(1, 3 if rank == 2 else 10)) != 2:
        model.add(layers.flatteners(model.last.shape, model.last.is_masked))
    if draw(st.booleans()):
        model.any_layer()
    _add_head(draw, model, loss)
    return ri.Model(model.inputs + model.layers, input_shape, dtype)


def chains(loss, dtype="float64"):
    return models(loss, dtype, may_branch=False)
