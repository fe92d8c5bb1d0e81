"""Bringing inputs to a size at which ordinary learning rates work, and filling missing values."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from refimpl.data.clients import Clients
from refimpl.data.examples import Examples
from refimpl.descriptions.preprocessing import Scaling
from refimpl.errors import InputError
from refimpl.weights import Array

_FLAT_IMAGE = 256  # at least this many columns may be an image's pixels
_ALREADY_SCALED = 10  # arrays whose values stay below this are left as they are
_LIGHT = 0.75  # a median pixel above this fraction of white means a light background
_SAMPLED_CLIENTS = 20
_SAMPLED_EXAMPLES = 1000
DIVIDE_BY_255 = Scaling(spread=(255.0,), pixel_max=255.0)


def sample(clients: Clients) -> Examples:
    """Evenly spaced examples of evenly spaced clients, so that a database is not read whole."""
    ids = list(clients)
    chosen = [clients[client] for client in ids[:: math.ceil(len(ids) / _SAMPLED_CLIENTS)]]
    pooled = Examples.pool(chosen)
    if not len(pooled):
        pooled = next(filter(len, clients.values()), pooled)
    return pooled[:: max(1, len(pooled) // _SAMPLED_EXAMPLES)]


def is_image(clients: Clients) -> bool:
    """Whether the examples have the form of pixels. A wide table of other things does not."""
    shape = clients.input_shape
    if clients.label_type == "sequence" or (len(shape) < 2 and math.prod(shape) < _FLAT_IMAGE):
        return False
    features = clients.info.preprocessing.features
    if features is None or clients.info.options.defaults == 1:
        return True
    if any(feature.categories for feature in features):
        return False
    x = np.nan_to_num(sample(clients).x)
    return bool(x.min() >= 0 and (x.max() <= 1 or (x.max() <= 255 and (x == np.rint(x)).all())))


def byte_scaling(clients: Clients) -> Scaling:
    """Division by 255 for images that are stored as bytes, and no scaling for anything else."""
    is_bytes = next(iter(clients.values())).x.dtype == np.uint8
    return DIVIDE_BY_255 if is_bytes and is_image(clients) else Scaling()


def fit_scaling(clients: Clients) -> Scaling:
    """The scaling that a new model learns best with: one for all clients, from all of them."""
    if clients.label_type == "sequence":  # tokens are names, and not sizes
        return Scaling()
    scaling = _fit_pixels(clients) if is_image(clients) else None
    if not clients.info.in_memory:
        return scaling or Scaling()
    scaling = scaling or _fit_columns(clients)
    if clients.classes is None and not clients.label_type:
        y = np.concatenate([examples.y for examples in clients.values()]).astype(np.float64)
        # Squared errors in the millions would overflow within a round.
        if np.abs(y).max() > _ALREADY_SCALED:
            return replace(scaling, label_center=float(y.mean()), label_spread=float(y.std()) or 1)
    return scaling


def _fit_pixels(clients: Clients) -> Scaling | None:
    """None if the values do not have the range of pixels."""
    x = sample(clients).x
    first_defaults = clients.info.options.defaults == 1
    if first_defaults and x.dtype != np.uint8 and not clients.info.in_memory:
        return None
    parts = (examples.x for examples in clients.values()) if clients.info.in_memory else [x]
    ranges = np.array([_value_range(part) for part in parts])
    low, high = ranges.min(), ranges.max()
    if x.dtype == np.uint8 or (low >= 0 and _ALREADY_SCALED < high <= 255):
        white = 255.0
    elif low >= 0 and high <= 1:
        white = 1.0
    else:
        return None
    # On a light background all images are nearly the same vector, and SGD overshoots along it.
    if not first_defaults and np.median(np.nan_to_num(x)) > _LIGHT * white:
        return Scaling(center=(white,), spread=(-white,), pixel_max=white)
    return DIVIDE_BY_255 if white == 255 else Scaling()


def _value_range(x: Array, axis: int | None = None) -> tuple[Array, Array]:
    """The least and greatest of 0 and the values that are not NaN."""
    return np.fmin.reduce(x, axis, initial=0), np.fmax.reduce(x, axis, initial=0)


def _fit_columns(clients: Clients) -> Scaling:
    if len(clients.input_shape) != 1:
        return Scaling()
    x = _all_inputs(clients)
    low, high = _value_range(x, axis=0)
    is_table = clients.info.preprocessing.features is not None
    is_large = low.min() < -_ALREADY_SCALED or high.max() > _ALREADY_SCALED
    # Columns within 0 to 1, such as categories, already have the right size.
    wide = (low < 0) | (high > 1)
    if not ((is_table or is_large) and wide.any()):
        return Scaling()
    means = _column_means(x)
    # One column at a time, so that the table is never held in float64.
    squares = [
        np.nansum((column.astype(np.float64) - mean) ** 2)
        for column, mean in zip(x.T, means, strict=True)
    ]
    deviations = np.sqrt(squares / np.maximum((~np.isnan(x)).sum(axis=0), 1))
    center = np.where(wide, means, 0.0)
    spread = np.where(wide & (deviations > 0), deviations, 1.0)
    return Scaling(tuple(center.tolist()), tuple(spread.tolist()))


def fit_means(clients: Clients) -> tuple[float, ...]:
    """The mean of each input over all clients, leaving out missing values."""
    return tuple(_column_means(_all_inputs(clients)).ravel().tolist())


def _all_inputs(clients: Clients) -> Array:
    return np.concatenate([examples.x for examples in clients.values()])


def _column_means(x: Array) -> Array:
    present = ~np.isnan(x)
    return x.sum(axis=0, where=present, dtype=np.float64) / np.maximum(present.sum(axis=0), 1)


def scaled(clients: Clients, scaling: Scaling, means: tuple[float, ...] | None) -> Clients:
    """The clients with `scaling` applied, after any missing value has become its mean."""
    info = clients.info
    preprocessing = replace(info.preprocessing, scaling=scaling, means=means)
    fill = means if info.options.missing == "fill" else None
    if clients and clients.input_shape:
        _check_fit(clients, scaling, fill)
    notes = (*info.notes, *_notes(scaling))
    clients = clients.map(partial(_scale, scaling, fill), preprocessing=preprocessing, notes=notes)
    if clients.label_type == "inputs":
        return clients.map(lambda examples: Examples(examples.x, examples.x))
    return clients


def _scale(scaling: Scaling, fill: tuple[float, ...] | None, examples: Examples) -> Examples:
    x, y = examples.x, examples.y
    if fill is not None or scaling.changes_inputs:
        dtype = np.result_type(x.dtype, np.float32)
        flat = x.reshape(len(x), math.prod(x.shape[1:])).astype(dtype)  # a copy, so ours to change
        if fill is not None:
            np.copyto(flat, np.array(fill, dtype), where=np.isnan(flat))
        if len(scaling.center) == 1 and scaling.pixel_max:  # scalars keep this in float32: faster
            flat -= scaling.center[0]
            flat /= scaling.spread[0]
        else:
            flat -= np.array(scaling.center)
            flat /= np.array(scaling.spread)
        x = flat.reshape(x.shape)
    if scaling.changes_labels:
        y = (y - scaling.label_center) / scaling.label_spread
    return Examples(x, y)


def _check_fit(clients: Clients, scaling: Scaling, fill: tuple[float, ...] | None) -> None:
    inputs = math.prod(clients.input_shape)
    for fitted in (scaling.center, fill or ()):
        if len(fitted) > 1 and len(fitted) != inputs:
            expected = f"{len(fitted):,} inputs, as in the training data"
            raise InputError(clients.info.where, expected, f"{inputs:,}", "Check the source.")


def check_pixel_range(clients: Clients, scaling: Scaling) -> None:
    """Refuses pixels from 0 to 1 under a scaling for 0 to 255, and the reverse."""
    if not clients or scaling.pixel_max is None or clients.info.options.defaults == 1:
        return
    x = sample(clients).x
    high = _value_range(x)[1]
    too_small = scaling.pixel_max == 255 and x.dtype.kind == "f" and 0 < high <= 1
    too_large = scaling.pixel_max == 1 and high > _ALREADY_SCALED
    if too_small or too_large:
        expected = f"pixels from 0 to {scaling.pixel_max:g}, as in the training data"
        hint = f"{'Multiply' if too_small else 'Divide'} them by 255."
        raise InputError(clients.info.where, expected, f"0 to {high:g}", hint)


def _notes(scaling: Scaling) -> list[str]:
    notes = []
    if scaling.pixel_max == 255:
        notes.append("Pixels were divided by 255.")
    if scaling.pixel_max and scaling.spread[0] < 0:
        notes.append("Pixels were inverted, so that the light background is 0.")
    if scaling.changes_inputs and not scaling.pixel_max:
        count = sum(pair != (0, 1) for pair in zip(scaling.center, scaling.spread, strict=True))
        notes.append(
            f"Scaled {count:,} of {len(scaling.center):,} inputs to mean 0 and standard "
            "deviation 1 on the training data."
        )
    if scaling.changes_labels:
        formula = f"(label - {scaling.label_center:.7g}) / {scaling.label_spread:.7g}"
        notes.append(f"Labels were scaled to {formula}, and losses are in that unit.")
    return notes
