"""Weights as users have them, in memory or in a file. Every entry point reads them here."""

import os

import numpy as np

from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.model import Model
from refimpl.errors import InputError, check_choice
from refimpl.files.keras_entries import Entry
from refimpl.files.keras_writing import config_of
from refimpl.files.model_formats import read_model_file
from refimpl.layouts.architecture import arrays_for_model
from refimpl.layouts.sides import as_tffs_lists
from refimpl.layouts.table import LAYOUTS
from refimpl.weight_checks import check_arrays
from refimpl.weight_reading.holders import WeightSet, standard_names, unpack
from refimpl.weights import Weights, WeightsLike


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def read_weights(where: str, source: WeightsLike, config: Entry | None = None) -> WeightSet:
    """`config` is the architecture to assume for a Keras file that has none of its own."""
    if isinstance(source, str | os.PathLike):
        where = str(source)
        weights = read_model_file(source, config)
    else:
        weights = unpack(where, source)
    if not weights.arrays:
        hint = "An architecture holds none, and nor does a Keras model until it is built."
        raise InputError(where, "at least one array", "none", hint)
    return weights


def check_weights(model: Model | ExternalModel, weights: WeightsLike) -> Weights:
    """`weights` in the model's order, names and dtype. They may share the caller's arrays."""
    if is_path(weights) and isinstance(model, ExternalModel):
        where = str(weights)
        return check_arrays(where, read_weights(where, weights), model.parameters, model.dtype)
    if is_path(weights) and isinstance(model, Model):
        where = str(weights)
        return fit_to_model(where, read_weights(where, weights, config_of(model)), model, "keras")
    return check_arrays("weights", weights, model.parameters, model.dtype)


def copy_start_weights(model: Model | ExternalModel, weights: WeightsLike) -> Weights:
    checked = check_weights(model, weights)
    for name, array in checked.items():
        if bad := np.count_nonzero(~np.isfinite(array)):
            hint = "No round could succeed; start from earlier weights."
            raise InputError(f"weights, {name}", "finite values", f"{bad} NaN or Inf", hint)
    return checked.map(np.array)


def label_weights(where: str, source: WeightsLike) -> Weights:
    """For a model that is not known yet. The arrays may be the caller's own."""
    weights = read_weights(where, source)
    if weights.order == "none" and weights.numbers_give_order:
        return Weights(sorted(weights.arrays.items()))  # a sorted mapping's order is never believed
    return Weights(zip(standard_names(weights), weights.arrays.values(), strict=True))


def fit_to_model(where: str, weights: WeightSet, model: Model, layout: str) -> Weights:
    if check_choice("layout", layout, LAYOUTS) == "tff":
        weights = as_tffs_lists(weights, len(model.parameters) - len(model.with_role("trainable")))
    is_foreign = layout in ("pytorch", "flax")
    arrays = arrays_for_model(where, weights, layout, model) if is_foreign else weights
    checked = check_arrays(where, arrays, model.parameters, model.dtype)
    return checked.map(lambda array: np.asarray(array, order="C"))
