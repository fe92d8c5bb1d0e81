"""The arrays in Keras's two HDF5 layouts, named "layer/weight" and put in the layers' order."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import Any

from refimpl.errors import InputError
from refimpl.files.hdf5 import read_datasets
from refimpl.files.keras_chain import CONTAINERS, Entry, layers_of
from refimpl.files.reading import FilePath
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import natural_key

KERAS_2_LAYERS = "_layer_checkpoint_dependencies"  # what Keras 2.14 calls the group "layers"
_TRAINING_STATE = re.compile(r"(^|/)_?(optimizer|(compiled?_)?(metrics|loss)|loss_tracker)/")
# The newer layout only numbers a layer's arrays. By class and count, these are their names.
_WEIGHT_NAMES = {
    **{(kind, 2): ("kernel", "bias") for kind in ("dense", "conv2d")},
    **{(kind, 1): ("kernel",) for kind in ("dense", "conv2d")},
    **{(f"{kind}_normalization", 2): ("gamma", "beta") for kind in ("layer", "group")},
    ("batch_normalization", 4): ("gamma", "beta", "moving_mean", "moving_variance"),
    ("embedding", 1): ("embeddings",),
}

Layers = dict[str, dict[str, Any]]  # layer -> weight -> dataset


def read_keras_weights(path: FilePath, nodes: dict[str, Any], config: Entry | None) -> WeightSet:
    """`config` supplies the order and the names where the layout itself does not keep them."""
    places = dict(layer_places(config)) if config else {}
    root = "model_weights" if "model_weights" in nodes else ""
    if _listed(nodes[root], "layer_names"):
        layers, ordered = _legacy_layers(nodes, root, list(places.values()))
    else:
        layers, ordered = _numbered_layers(nodes, places)
    datasets = {f"{layer}/{w}": data for layer in layers for w, data in layers[layer].items()}
    if not datasets:
        found = f"an HDF5 file with {[name for name in nodes if name and '/' not in name][:5]}"
        raise InputError(str(path), "Keras's weights", found, "Check that it is the right file.")
    arrays = read_datasets(path, datasets)
    return WeightSet(arrays, "layers" if ordered else "none", numbers_give_order=False)


def layer_places(model: Entry, prefix: str = "") -> Iterator[tuple[str, str]]:
    """(group, layer name). The newer layout names a group by class and count, not by layer."""
    seen = collections.Counter[str]()
    for entry in layers_of(model):
        words = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", entry["class_name"])
        kind = re.sub("([a-z])([A-Z])", r"\1_\2", words).lower()
        place = f"{prefix}layers/{kind}" + (f"_{seen[kind]}" if seen[kind] else "")
        seen[kind] += 1
        if entry["class_name"] in CONTAINERS:
            yield from layer_places(entry, f"{place}/")
        else:
            yield place, entry["config"]["name"]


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


def _legacy_layers(nodes: dict[str, Any], root: str, known: list[str]) -> tuple[Layers, bool]:
    """The layers of an .h5 file, and whether their order is certain.

    Each group is a layer or an inner model. `known` has the architecture's layer names, in order.
    """
    layers: Layers = {}
    ordered = True
    for name in _listed(nodes[root], "layer_names"):
        group = f"{root}/{name}".lstrip("/")
        scopes: Layers = collections.defaultdict(dict)
        for weight in _listed(nodes[group], "weight_names"):
            scope, _, leaf = weight.removesuffix(":0").rpartition("/")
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
            layers[f"{group}/{scope}" if layer in layers else layer] = scopes[scope]
    return layers, ordered


def _numbered_layers(nodes: dict[str, Any], places: dict[str, str]) -> tuple[Layers, bool]:
    """The layers of a .weights.h5 file, and whether `places` gave their order."""
    groups: Layers = collections.defaultdict(dict)
    recorded_names = {}
    for path in sorted(nodes, key=natural_key):
        # Some versions of Keras join these names with backslashes on Windows.
        plain = path.replace("\\", "/").replace(KERAS_2_LAYERS, "layers")
        found = re.fullmatch(r"(?:(.+)/)?vars/(\d+)", plain)
        if found and not _TRAINING_STATE.search(plain):
            place = found[1] or "model"
            groups[place][found[2]] = nodes[path]
            short = re.sub("(^|(?<=/))layers/", "", place)
            recorded_names[place] = str(nodes[path.rpartition("/")[0]].attrs.get("name", short))
    ordered = groups.keys() <= places.keys()
    names = {place: places[place] for place in places if place in groups}
    layers: Layers = {}
    for place, name in (names if ordered else recorded_names).items():
        kind = re.sub(r"_\d+$", "", place.rpartition("/")[2])
        weight_names = _WEIGHT_NAMES.get((kind, len(groups[place])), groups[place])
        datasets = dict(zip(weight_names, groups[place].values(), strict=True))
        layers[place if name in layers else name] = datasets
    return layers, ordered
