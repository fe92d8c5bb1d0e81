"""The loss that suits a model's last layers."""

from refimpl.descriptions import losses
from refimpl.descriptions.layers import Activation, Dropout, Flatten, Reshape, Softmax
from refimpl.descriptions.model import Model


def final_activations(model: Model) -> tuple[str, ...]:
    """Each softmax and sigmoid that the model ends in, with no other arithmetic between them."""
    found: list[str] = []
    for layer in model.layers:
        activation = "softmax" if isinstance(layer, Softmax) else getattr(layer, "activation", None)
        if not isinstance(layer, Activation | Softmax | Dropout | Flatten | Reshape):
            found.clear()
        if activation in ("softmax", "sigmoid"):
            found.append(activation)
        elif activation not in (None, "linear"):
            found.clear()
    return tuple(found)


def suitable_loss(model: Model) -> losses.Loss:
    """The loss to assume where the labels are unknown. One linear output is a regression."""
    if model.output_shape == (1,) and not final_activations(model):
        return losses.MeanSquaredError()
    return classification_loss(model)


def classification_loss(model: Model) -> losses.Loss:
    from_logits = not final_activations(model)
    if model.output_shape == (1,):
        return losses.BinaryCrossentropy(from_logits)
    return losses.SparseCategoricalCrossentropy(from_logits)
