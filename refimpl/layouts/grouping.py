"""A flat set of named arrays, divided into layers of known kinds."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from refimpl.descriptions.shapes import Shape
from refimpl.layouts.table import GATES, PROJECTIONS, Arrays, Kind, form_of
from refimpl.weight_reading.names import Words, parse, plain_name, unwrapped, words_of
from refimpl.weights import Array

_COLLECTION = re.compile(r"^(?:params|batch_stats)/")  # Flax's
# Keras's words too, for arrays that were renamed and not yet rearranged.
_PYTORCH_TERMS = {
    **dict.fromkeys(["weight", "kernel", "gamma", "embeddings"], "weight"),
    **dict.fromkeys(["bias", "beta"], "bias"),
    **dict.fromkeys(["running_mean", "moving_mean"], "mean"),
    **dict.fromkeys(["running_var", "moving_variance"], "variance"),
}
_PYTORCH_CELL = re.compile(r"((?:weight|bias)_(?:ih|hh))(?:_l(\d{1,4})(_reverse)?)?")
_PYTORCH_ATTENTION = re.compile(
    r"(?:(.*)\.)?((?:in_proj_|out_proj\.)(?:weight|bias)|[qkv]_proj_weight)"
)
_KERAS_CELL = re.compile(r"(?:(forward|backward)_)?(kernel|recurrent_kernel|bias)")
_FLAX_CELL = re.compile(r"(?:(.*)/)?([ih][ifgorzn]|dense_[ih])_?/(kernel|bias)")
# Keras's newer files have "query_dense" or "_query_dense", and number the arrays.
_PROJECTION = re.compile(
    r"(?:(.*)/)?_?(query|key|value|(?:attention_)?output|out)(?:_dense)?/(\w+)"
)
_PROJECTION_ARRAYS = {"kernel": "kernel", "0": "kernel", "bias": "bias", "1": "bias"}
_PROJECTION_WORDS = {word: it for it in PROJECTIONS[:3] for word in (it, it[0], f"w{it[0]}")}

_Place = tuple[str, int | None, str]  # a layer's name, its cell, and the array's term


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """One layer's arrays as a framework stores them."""

    name: str
    kind: Kind
    arrays: Arrays
    labels: dict[str, str]  # each term's key in the set
    # In a stack or a bidirectional layer: twice its depth, and one more if it runs backward.
    cell: int | None = None
    shapes: dict[str, Shape] = field(default_factory=dict)  # as stored, if `arrays` are reshaped
    doubt: str = ""  # what it may be, if its kind is only a guess
    is_transposed: bool = False  # its kernels are stored so, and `arrays` has them set right

    @property
    def words(self) -> Words:
        return words_of(self.name) + (() if self.cell is None else ("cell", str(self.cell)))

    @property
    def projection(self) -> str | None:
        """For a dense layer whose name says that it makes queries, keys or values."""
        last = words_of(re.split(r"[./]", self.name)[-1])
        return next(filter(None, map(_PROJECTION_WORDS.get, last)), None)

    def shape_of(self, term: str) -> Shape:
        return self.shapes.get(term, self.arrays[term].shape)


def group(arrays: Mapping[str, Array], layout: str) -> list[StoredLayer]:
    """In the order of their first arrays. What fits no kind of layer is a layer by itself."""
    labels = sorted(arrays, key=lambda label: label.startswith("batch_stats/"))
    names = {label: _COLLECTION.sub("", unwrapped(plain_name(label))) for label in labels}
    if len(set(names.values())) < len(names):
        names = {label: label for label in labels}
    known = {names[label]: arrays[label] for label in labels}
    place_of = _pytorch_place if layout == "pytorch" else _keras_or_flax_place
    found: dict[tuple[str, int | None], dict[str, str]] = {}
    for label, name in names.items():
        layer, cell, term = place_of(name, known) or (name, None, "")
        if term in found.get((layer, cell), {}):
            layer, cell, term = name, None, ""
        found.setdefault((layer, cell), {})[term] = label
    cells = Counter(layer for layer, _ in found)
    layers = []
    places = {layer: place for place, layer in enumerate(cells)}
    for layer, cell in sorted(found, key=lambda it: (places[it[0]], it[1] or 0)):
        terms = found[layer, cell]
        own = {term: arrays[label] for term, label in terms.items()}
        cell = cell if cells[layer] > 1 else None
        if kind := _kind(own, list(terms.values()), layout):
            layers.append(StoredLayer(layer, kind, own, terms, cell))
        elif kind := _kind(turned := _with_kernels_turned(own), [], layout):
            layers.append(StoredLayer(layer, kind, turned, terms, cell, is_transposed=True))
        else:
            layers += [
                StoredLayer(names[label], "other", {"": arrays[label]}, {"": label})
                for label in terms.values()
            ]
    return layers


def _with_kernels_turned(arrays: Arrays) -> Arrays:
    """For a recurrent layer that was left in another framework's shapes."""
    is_recurrent = "recurrent_kernel" in arrays or "weight_hh" in arrays
    return {t: it if "bias" in t else it.T for t, it in arrays.items()} if is_recurrent else {}


def _pytorch_place(name: str, known: Mapping[str, Array]) -> _Place | None:
    layer, _, last = name.rpartition(".")
    if found := _PYTORCH_CELL.fullmatch(last):
        return layer, 2 * int(found[2] or 0) + bool(found[3]), found[1]
    if found := _PYTORCH_ATTENTION.fullmatch(name):
        prefix = name.removesuffix(found[2])
        if f"{prefix}in_proj_weight" in known or f"{prefix}q_proj_weight" in known:
            return found[1] or "", None, found[2]
    layer, _, last = name.replace("/", ".").rpartition(".")
    return (name[: len(layer)], None, _PYTORCH_TERMS[last]) if last in _PYTORCH_TERMS else None


def _keras_or_flax_place(name: str, known: Mapping[str, Array]) -> _Place | None:
    layer, _, last = name.rpartition("/")
    found = _KERAS_CELL.fullmatch(last)
    if found and f"{name.removesuffix(found[2])}recurrent_kernel" in known:
        return layer, int(found[1] == "backward"), found[2]
    if found := _FLAX_CELL.fullmatch(name):
        prefix = name[: found.start(2)]
        if any(f"{prefix}{part}/kernel" in known for part in ("hf", "hz", "dense_h")):
            return found[1] or "", 0, f"{found[2]}/{found[3]}"
    if (found := _PROJECTION.fullmatch(name)) and found[3] in _PROJECTION_ARRAYS:
        query = f"{name[: found.start(2)]}query{name[found.end(2) : found.start(3)]}"
        if any(np.ndim(known.get(query + last, 0)) == 3 for last in ("kernel", "0")):
            part = found[2] if found[2] in PROJECTIONS else "output"
            return found[1] or "", None, f"{part}/{_PROJECTION_ARRAYS[found[3]]}"
    if f"{layer}/pointwise_kernel" in known:  # a separable convolution is two layers elsewhere
        half = "pointwise" if last in ("pointwise_kernel", "bias") else "depthwise"
        return f"{layer}/{half}", None, "bias" if last == "bias" else "weight"
    if layer and (role := parse(f"x/{last}")).role and role.layer == ("x",):
        return layer, None, role.role
    whole = parse(name)  # such as "cnn_conv2d_kernel"
    return ("_".join(whole.layer), None, whole.role) if whole.role and not layer else None


def _kind(arrays: Arrays, labels: list[str], layout: str) -> Kind | None:
    """None unless the arrays are enough for the table to read them as that kind."""
    if not arrays or not all(array.size for array in arrays.values()):
        return None
    if "weight" in arrays and arrays["weight"].ndim > 1 and arrays.keys() <= {"weight", "bias"}:
        return _kind_of_kernel(arrays, words_of(" ".join(labels)), layout)
    if arrays.keys() <= {"weight", "bias", "mean", "variance"}:
        return "normalization" if all(array.ndim == 1 for array in arrays.values()) else None
    # The table is the one judge of what is whole: it must read the arrays, in shapes that agree.
    if any(term.startswith(("query", "in_proj", "q_proj")) for term in arrays):
        neutral = _trial("attention", layout, arrays)
        is_whole = all(f"{name}/kernel" in neutral for name in PROJECTIONS)
        return "attention" if is_whole and (layout == "pytorch" or _has_heads(arrays)) else None
    recurrent: list[Kind] = ["lstm", "gru"]
    for kind in recurrent:
        if neutral := _trial(kind, layout, arrays):
            width = len(GATES[kind]) * len(neutral["recurrent_kernel"])
            if all(array.shape[-1] == width for array in neutral.values()):
                return kind
    return None


def _trial(kind: str, layout: str, arrays: Arrays) -> Arrays:
    """The neutral arrays, or none unless they are matrices and their biases."""
    try:
        neutral = form_of(kind, layout).read(arrays)
    except (LookupError, ValueError, TypeError, AssertionError):
        return {}
    fits = all(array.ndim == (1 if "bias" in term else 2) for term, array in neutral.items())
    return neutral if fits else {}


def _has_heads(arrays: Arrays) -> bool:
    """Whether each array of Keras's or Flax's attention has an axis for its heads."""
    heads = arrays["query/kernel"].shape[1]
    axes = {"kernel": (3, 1), "bias": (2, 0), "output/kernel": (3, 0)}  # the rank, and which axis
    return all(
        array.ndim == rank and array.shape[axis] == heads
        for term, array in arrays.items()
        if term != "output/bias"
        for rank, axis in [axes.get(term) or axes[term.partition("/")[2]]]
    )


def _kind_of_kernel(arrays: Arrays, words: Words, layout: str) -> Kind | None:
    rank = arrays["weight"].ndim
    if "bias" in arrays and arrays["bias"].ndim != 1:  # such as a LayerNorm over several axes
        return None
    if layout == "pytorch" and rank == 2:
        return "dense" if "bias" in arrays else "matrix"
    if layout != "pytorch" and words[-1] in ("embedding", "embeddings"):
        return "embedding"
    if rank == 2:
        return "dense"
    if layout == "flax" and "convtranspose" in words:  # it may be mirrored, by a setting
        return None
    return "depthwise" if layout == "keras" and "depthwise" in words else "convolution"


def as_dense_layers(layer: StoredLayer, layout: str) -> Iterator[StoredLayer]:
    """Keras's or Flax's attention, to meet one that was written as four dense layers."""
    joined = form_of("attention", layout).read(layer.arrays)
    for part in PROJECTIONS:
        terms = {"weight": f"{part}/kernel", "bias": f"{part}/bias"}
        terms = {term: own for term, own in terms.items() if own in joined}
        yield replace(
            layer,
            name=f"{layer.name}/{part}",
            kind="dense",
            arrays={term: joined[own] for term, own in terms.items()},
            labels={term: layer.labels[own] for term, own in terms.items()},
            shapes={term: layer.arrays[own].shape for term, own in terms.items()},
        )
