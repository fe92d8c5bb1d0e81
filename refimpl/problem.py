"""What a command trains: a model with its starting weights, its loss, and data that fits it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from refimpl import zoo
from refimpl.data import model_fit
from refimpl.data.federation import DataOptions, Federation
from refimpl.data.loading import means_for, within_memory
from refimpl.data.read_options import name_list, option
from refimpl.data.scaling import fit_scaling
from refimpl.descriptions.layers import Dense, Softmax
from refimpl.descriptions.loss_choice import classification_loss, final_activations
from refimpl.descriptions.losses import BinaryCrossentropy, Loss, MeanSquaredError
from refimpl.descriptions.model import Model
from refimpl.descriptions.preprocessing import Preprocessing, Scaling
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.files.exports import (
    Record,
    read_record,
    with_scaling_layers,
    without_scaling_layers,
    without_scaling_weights,
)
from refimpl.files.models import load_model, load_weights
from refimpl.pretrained import looks_untrained, scaling_for_weights
from refimpl.weights import Weights

_DEFAULT_MODELS: dict[str | None, str] = {
    "sequence": "shakespeare_lstm",
    "inputs": "emnist_autoencoder",
}


@dataclass(frozen=True)
class Problem:
    model: Model
    weights: Weights | None  # None leaves them to the seed
    loss: Loss
    federation: Federation

    @property
    def preprocessing(self) -> Preprocessing | None:
        """What to save with the trained model. None for arrays that needed no preparation."""
        found = self.federation.preprocessing
        options = self.federation.train.info.options
        unscaled_on_request = isinstance(options, DataOptions) and options.scale is False
        is_plain = found.classes is not None and found == Preprocessing(classes=found.classes)
        return None if is_plain and not unscaled_on_request else found


@dataclass(frozen=True)
class ModelOptions:
    """The commands' options for the model: a name from the zoo or a file, and its weights."""

    model: str | None = None
    weights: str | None = None
    layout: str = "keras"
    dtype: str | None = None

    def load(self, data: DataOptions, seed: int = 0, partition: str = "iid") -> Problem:
        """`partition` is for data without clients, where `data` names no partition."""
        record = self._record()
        known = record.preprocessing if record else None
        if self.model is None or self.model in zoo.MODELS:
            wanted = self._zoo_shape(data, record)
            data = self._with_zoo_labels(data)
            raw = data.read(seed, input_shape=wanted, partition=partition, known=known)
            model = _from_zoo(self.model, raw.shape_for(wanted), raw)
            if record and record.model:
                model = with_scaling_layers(model, record.preprocessing.scaling)
            weights = (
                load_weights(self.weights, model, layout=self.layout) if self.weights else None
            )
        elif Path(self.model).exists():
            model, weights = load_model(self.model, self.weights, layout=self.layout)
            model_fit.check_one_input(self.model, model)
            raw = data.read(seed, input_shape=model.input_shape, partition=partition, known=known)
            if not (known or data.label_type):
                raw = model_fit.labelled_for(model, raw)
        else:
            expected = f"a model file, or one of {', '.join(zoo.MODELS)}"
            raise InputError("--model", expected, repr(self.model), "Check the spelling.")

        if known and weights is not None:
            # Training goes on as it began: on scaled data, without the layers that scale it.
            model = without_scaling_layers(model, known.scaling)
            weights = without_scaling_weights(
                self.weights or str(self.model), weights, known.scaling
            )
        model_fit.check_labels_fit(model, raw)
        loss = _loss_for(model, raw)
        with within_memory(data.data):
            federation = _fitted_to(model, weights, loss, raw, data, known)
        model_fit.check_inputs_can_be_rebuilt(model, federation)
        return Problem(replace(model, dtype=self.dtype or model.dtype), weights, loss, federation)

    def _record(self) -> Record | None:
        """What the weights' file, or else the model's, says of the data that it was trained on."""
        record = read_record(self.weights) if self.weights else None
        if record or self.model is None or self.model in zoo.MODELS:
            return record
        return read_record(self.model)

    def _with_zoo_labels(self, data: DataOptions) -> DataOptions:
        if self.model not in zoo.LABEL_TYPES:
            return data
        made_for = zoo.LABEL_TYPES[self.model]
        if data.label_type not in (None, made_for):
            expected = f"{made_for}, which {self.model} is made for"
            raise InputError("--label-type", expected, str(data.label_type), "Leave it out.")
        return replace(data, label_type=made_for)

    def _zoo_shape(self, data: DataOptions, record: Record | None) -> Shape | None:
        if record and record.model:
            return record.model.input_shape
        return zoo.IMAGE if data.data == "digits" and self.model in zoo.FOR_28_BY_28 else None


def _from_zoo(name: str | None, shape: Shape, data: Federation) -> Model:
    """The model, with as many inputs and outputs as the data needs."""
    name = name or _DEFAULT_MODELS.get(data.label_type) or ("cnn" if len(shape) == 3 else "mlp")
    made_for = zoo.LABEL_TYPES.get(name)
    if made_for == "sequence" and len(shape) > 1:
        expected = "a row of token numbers for each example"
        hint = "For steps that hold several numbers, pass a model file."
        raise InputError(f"--model {name}", expected, f"inputs of shape {data.input_shape}", hint)
    if made_for:
        shape = (math.prod(shape),)
    outputs = math.prod(shape) if made_for == "inputs" else data.classes or 1
    try:
        model = zoo.MODELS[name](shape, outputs)
    except InputError as error:
        expected = f"a model that fits examples of shape {shape}"
        raise InputError("--model", expected, name, "Try mlp or softmax.") from error
    if made_for or (data.classes and data.label_type != "tags"):
        return model
    # A softmax chooses one class, which suits neither a quantity nor tags.
    hidden = [layer for layer in model.layers if not isinstance(layer, Softmax)][:-1]
    last = Dense(outputs, "sigmoid") if data.label_type == "tags" else Dense(1)
    return replace(model, layers=[*hidden, last])


def _loss_for(model: Model, data: Federation) -> Loss:
    if data.classes is None:
        return MeanSquaredError()
    if data.label_type == "tags":  # summed over the batch, as in TFF's task
        return BinaryCrossentropy(from_logits=not final_activations(model), reduction="sum")
    if data.classes > 2 and model.output_shape == (1,) and not final_activations(model):
        expected = f"an output for each of the labels' {data.classes:,} classes"
        hint = f"If the label is a quantity, pass {option('label_type', 'quantity')}."
        raise InputError("--model", expected, "one output", hint)
    return classification_loss(model)


def _fitted_to(
    model: Model,
    weights: Weights | None,
    loss: Loss,
    raw: Federation,
    data: DataOptions,
    known: Preprocessing | None,
) -> Federation:
    """The data under the scaling that the weights were trained with, or that suits new ones."""
    shape = raw.shape_for(model.input_shape)
    if known:
        if data.scale and known.scaling == Scaling():
            expected = "the data unscaled, as the weights were trained on it"
            raise InputError("the model", expected, "--scale", "Leave it out.")
        note = "The data was prepared as the model's file records."
        return raw.prepared(shape, known.scaling, known.means or means_for(raw.train), note)

    means = means_for(raw.train)
    if data.defaults == 1:
        weights = None  # those defaults scale the data whatever the weights
    if weights is not None and not looks_untrained(model, weights):
        _check_all_classes_occur(model, raw)
    if not data.may_scale_for(model):
        return raw.prepared(shape, Scaling(), means)
    if weights is None or data.scale:
        return raw.prepared(shape, fit_scaling(raw.train), means)
    scaling, notes = scaling_for_weights(model, weights, loss, raw, means)
    return raw.prepared(shape, scaling, means, *notes)


def _check_all_classes_occur(model: Model, data: Federation) -> None:
    """Names are numbered in sorted order, so a class that is absent would shift the later ones."""
    classes = max(model.output_shape[-1], 2)
    if data.classes and data.class_names and len(data.class_names) < classes:
        expected = f"all {classes:,} classes of the trained model, whose file does not name them"
        hint = "Write the labels as the model's class numbers, from 0."
        raise InputError(
            data.train.info.where, expected, f"only {name_list(data.class_names)}", hint
        )
