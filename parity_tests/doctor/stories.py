"""Stories 000 and 003 as their users wrote them, in TFF 0.87's names. This imports TFF."""

import collections

import numpy as np

import tff_backend as tb  # noqa: F401  (first, so that TFF starts quietly)

# isort: split
import tensorflow as tf
import tensorflow_federated as tff

layers = tf.keras.layers
SPEC = collections.OrderedDict(
    x=tf.TensorSpec([None, 28, 28, 1], tf.float32), y=tf.TensorSpec([None, 1], tf.int32)
)


def cohort(clients=2, rows=8):
    rng = np.random.default_rng(0)

    def batch():
        x = (rng.random((rows, 28, 28, 1)) ** 3).astype(np.float32)
        return collections.OrderedDict(x=x, y=rng.integers(10, size=(rows, 1), dtype=np.int32))

    return [[batch(), batch()] for _ in range(clients)]


def wrapped(keras_model, loss=None, spec=SPEC):
    loss = loss or tf.keras.losses.SparseCategoricalCrossentropy()
    return tff.learning.models.from_keras_model(keras_model, loss, spec)


def cnn_000():
    bias = {"bias_initializer": tf.keras.initializers.LecunNormal(seed=137)}
    return tf.keras.Sequential(
        [
            layers.Conv2D(64, 5, activation="relu", input_shape=(28, 28, 1), **bias),
            layers.MaxPooling2D(2),
            layers.Conv2D(32, 5, activation="relu", **bias),
            layers.MaxPooling2D(2),
            layers.Reshape((512,)),
            layers.Dense(150, "relu", **bias),
            layers.Dense(10, "softmax", **bias),
        ]
    )


def setting_weights(get_weights):
    def model_fn():
        keras_model = cnn_000()
        keras_model.set_weights(get_weights())
        return wrapped(keras_model)

    return model_fn


class Cnn003(tf.keras.Model):
    def __init__(self):
        super().__init__(name="cnn")
        self.chain = [
            layers.Conv2D(32, 5, padding="same", activation="relu", name="conv2d"),
            layers.MaxPooling2D(2),
            layers.Conv2D(64, 5, padding="same", activation="relu", name="conv2d_1"),
            layers.MaxPooling2D(2),
            layers.Flatten(),
            layers.Dense(1024, "relu", name="dense"),
            layers.Dense(10, name="dense_1"),
        ]

    def call(self, x):
        for layer in self.chain:
            x = layer(x)
        return x


class Model003(tff.learning.models.VariableModel):
    """Lists fresh zeros, which the forward pass never touches; if `repaired`, the real ones."""

    def __init__(self, repaired=False):
        self.cnn = Cnn003()
        self.cnn(tf.zeros([1, 28, 28, 1]))
        self.listed = self.cnn.trainable_variables
        if not repaired:
            names = [v.name.removesuffix(":0").replace("/", "_") for v in self.listed]
            self.listed = [
                tf.Variable(lambda v=v: tf.zeros(v.shape), name=name)
                for v, name in zip(self.listed, names, strict=True)
            ]
        self.seen = tf.Variable(0.0, trainable=False)

    trainable_variables = property(lambda self: self.listed)
    non_trainable_variables = property(lambda self: [])
    local_variables = property(lambda self: [self.seen])
    input_spec = property(lambda self: SPEC)

    @tf.function
    def predict_on_batch(self, x, training=True):
        return self.cnn(x)

    @tf.function
    def forward_pass(self, batch, training=True):
        logits, rows = self.predict_on_batch(batch["x"]), tf.shape(batch["x"])[0]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"][:, 0], logits)
        self.seen.assign_add(tf.cast(rows, tf.float32))
        return tff.learning.models.BatchOutput(tf.reduce_mean(losses), logits, rows)

    @tf.function
    def report_local_unfinalized_metrics(self):
        return collections.OrderedDict(seen=[self.seen.read_value()])

    def metric_finalizers(self):
        return collections.OrderedDict(seen=tf.function(lambda values: values[0]))

    @tf.function
    def reset_metrics(self):
        self.seen.assign(0.0)


def fed_avg(model_fn):
    sgd = tff.learning.optimizers.build_sgdm
    return tff.learning.algorithms.build_weighted_fed_avg(model_fn, sgd(0.02), sgd(1.0))
