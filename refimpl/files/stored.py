"""What a file holds, before it is matched to any model."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from refimpl.descriptions.model import Model
from refimpl.weights import Array

# In the order in which a layer lists them: Keras's names, and PyTorch's.
WEIGHT_NAMES = (
    *("kernel", "embeddings", "gamma", "weight", "bias", "beta"),
    *("moving_mean", "running_mean", "moving_variance", "running_var"),
)


@dataclass(frozen=True)
class Stored:
    """`order` is the model's own ("layers"), whatever was "saved", or not kept at all ("none")."""

    arrays: dict[str, Array]
    order: Literal["layers", "saved", "none"]
    architecture: Model | dict[str, Any] | None = None  # a dict is Keras's configuration
    numbers_give_order: bool = True  # Keras's count when layers were made, not when they run


def natural_key(name: str) -> list[Any]:
    """Sorts dense_2 before dense_10."""
    parts = re.split(r"(\d{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def split_name(name: str) -> tuple[str, str]:
    """(layer, weight), from Keras's "dense/kernel:0" or PyTorch's "fc.weight"."""
    name = name.removesuffix(":0")
    layer, _, weight = name.rpartition("/" if "/" in name else ".")
    return layer, weight


def in_reading_order(names: list[str]) -> list[str]:
    """For a format that keeps no order: by layer and number, and a kernel before its bias."""

    def key(name: str) -> tuple[Any, ...]:
        layer, weight = split_name(name)
        rank = WEIGHT_NAMES.index(weight) if weight in WEIGHT_NAMES else len(WEIGHT_NAMES)
        return natural_key(layer), rank, natural_key(weight)

    return sorted(names, key=key)
