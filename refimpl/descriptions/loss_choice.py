"""The loss that suits a model's last layers."""

from refimpl.descriptions import losses
from refimpl.descriptions.layers import Activation, Dropout, Flatten, Reshape, Softmax
from refimpl.descriptions.model import Model


def final_activations(model: Model) -> tuple[str, ...]:
    """Each softmax and sigmoid that the model ends in, with no other arithmetic between them."""
    found: list[str] = []
    previous = None
    for node in model.nodes:
        layer = node.layer
        activation = "softmax" if isinstance(layer, Softmax) else getattr(layer, "activation", None)
        is_plain = isinstance(layer, Activation | Softmax | Dropout | Flatten | Reshape)
        if not is_plain or node.sources != (previous,):
            found.clear()
        previous = node.name
        if activation in ("softmax", "sigmoid"):
            found.append(activation)
        elif activation not in (None, "linear"):
            found.clear()
    return tuple(found)


def suitable_loss(model: Model) -> losses.Loss:
    """The loss to assume where the labels are unknown. One linear output is a regression."""
    if model.output_shape[-1] == 1 and not final_activations(model):
        return losses.MeanSquaredError()
    return classification_loss(model)


def classification_loss(model: Model) -> losses.Loss:
    from_logits = not final_activations(model)
    if model.output_shape[-1] == 1:
        return losses.BinaryCrossentropy(from_logits)
    # Where token 0 is padding, so is label 0. As in TFF's baselines, the accuracy leaves it out.
    is_padded = len(model.output_shape) > 1 and bool(model.nodes[-1].masks)
    return losses.SparseCategoricalCrossentropy(from_logits, masked_tokens=[0] * is_padded)
