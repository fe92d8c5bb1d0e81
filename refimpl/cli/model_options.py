"""The options that choose a model, and the model, loss and data that they lead to."""

from dataclasses import dataclass, replace
from pathlib import Path

import click

from refimpl import zoo
from refimpl.checking.doctor.doctor import suitable_loss
from refimpl.checking.doctor.numpy_model import final_activations
from refimpl.cli.data_options import DataOptions
from refimpl.cli.groups import option_group
from refimpl.cli.paths import Input
from refimpl.data.federation import Federation
from refimpl.descriptions import losses
from refimpl.descriptions.layers import Dense, Softmax
from refimpl.descriptions.model import Model
from refimpl.errors import InputError
from refimpl.files.models import LAYOUTS, load_model, load_weights
from refimpl.weights import Weights


@dataclass(frozen=True)
class Problem:
    model: Model
    weights: Weights | None  # None leaves them to the seed
    loss: losses.Loss
    federation: Federation


@dataclass(frozen=True)
class ModelOptions:
    model: str | None = None
    weights: str | None = None
    layout: str = "keras"
    dtype: str | None = None

    def load(self, data: DataOptions, seed: int, partition: str = "iid") -> Problem:
        if self.model is None or self.model in zoo.MODELS:
            # The stories' models keep their own size, so the bundled digits are enlarged to it.
            story = data.data == "digits" and str(self.model).startswith("story")
            shape = zoo.IMAGE if story else None
            federation = data.load(seed, input_shape=shape, partition=partition)
            model = _from_zoo(self.model, federation)
            weights = (
                load_weights(self.weights, model, layout=self.layout) if self.weights else None
            )
        elif Path(self.model).exists():
            model, weights = load_model(self.model, self.weights, layout=self.layout)
            federation = data.load(seed, model=model, partition=partition)
        else:
            expected = f"a model file, or one of {', '.join(zoo.MODELS)}"
            raise InputError("--model", expected, repr(self.model), "Check the spelling.")
        model = replace(model, dtype=self.dtype or model.dtype)
        return Problem(model, weights, _loss_for(model, federation), federation)


def _from_zoo(name: str | None, federation: Federation) -> Model:
    shape = federation.input_shape
    name = name or ("cnn" if len(shape) == 3 else "mlp")
    try:
        model = zoo.MODELS[name](shape, federation.classes or 1)
    except InputError as error:
        expected = f"a model that fits examples of shape {shape}"
        raise InputError("--model", expected, name, "Try mlp or softmax.") from error
    if federation.classes:
        return model
    body = [layer for layer in model.layers if not isinstance(layer, Softmax)][:-1]
    return replace(model, layers=[*body, Dense(1)])  # a quantity needs no softmax


def _loss_for(model: Model, federation: Federation) -> losses.Loss:
    if federation.classes is None:
        return losses.MeanSquaredError()
    if model.output_shape == (1,):
        return losses.BinaryCrossentropy(from_logits=not final_activations(model))
    return suitable_loss(model)


model_options = option_group(
    "model",
    ModelOptions,
    click.option(
        "--model",
        metavar="NAME|FILE",
        type=Input(names=zoo.MODELS),
        help=f"{', '.join(zoo.MODELS)}, or a Keras file. By default cnn for images, else mlp. "
        "The loss follows from the last layer and the labels.",
    ),
    click.option("--weights", metavar="FILE", type=Input(), help="Start from these weights."),
    click.option(
        "--layout", type=click.Choice(LAYOUTS), default="keras", help="The weight file's layout."
    ),
    click.option("--dtype", type=click.Choice(["float32", "float64"])),
)
