"""The weights in TensorFlow's checkpoints, which SavedModels and TFF's program states hold too.

Only the variables are read. A SavedModel's graph is never loaded, so nothing in it runs.
"""

import collections
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

from refimpl.descriptions.model import Model
from refimpl.errors import InputError, brief, check_kind
from refimpl.files import models
from refimpl.files.reading import COPY_AGAIN, FilePath, check_unpacked_size, naming
from refimpl.files.refusals import CHECKPOINT_SUFFIX
from refimpl.text import listing
from refimpl.weight_reading.holders import MAX_DEPTH, WeightSet, as_numbers, with_positions_read
from refimpl.weight_reading.names import plain_name
from refimpl.weights import Weights

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Ways to a layer's variables that are not in the order of the layers, and state that is no weight.
_DETOURS = {"keras_api", "variables", "trainable_variables", "optimizer", "_random_generator"}
_COUNTERS = re.compile(r"global_step|beta\d_power(_\d+)?")
_IN_TFF_LIST = re.compile(r"(.*?)/?((?:non_)?trainable/\d+)")


class _Variable(NamedTuple):
    path: str  # the attributes that lead to it, such as "net/layer_with_weights-0/kernel"
    name: str  # its own, such as "dense/kernel"
    key: str


def load_weights(path: FilePath, model: Model | None = None, *, part: str = "") -> Weights:
    """The weights in a checkpoint, a SavedModel, or what `FileProgramStateManager` saved.

    Of a folder with several saves, it is the latest. `part` picks one of several models, as
    "generator" does in `tf.train.Checkpoint(generator=..., critic=...)`.
    """
    prefix = _find_prefix(Path(path))
    try:
        weights = _read(str(path), prefix, part)
    except InputError:
        raise
    except (tf.errors.OpError, DecodeError, LookupError, RuntimeError, ValueError) as error:
        found = f"one that cannot be read ({str(error)[:200]})"
        raise InputError(str(path), "a whole checkpoint", found, COPY_AGAIN) from error
    if model is None:
        return Weights(weights.arrays)
    check_kind("load_weights(model)", model, (Model,), "tff_backend.from_keras makes one.")
    branches = any(len(node.sources) > 1 for node in model.nodes)
    with naming(path):
        return models.load_weights(replace(weights, branches=branches), model)  # type: ignore[arg-type]


def _find_prefix(path: Path) -> Path:
    """What the names of the checkpoint's files begin with. It is absolute, so it is never a URL."""
    place = path.absolute()
    if place.name in ("checkpoint", "saved_model.pb") and place.is_file():
        place = place.parent
    if place.is_dir():
        place = _latest_in(place)
    prefix = Path(CHECKPOINT_SUFFIX.sub("", str(place)))
    if not Path(f"{prefix}.index").is_file():
        hint = "Pass its prefix or its folder. refimpl.load_weights reads the other formats."
        raise InputError(str(path), "a TensorFlow checkpoint", f"no {prefix.name}.index", hint)
    return prefix


def _latest_in(folder: Path) -> Path:
    if (folder / "saved_model.pb").is_file():
        return folder / "variables" / "variables"
    if (folder / "checkpoint").is_file() and (state := tf.train.get_checkpoint_state(folder)):
        # The recorded path may be absolute, and the folder may have moved since.
        return folder / re.split(r"[/\\]", state.model_checkpoint_path)[-1]
    saves = [*folder.glob("*.index"), *(it.parent for it in folder.glob("*/saved_model.pb"))]
    saves = [it for it in saves if not re.search(r"_temp\d{4}$", it.name)]  # TFF's unfinished ones
    if len({re.sub(r"\d+", "#", it.name) for it in saves}) != 1:
        found = listing(sorted(it.name for it in saves)) or "none"
        raise InputError(str(folder), "one series of checkpoints", found, "Pass the path of one.")
    latest = max(saves, key=lambda it: list(map(int, re.findall(r"\d+", it.name))))
    return _latest_in(latest) if latest.is_dir() else latest


def _read(where: str, prefix: Path, part: str) -> WeightSet:
    # TensorFlow takes the prefix for a pattern at first, and then for a name.
    if re.search(r"[*?[]", str(prefix)):
        hint = "TensorFlow cannot open it; rename the file or its folder."
        raise InputError(where, "a path without *, ? or [", brief(str(prefix)), hint)
    reader = tf.compat.v1.train.NewCheckpointReader(str(prefix))
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    numeric = {key for key, dtype in dtypes.items() if dtype.is_floating or dtype.is_integer}
    claimed = sum(math.prod(shapes[key]) * dtypes[key].size for key in numeric)
    check_unpacked_size(where, claimed, list(prefix.parent.glob(f"{prefix.name}.data-*")))

    if _GRAPH in shapes:
        graph = TrackableObjectGraph.FromString(reader.get_tensor(_GRAPH))
        found = list(_variables(where, graph.nodes, 0, (), set()))
    else:  # TensorFlow 1 has only names, and puts an optimizer's slots under their variable's
        keys = (key for key in shapes if key.rpartition("/")[0] not in shapes)
        found = [_Variable(key, key, key) for key in keys if not _COUNTERS.fullmatch(key)]
    counters = {key for key in numeric if dtypes[key].is_integer and not shapes[key]}
    found = [it for it in found if it.key in numeric and (it.key not in counters or "/" in it.path)]
    chosen = [it for it in found if not part or f"{it.path}/".startswith(f"{part}/")]
    if not chosen:
        parts = listing(list(dict.fromkeys(it.path.partition("/")[0] for it in found)))
        expected = f"variables in the part {part!r}" if part else "variables"
        raise InputError(where, expected, parts or "none", "Check what was saved.")

    keys_by_name, in_layer_order = _named(where, chosen)
    arrays = {name: as_numbers(where, reader.get_tensor(key)) for name, key in keys_by_name.items()}
    return with_positions_read(WeightSet(arrays, "layers" if in_layer_order else "none"))


def _variables(
    where: str, nodes: Any, at: int, path: tuple[str, ...], seen: set[int]
) -> Iterator[_Variable]:
    """Depth first, which is the order of Keras's layers. Optimizers and metrics are left out."""
    if len(path) > MAX_DEPTH:
        raise InputError(where, f"nesting of at most {MAX_DEPTH} levels", "more", "Save a part.")
    node = nodes[at]
    names = {child.local_name for child in node.children}
    is_optimizer = node.slot_variables or names & {"_iterations", "iter"}
    if at in seen or is_optimizer or names >= {"total", "count"}:
        return
    seen.add(at)
    for value in node.attributes:
        if value.name == "VARIABLE_VALUE":
            name = plain_name(value.full_name)
            yield _Variable("/".join(path).removeprefix("_value/"), name, value.checkpoint_key)
    is_keras = "keras_api" in names or "layer_with_weights-0" in names
    for child in node.children:
        if child.local_name not in (_DETOURS if is_keras else {"_random_generator"}):
            yield from _variables(where, nodes, child.node_id, (*path, child.local_name), seen)


def _named(where: str, variables: list[_Variable]) -> tuple[dict[str, str], bool]:
    """Each weight's key by a name for it, and whether that is the order of the layers."""
    tff_weights: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for each in variables:
        if found := _IN_TFF_LIST.fullmatch(each.path):
            tff_weights[found[1]][found[2]] = each.key
    if len(tff_weights) > 1:
        hint = "Pass one of them as `part`."
        raise InputError(where, "one model's weights", listing(list(tff_weights)), hint)
    if tff_weights:
        return tff_weights.popitem()[1], False

    owners = {it.path.partition("layer_with_weights-")[:2] for it in variables}
    if len(owners) == 1 and owners.pop()[1]:  # one Sequential or functional model holds them all
        by_name = {it.name: it.key for it in variables}
        return by_name if len(by_name) == len(variables) else {
            it.path: it.key for it in variables
        }, True
    # Attributes have no order that is sure to be the layers', and sorted names claim none.
    shared = os.path.commonpath([it.path.rpartition("/")[0] for it in variables])
    return dict(sorted((it.path.removeprefix(f"{shared}/"), it.key) for it in variables)), False
