"""A recipe's model in the form that TFF's builders take."""

import warnings
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from refimpl.descriptions import layers, losses, sequence_layers
from refimpl.descriptions.layers import BatchNormalization, Dropout, Layer, Normalization
from refimpl.descriptions.recipes import Recipe, own_layers
from tff_backend.tff_losses import keras_loss, keras_metrics
from tff_backend.to_keras import KerasGraph, keras_layer

_MAX_POOLS = layers.MaxPooling2D, sequence_layers.MaxPooling1D
_CONVOLUTIONS = layers.Conv2D, layers.DepthwiseConv2D, sequence_layers.Conv1D


def takes_seed(layer: Layer) -> bool:
    """Keras's unseeded Dropout cannot be repeated, so ours gets a seed with each batch."""
    return isinstance(layer, Dropout) and layer.seed is None and layer.rate > 0


def needs_guard(layer: Layer) -> bool:
    """In TFF, a batch of no rows makes these crash or give NaN, and max-pooling hides a NaN."""
    return isinstance(layer, (*_CONVOLUTIONS, *_MAX_POOLS, BatchNormalization))


def weight_names(recipe: Recipe) -> tuple[list[str], list[str]]:
    """The arrays that TFF holds as trainable, and as non-trainable, in its order."""
    moving = sorted(recipe.moving, key=lambda parameter: parameter.role == "statistic")
    names = [parameter.name for parameter in moving]
    return names, [p.name for p in recipe.model.parameters if p.name not in names]


# Federated evaluation calls this inside a tf.function, where AutoGraph would rewrite it.
@tf.autograph.experimental.do_not_convert
def tff_model(recipe: Recipe, *, guarded: bool = False, weighted: bool = False) -> Any:
    model = own_layers("TffBackend", recipe)
    seed = tf.keras.Input((), dtype="int64")
    last_outputs: dict[Any, Any] = {}  # of each BatchNorm that measures

    def call(position: int, layer: Layer, twin: Any, x: Any) -> Any:
        if isinstance(layer, Dropout) and takes_seed(layer):
            return _StatelessDropout(layer.rate, position, model.dtype)(x, seed)
        if isinstance(layer, Dropout) and layer.shares:
            # Keras's seed grows with each call, so a twin that is used twice would draw others.
            twin = keras_layer(model, layer, recipe.seed)
        if isinstance(layer, BatchNormalization) and not layer.tracks_statistics:
            return twin(x, training=False)
        if isinstance(layer, Normalization):
            _read_statistics_in_each_call(twin)
        if twin in last_outputs:
            x = _After(dtype=model.dtype)([x, last_outputs[twin]])
        y = _guarded(twin, x) if guarded and needs_guard(layer) else twin(x)
        if isinstance(layer, BatchNormalization):
            last_outputs[twin] = y
        return y

    graph = KerasGraph(model, recipe.seed, call)
    # By position, because TFF takes a plain dict only if its keys are sorted.
    inputs: Any = tuple(graph.inputs.values()) if len(model.inputs) > 1 else graph.inputs
    x_spec = tf.nest.map_structure(lambda it: tf.TensorSpec(it.shape, it.dtype), inputs)
    if any(map(takes_seed, model.layers)):
        inputs = (inputs, seed)
        x_spec = (x_spec, tf.TensorSpec([1], tf.int64))
    labels = [None, *model.output_shape[:-1]]
    y_spec: Any = tf.TensorSpec([None, *model.output_shape], model.dtype)
    if isinstance(recipe.loss, losses.SparseCategoricalCrossentropy):
        y_spec = tf.TensorSpec(labels, tf.int32)
    with warnings.catch_warnings():
        # TFF warns that it loses the statistics; here the recipe has chosen what becomes of them.
        warnings.filterwarnings("ignore", "Batch Normalization contains")
        stock = tff.learning.models.from_keras_model(
            tf.keras.Model(inputs, graph.output),
            keras_loss(recipe.loss, weighted),
            input_spec=(
                x_spec,
                (y_spec, tf.TensorSpec(labels, model.dtype)) if weighted else y_spec,
            ),
            metrics=keras_metrics(recipe),
        )
    return _InRecipesOrder(stock, recipe, graph.variables)


def _read_statistics_in_each_call(layer: Any) -> None:
    """Keras's Normalization copies them once, and would miss those that the server sends."""
    stock = layer.call

    def call(x: Any) -> Any:
        layer.finalize_state()
        return stock(x)

    layer.call = call


def _guarded(layer: Any, x: Any) -> Any:
    """Lends a batch of no rows one row of zeros, and keeps a NaN that pooling would lose."""
    rows = tf.shape(x)[0]
    # Not tf.pad, which oneDNN merges into a frozen convolution and then ignores for rows.
    lent = tf.concat([[tf.maximum(1 - rows, 0)], tf.shape(x)[1:]], axis=0)
    x = tf.ensure_shape(tf.concat([x, tf.zeros(lent, x.dtype)], axis=0), x.shape)
    y = layer(x)
    if isinstance(layer, tf.keras.layers.MaxPooling2D | tf.keras.layers.MaxPooling1D):
        lost = layer(tf.cast(tf.math.is_nan(x), x.dtype)) > 0
        y = y * tf.where(lost, tf.constant(float("nan"), x.dtype), tf.constant(1, x.dtype))
    return y[:rows]


class _After(tf.keras.layers.Layer):
    """Gives its first input once the second is there.

    Keras runs layers by their depth, and a shared BatchNorm must measure in the model's order.
    """

    def call(self, inputs: Any) -> Any:
        return tf.identity(inputs[0])


class _StatelessDropout(tf.keras.layers.Layer):
    def __init__(self, rate: float, position: int, dtype: str) -> None:
        super().__init__(dtype=dtype)
        self.supports_masking = True
        self.rate = rate
        self.position = position

    def call(self, x: Any, seed: Any, training: bool = False) -> Any:
        if not training:
            return x
        seed = tf.stack([seed[0], tf.constant(self.position, tf.int64)])
        return tf.nn.experimental.stateless_dropout(x, self.rate, seed, rng_alg="philox")


class _InRecipesOrder(tff.learning.models.VariableModel):
    """Lists the variables as `weight_names` does, and returns BatchNorm's statistics to the server.

    TFF sends back only what is trainable. So each statistic has a trainable stand-in, whose
    gradient is the step that Keras would have taken. `optimizers.PassingStatistics` applies it.
    """

    trainable_variables = property(lambda self: self._moving)
    non_trainable_variables = property(lambda self: self._fixed)

    def __init__(self, stock: Any, recipe: Recipe, variables: dict[str, Any]) -> None:
        self.stock = stock
        returned = [p for p in recipe.moving if p.role == "statistic"]
        counters = [p for p in recipe.model.parameters if variables[p.name].dtype.is_integer]
        stand_ins = {
            p.name: tf.Variable(tf.zeros(p.shape, recipe.model.dtype))
            for p in (*returned, *counters)
        }
        self.statistics = [variables[p.name] for p in returned]
        self.stand_ins = [stand_ins[p.name] for p in returned]
        listed = variables | stand_ins
        self._moving, self._fixed = ([listed[n] for n in names] for names in weight_names(recipe))

    def _load_statistics(self) -> None:
        for statistic, stand_in in zip(self.statistics, self.stand_ins, strict=True):
            statistic.assign(stand_in)

    @tf.function
    def forward_pass(self, batch_input: Any, training: bool = True) -> Any:
        self._load_statistics()
        output = self.stock.forward_pass(batch_input, training=training)
        loss = output.loss
        for statistic, stand_in in zip(self.statistics, self.stand_ins, strict=True):
            # An empty batch has no mean to move towards.
            step = tf.where(output.num_examples > 0, stand_in - statistic, 0.0 * stand_in)
            loss += tf.reduce_sum(tf.stop_gradient(step) * (stand_in - tf.stop_gradient(stand_in)))
        return tff.learning.models.BatchOutput(loss, output.predictions, output.num_examples)

    def predict_on_batch(self, batch_input: Any, training: bool = True) -> Any:
        self._load_statistics()
        return self.stock.predict_on_batch(batch_input, training)

    local_variables = property(lambda self: self.stock.local_variables)
    input_spec = property(lambda self: self.stock.input_spec)

    def report_local_unfinalized_metrics(self) -> Any:
        return self.stock.report_local_unfinalized_metrics()

    def metric_finalizers(self) -> Any:
        return self.stock.metric_finalizers()

    def reset_metrics(self) -> None:
        self.stock.reset_metrics()
