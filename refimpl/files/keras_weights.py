"""The arrays in Keras's two HDF5 layouts, named "layer/weight" and put in the layers' order."""

import collections
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refimpl.errors import InputError
from refimpl.files.hdf5 import read_datasets
from refimpl.files.keras_calls import branches
from refimpl.files.keras_entries import (
    CONTAINERS,
    SHARED_ID,
    Entry,
    LayerNames,
    all_entries,
    class_of,
    layers_of,
    name_of,
)
from refimpl.files.reading import FilePath
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import natural_key, plain_name

KERAS_2_LAYERS = "_layer_checkpoint_dependencies"  # what Keras 2.14 calls the group "layers"
_TRAINING_STATE = re.compile(r"(^|/)_?(optimizer|(compiled?_)?(metrics|loss)|loss_tracker)/")
_RECURRENT = ("kernel", "recurrent_kernel", "bias")
# The newer layout only numbers a layer's arrays. By class, these are their names.
_WEIGHT_NAMES = {
    **dict.fromkeys(["dense", "conv1d", "conv2d", "multi_head_attention"], ("kernel", "bias")),
    **dict.fromkeys(["lstm", "gru", "bidirectional"], _RECURRENT),
    **dict.fromkeys(["layer_normalization", "group_normalization"], ("gamma", "beta")),
    "batch_normalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    "depthwise_conv2d": ("depthwise_kernel", "bias"),
    "embedding": ("embeddings",),
    "normalization": ("mean", "variance", "count"),
}
_SWITCHES = {"bias": "use_bias", "gamma": "scale", "beta": "center"}  # the settings that omit them
# The inner layers that hold a layer's arrays, in Keras's order, and how those arrays' names begin.
_PARTS = {
    "": "",
    "cell/": "",
    "forward_layer/cell/": "forward_",
    "backward_layer/cell/": "backward_",
    "query_dense/": "query/",
    "key_dense/": "key/",
    "value_dense/": "value/",
    "output_dense/": "attention_output/",
}
_NUMBERED = re.compile(rf"(?:(.+?)/)??_?({'|'.join(_PARTS)})vars/(\d+)")

Layers = dict[str, dict[str, Any]]  # layer -> weight -> dataset


class Place(NamedTuple):
    """A layer in the newer layout, which names a group by class and count, and not by layer."""

    group: str
    name: str
    settings: dict[str, Any]


def read_keras_weights(
    path: FilePath, nodes: dict[str, Any], config: Entry | None, shards: Sequence[Path] = ()
) -> WeightSet:
    """`config` supplies the order and the names where the layout itself does not keep them."""
    is_keras_2 = any(name.startswith(KERAS_2_LAYERS) for name in nodes)
    places = layer_places(config, counts_repeats=not is_keras_2) if config else []
    root = "model_weights" if "model_weights" in nodes else ""
    if _listed(nodes[root], "layer_names"):
        shared = {name_of(it) for it in all_entries(config) if SHARED_ID in it} if config else set()
        layers, ordered = _legacy_layers(nodes, root, [place.name for place in places], shared)
    else:
        layers, ordered = _numbered_layers(nodes, {place.group: place for place in places})
    datasets = {f"{layer}/{w}": data for layer in layers for w, data in layers[layer].items()}
    if not datasets:
        found = f"an HDF5 file with {[name for name in nodes if name and '/' not in name][:5]}"
        raise InputError(str(path), "Keras's weights", found, "Check that it is the right file.")
    return WeightSet(
        read_datasets(path, datasets, shards),
        "layers" if ordered else "none",
        numbers_give_order=False,
        branches=bool(config and branches(config)),
    )


def layer_places(model: Entry, counts_repeats: bool = True) -> list[Place]:
    """A layer that several models share is stored where it is met first.

    Keras 3 still counts it where it meets it again, and Keras 2 does not.
    """
    places: dict[str, Place] = {}
    names = LayerNames(model)

    def visit(container: Entry, prefix: str) -> None:
        seen = collections.Counter[str]()
        for entry in layers_of(container):
            is_model = class_of(entry) in CONTAINERS
            if not (is_model or counts_repeats) and names[entry] in places:
                continue
            words = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", entry["class_name"])
            kind = re.sub("([a-z])([A-Z])", r"\1_\2", words).lower()
            group = f"{prefix}layers/{kind}" + (f"_{seen[kind]}" if seen[kind] else "")
            seen[kind] += 1
            if is_model:
                visit(entry, f"{group}/")
            else:
                places.setdefault(names[entry], Place(group, names[entry], entry["config"]))

    visit(model, "")
    return list(places.values())


def _listed(group: Any, attribute: str) -> list[str]:
    """A list of names, which Keras splits over attribute0, attribute1, ... when it is long."""
    pieces = (f"{attribute}{number}" for number in itertools.count())
    keys = (
        [attribute]
        if attribute in group.attrs
        else itertools.takewhile(group.attrs.__contains__, pieces)
    )
    names = (name for key in keys for name in group.attrs[key])
    return list(dict.fromkeys(n.decode() if isinstance(n, bytes) else str(n) for n in names))


def _legacy_layers(
    nodes: dict[str, Any], root: str, known: list[str], shared: set[str]
) -> tuple[Layers, bool]:
    """The layers of an .h5 file, and whether their order is certain.

    Each group is a layer or an inner model. `known` has the architecture's layer names, in order.
    """
    layers: Layers = {}
    ordered = True
    for name in _listed(nodes[root], "layer_names"):
        group = f"{root}/{name}".lstrip("/")
        scopes: Layers = collections.defaultdict(dict)
        for weight in _listed(nodes[group], "weight_names"):
            scope, _, leaf = plain_name(weight).rpartition("/")
            scopes[scope][leaf] = nodes[f"{group}/{weight}"]
        layer_of = {scope: scope.rpartition("/")[2] for scope in scopes}
        all_known = set(layer_of.values()) <= set(known)
        if len(scopes) == 1:
            is_inner_model = all_known and name not in known
            layer_of = layer_of if is_inner_model else dict.fromkeys(scopes, name)
        elif all_known:  # an inner model lists its frozen layers last
            layer_of = dict(sorted(layer_of.items(), key=lambda item: known.index(item[1])))
        else:
            ordered = False
        for scope, layer in layer_of.items():
            if layer not in layers:
                layers[layer] = scopes[scope]
            elif f"{name}_{layer}" in known:  # a namesake in another inner model
                layers[f"{name}_{layer}"] = scopes[scope]
            elif layer not in shared:  # each of its models stores such a one
                layers[f"{group}/{scope}"] = scopes[scope]
    return layers, ordered


def _numbered_layers(nodes: dict[str, Any], places: dict[str, Place]) -> tuple[Layers, bool]:
    """The layers of a .weights.h5 file, and whether `places` gave their order."""
    groups: dict[str, dict[tuple[str, str], Any]] = collections.defaultdict(dict)
    # Some versions of Keras join these names with backslashes on Windows.
    nodes = {it.replace("\\", "/").replace(KERAS_2_LAYERS, "layers"): nodes[it] for it in nodes}
    for path in sorted(nodes, key=natural_key):
        found = _NUMBERED.fullmatch(path)
        if found and not _TRAINING_STATE.search(path):
            groups[found[1] or "model"][found[2], found[3]] = nodes[path]
    ordered = groups.keys() <= places.keys()
    if not ordered:
        places = {group: Place(group, _recorded_name(nodes, group), {}) for group in groups}
    layers: Layers = {}
    for place in (place for place in places.values() if place.group in groups):
        name = place.group if place.name in layers else place.name
        layers[name] = _named_arrays(place, groups[place.group])
    return layers, ordered


def _recorded_name(nodes: dict[str, Any], group: str) -> str:
    """Keras 3 notes a layer's name beside its arrays."""
    notes = getattr(nodes.get(f"{group}/vars"), "attrs", {})
    return str(notes.get("name", re.sub("(^|(?<=/))layers/", "", group)))


def _named_arrays(place: Place, datasets: dict[tuple[str, str], Any]) -> dict[str, Any]:
    """`datasets` are by part and number. They keep the number if their name is in doubt."""
    kind = re.sub(r"_\d+$", "", place.group.rpartition("/")[2])
    names = _WEIGHT_NAMES.get(kind, ())
    names = tuple(name for name in names if place.settings.get(_SWITCHES.get(name, ""), True))
    numbers = list(dict.fromkeys(number for _, number in datasets))
    if names[len(numbers) :] == ("bias",):
        names = names[:-1]
    name_of_number = dict(zip(numbers, names, strict=True)) if len(names) == len(numbers) else {}
    in_order = sorted(datasets.items(), key=lambda item: list(_PARTS).index(item[0][0]))
    return {_PARTS[part] + name_of_number.get(it, it): data for (part, it), data in in_order}
