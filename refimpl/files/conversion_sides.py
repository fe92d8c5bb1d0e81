"""Two sets of weights as users give them, made into the two sides of a conversion."""

import contextlib
import json
import re
from dataclasses import dataclass, replace
from typing import Any

from refimpl.descriptions.model import Model
from refimpl.errors import InputError, check_choice
from refimpl.files.keras_config import model_from_config
from refimpl.files.keras_writing import config_of
from refimpl.files.weights import is_path, read_weights
from refimpl.layouts.architecture import model_side, with_model
from refimpl.layouts.lists import side_by_model, side_by_partner
from refimpl.layouts.sides import Side, as_tffs_lists, layout_of, named_side, without_counters
from refimpl.layouts.table import LAYOUTS
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import names_a_statistic
from refimpl.weights import WeightsLike

_REARRANGING = re.compile(r'"(Permute|Transpose|Lambda|TFOpLambda|channels_first)"')


@dataclass(frozen=True, eq=False)
class Given:
    where: str
    weights: WeightSet
    layout: str | None  # one of LAYOUTS, or None if nothing says
    holder: Any = None

    @property
    def arrays_layout(self) -> str | None:
        """TFF's arrays are Keras's."""
        return "keras" if self.layout == "tff" else self.layout


def read_given(
    where: str, holder: WeightsLike, layout: str | None, model: Model | None = None
) -> Given:
    if layout is not None:
        check_choice(f"the layout of {where}", layout, LAYOUTS)
    weights = read_weights(where, holder, config_of(model) if model and is_path(holder) else None)
    return Given(
        str(holder) if is_path(holder) else where, weights, layout or layout_of(weights), holder
    )


def with_lists_apart(given: Given, other: Given | None, model: Model | None) -> Given:
    """Where TFF's two lists were joined, the model or the other set says where the first ends."""
    if given.layout != "tff" or not (model or other):
        return given
    if model:
        count = len(model.parameters) - len(model.with_role("trainable"))
    elif other:
        flags = other.weights.trainable
        count = sum(names_a_statistic(it) or not flags.get(it, True) for it in other.weights.arrays)
    return replace(given, weights=as_tffs_lists(given.weights, count))


def sides_of(source: Given, target: Given | None, model: Model | None) -> list[Side]:
    """One for each set. `model` describes Keras's set, or else the source."""
    sets = [source, target] if target else [source]
    meets_pytorch = target is None or any(each.layout == "pytorch" for each in sets)
    described = next((it for it in reversed(sets) if it.arrays_layout == "keras"), source)
    sides: dict[Given, Side] = {}
    # A list borrows its layers from the other side, so it comes last.
    for each in sorted(sets, key=lambda it: (not it.weights.named, it is not described)):
        partner = next(iter(sides.values()), None)
        sides[each] = _side(each, model if each is described else None, partner, meets_pytorch)
    return [sides[each] for each in sets]


def _side(given: Given, model: Model | None, partner: Side | None, meets_pytorch: bool) -> Side:
    layout = given.arrays_layout
    assert layout
    weights = without_counters(given.weights, layout)
    architecture = model or _architecture(given)
    if isinstance(architecture, dict):
        with contextlib.suppress(InputError):  # its weights can be converted all the same
            architecture = model_from_config(architecture, given.where, None)
    model = architecture if isinstance(architecture, Model) else None
    if weights.named:
        side = named_side(given.where, weights, layout)
    elif model and layout == "keras" and len(model.parameters) == len(weights.arrays):
        side = side_by_model(given.where, weights, model.parameters)
    else:
        guide = model_side(model.parameters) if model else partner
        side = side_by_partner(given.where, weights, layout, guide)
    if model:
        return with_model(side, model, meets_pytorch=meets_pytorch)
    return replace(side, may_permute=bool(_REARRANGING.search(json.dumps(architecture))))


def _architecture(given: Given) -> Model | dict[str, Any] | None:
    if hasattr(given.holder, "to_json"):
        # A live Keras model. One with layers of its own may have no configuration.
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):
            return json.loads(given.holder.to_json())
    return given.weights.architecture
