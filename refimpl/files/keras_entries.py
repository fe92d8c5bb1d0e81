"""The entries of a Keras configuration, and what every version from 2.2 to 3 says in them."""

import re
from collections.abc import Iterator
from typing import Any

Entry = dict[str, Any]  # Keras's {"class_name": ..., "config": ...}, for a model or a layer
Version = tuple[int, int]

CONTAINERS = ("Sequential", "Functional", "Model")
SHARED_ID = "shared_object_id"  # Keras's mark on a layer that it has already met in another model
MARKS_SHARING = "marks_sharing"  # ours, on a configuration in which that mark is never left out


def layers_of(model: Entry) -> list[Entry]:
    config = model["config"]
    return config if isinstance(config, list) else config["layers"]  # a bare list before Keras 2.3


def all_entries(model: Entry) -> Iterator[Entry]:
    """Those of the models inside it too."""
    for entry in layers_of(model):
        yield entry
        if class_of(entry) in CONTAINERS:
            yield from all_entries(entry)


def class_of(entry: Entry) -> str:
    """The class's name, with its module if that is not Keras: a user's `Dense` is another class."""
    module = entry.get("module") or "keras"
    is_stock = module.split(".")[0] in ("keras", "tf_keras", "tensorflow")
    return entry["class_name"] if is_stock else f"{module}.{entry['class_name']}"


def name_of(entry: Entry) -> str:
    config = entry["config"]
    return (isinstance(config, dict) and config.get("name")) or entry.get("name") or ""


def place_of(entry: Entry) -> str:
    return f"layer {name_of(entry)} ({class_of(entry)})"


def has_weights(entry: Entry) -> bool:
    if class_of(entry) == "Normalization":
        return entry["config"].get("mean") is None
    return class_of(entry) in _WITH_WEIGHTS


_WITH_WEIGHTS = (
    *("Dense", "Conv1D", "Conv2D", "DepthwiseConv2D", "Embedding", "LSTM", "GRU", "Bidirectional"),
    *("BatchNormalization", "LayerNormalization", "GroupNormalization"),
)


def with_settings(entry: Entry, **settings: Any) -> Entry:
    return entry | {"config": entry["config"] | settings}


def version_of(model: Entry) -> Version | None:
    """Keras 3 leaves its version out of JSON, where only an input's settings hint at it."""
    if found := re.match(r"(\d+)\.(\d+)", str(model.get("keras_version"))):
        return int(found[1]), int(found[2])
    inputs = next(iter(layers_of(model)), {}).get("config", {})
    if "batch_input_shape" in inputs:
        return 2, 0
    if "batch_shape" in inputs and "optional" not in inputs:  # which came with 3.13
        return 3, 0
    return None


class LayerNames:
    """A name of its own for each layer, though Keras lets two inner models use the same one."""

    def __init__(self, model: Entry) -> None:
        marked = (entry for entry in all_entries(model) if SHARED_ID in entry)
        self._marks = {name_of(entry): entry[SHARED_ID] for entry in marked}
        self._names: dict[tuple[str, Any], str] = {}
        self._taken: set[str] = set()
        self._name_all(model)

    def _name_all(self, model: Entry) -> None:
        """The second "conv", in the inner model "tower", is "tower_conv"."""
        for entry in layers_of(model):
            if class_of(entry) in CONTAINERS:
                self._name_all(entry)
            elif (key := self._identity(entry)) not in self._names:
                name = name_of(entry)
                while name and name in self._taken:
                    name = f"{name_of(model)}_{name}"
                self._names[key] = name
                self._taken.add(name)

    def _identity(self, entry: Entry) -> tuple[str, Any]:
        """Keras does not mark a shared layer where it meets it first."""
        name = name_of(entry)
        return name, entry.get(SHARED_ID, self._marks.get(name, id(entry)))

    def __getitem__(self, entry: Entry) -> str:
        return self._names[self._identity(entry)]
