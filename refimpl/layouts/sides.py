"""One side of a conversion: its layout, its layers, and what a model says about them."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from refimpl.descriptions.shapes import Shape
from refimpl.layouts.flattening import Flattened
from refimpl.layouts.grouping import StoredLayer, group
from refimpl.layouts.table import CONVOLUTIONS, GATES, form_of
from refimpl.weight_reading.holders import WeightSet, has_pytorch_names
from refimpl.weight_reading.names import Words, is_counter, parse, words_of
from refimpl.weight_reading.pairing import Listing, Ordering, Signatures, ordering_of
from refimpl.weights import Array

_FAMILIES = {"dense": "matrix", "embedding": "matrix", "depthwise": "convolution"}


@dataclass(frozen=True)
class Side:
    where: str
    layout: str  # "keras", "pytorch" or "flax"
    layers: Sequence[StoredLayer]
    ordering: Ordering = field(default_factory=Ordering)
    # By layer name, if the architecture is known.
    flattened: Mapping[str, Flattened] | None = None
    may_permute: bool = False  # it has layers that could put an image's channels first

    @cached_property
    def by_words(self) -> dict[Words, StoredLayer]:
        found: dict[Words, StoredLayer] = {}
        for index, layer in enumerate(self.layers):  # "a.b" and "a_b" have the same words
            found[layer.words + (("#", str(index)) if layer.words in found else ())] = layer
        return found

    @cached_property
    def sizes(self) -> dict[StoredLayer, Shape]:
        """The neutral shape of each layer's main array."""
        return {layer: _main_shape(layer, self.layout) for layer in self.layers}

    def listing(self, strictest: int = 0) -> Listing:
        layers = self.by_words.items()
        return Listing({key: self._signatures(it)[strictest:] for key, it in layers}, self.ordering)

    def _signatures(self, layer: StoredLayer) -> Signatures:
        """No layout changes them. The third holds even if a kernel has the wrong axes."""
        family, shape = _FAMILIES.get(layer.kind, layer.kind), self.sizes[layer]
        shape = shape[::-1] if layer.kind == "dense" else shape
        terms = None if layer.kind in (*GATES, "attention") else frozenset(layer.arrays)
        return (
            (family, shape, terms, layer.projection if family == "matrix" else None),
            (family, shape),
            (family, math.prod(shape)),
            family,
        )


def _main_shape(layer: StoredLayer, layout: str) -> Shape:
    neutral = form_of(layer.kind, layout).read(layer.arrays)
    main = next((it for it in ("weight", "kernel", "query/kernel") if it in neutral), None)
    return neutral[main or next(iter(neutral))].shape


def layout_of(weights: WeightSet) -> str | None:
    """None unless the holder or the names leave no doubt."""
    if weights.named and has_pytorch_names(weights.arrays):
        return "pytorch"
    if weights.order == "trainable first" or weights.trainable or weights.architecture:
        return "keras"
    if not weights.named:
        return None
    terms = {parse(name).term for name in weights.arrays}
    if terms & {"gamma", "beta", "embeddings"} or any(
        name.endswith(("recurrent_kernel", "depthwise_kernel", ":0")) for name in weights.arrays
    ):
        return "keras"
    if "kernel" not in terms:
        return None
    # Dense and convolution kernels are the same in both, so there the choice does not matter.
    is_flax = any(name.startswith("params/") for name in weights.arrays)
    is_flax |= bool(terms & {"scale", "embedding"})
    cells = ("/hf/kernel", "/hz/kernel", "/dense_h/kernel")
    is_flax |= any(f"/{name}".endswith(cells) for name in weights.arrays)
    return "flax" if is_flax else "keras"


def without_counters(weights: WeightSet, layout: str | None) -> WeightSet:
    """In a list of PyTorch's, BatchNorm's counters are the only whole numbers without axes."""

    def counts(label: str, array: Array) -> bool:
        return is_counter(label) if weights.named else layout == "pytorch" and not array.ndim

    arrays = {label: it for label, it in weights.arrays.items() if not counts(label, it)}
    return replace(weights, arrays=arrays) if arrays else weights


def as_tffs_lists(weights: WeightSet, non_trainable: int) -> WeightSet:
    """One list in TFF's layout is its two lists joined."""
    if weights.named or weights.order == "trainable first":
        return weights
    first = len(weights.arrays) - non_trainable
    flags = {label: index < first for index, label in enumerate(weights.arrays)}
    return replace(weights, order="trainable first", trainable=flags)


def named_side(where: str, weights: WeightSet, layout: str) -> Side:
    own = {k: it for k, it in weights.arrays.items() if not k.startswith("batch_stats/")}
    ordering = ordering_of(replace(weights, arrays=own))
    layers = group(weights.arrays, layout)
    if layout == "keras" and ordering.is_kept and _interleaves_branches(layers):
        ordering = replace(ordering, branches=True)
    return with_neighbours(Side(where, layout, layers, ordering))


def _interleaves_branches(layers: Sequence[StoredLayer]) -> bool:
    """Keras lists layers by depth, which leaves neighbours that cannot follow each other."""
    return any(
        a.arrays["weight"].shape[-1] != b.arrays["weight"].shape[-2]
        if a.kind == "convolution"
        else a.kind == "normalization"
        for a, b in itertools.pairwise(layers)
        if a.kind == b.kind
    )


def with_neighbours(side: Side) -> Side:
    """A normalization reads the layer before it. By name, bn2 reads conv2 and 4 reads 3."""

    def place(layer: StoredLayer, back: int = 0) -> tuple[object, ...]:
        *parents, own = re.split(r"[./]", layer.name)
        return (*parents, int(own) - back) if own.isdecimal() else (*parents, words_of(own)[-1:])

    layers = side.by_words
    norms = [key for key, layer in layers.items() if layer.kind == "normalization"]
    if side.ordering.is_kept and not side.ordering.branches:
        before = {b: a for a, b in itertools.pairwise(layers) if layers[a].kind != "normalization"}
    else:
        kernels = {place(it): key for key, it in layers.items() if it.kind in CONVOLUTIONS}
        before = {key: kernels[at] for key in norms if (at := place(layers[key], 1)) in kernels}
    follows = {key: before[key] for key in norms if key in before}
    return replace(side, ordering=replace(side.ordering, follows=follows))
