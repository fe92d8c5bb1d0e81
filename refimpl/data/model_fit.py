"""Whether data has the form that a model takes and gives, and what its labels mean to it."""

from refimpl.data.federation import Federation
from refimpl.data.labels import step_classes
from refimpl.data.read_options import name_list, option
from refimpl.data.scaling import sample
from refimpl.descriptions.loss_choice import final_activations
from refimpl.descriptions.model import Model
from refimpl.errors import InputError


def check_one_input(path: str, model: Model) -> None:
    if len(model.inputs) > 1:
        found = f"{len(model.inputs)} ({name_list(each.name for each in model.inputs)})"
        hint = "--data gives one array. In Python, train on batches whose x maps names to arrays."
        raise InputError(f"--model {path}", "a model with one input", found, hint)


def labelled_for(model: Model, data: Federation) -> Federation:
    """A row of whole numbers may be tokens, tags or quantities. The model's output tells which."""
    *steps, outputs = model.output_shape
    labels = data.train.label_shape
    has_one_for_each = outputs == 1 if steps else labels == (outputs,)
    if has_one_for_each and not final_activations(model):
        return data.labelled_as("quantity") if data.label_type or (steps and labels) else data
    if len(steps) == 1 and step_classes(sample(data.train).y) is not None:
        return data.labelled_as("sequence")
    return data


def check_labels_fit(model: Model, data: Federation) -> None:
    """In their form. Their values are checked with each batch."""
    where = f"--model, for {data.train.info.where}"
    *steps, outputs = model.output_shape
    labels = data.train.label_shape
    found = f"outputs of shape {model.output_shape}"
    if data.label_type == "sequence" and steps not in ([None], [labels[0]]):
        hint = "Try shakespeare_lstm, or give the last recurrent layer return_sequences=True."
        raise InputError(where, f"an output for each of {labels[0]:,} steps", found, hint)
    if data.label_type == "tags" and (steps or labels != (outputs,)):
        hint = "Try stackoverflow_tags, or change the last layer."
        raise InputError(where, f"an output for each of {labels[0]:,} tags", found, hint)
    if data.label_type == "tags" and "softmax" in final_activations(model):
        hint = "A softmax chooses one class, and these examples have any number of tags."
        raise InputError(where, "a sigmoid or logits at the end", "a softmax", hint)
    if steps and not labels and data.label_type != "inputs":
        hint = f"Add a Flatten or a pool. An autoencoder needs {option('label_type', 'inputs')}."
        raise InputError(where, "one prediction for each example's one label", found, hint)


def check_inputs_can_be_rebuilt(model: Model, data: Federation) -> None:
    if data.label_type != "inputs":
        return
    where = f"--model, for {data.train.info.where}"
    if model.output_shape != model.input_shape:
        expected = f"outputs of the inputs' shape {model.input_shape}"
        hint = "Try emnist_autoencoder, or end the model in a Reshape."
        raise InputError(where, expected, str(model.output_shape), hint)
    x = sample(data.train).x
    if final_activations(model) and not 0 <= x.min() <= x.max() <= 1:
        expected = "inputs from 0 to 1, which is all that the last layer can give back"
        hint = "Bring them into that range, or pass a model that ends in a linear layer."
        raise InputError(where, expected, f"{x.min():.3g} to {x.max():.3g}", hint)
