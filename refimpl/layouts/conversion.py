"""Each layer of a source, paired with one of a target and written in the target's layout."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refimpl.errors import InputError
from refimpl.layouts.flattening import Flattened, guess_flattened
from refimpl.layouts.grouping import StoredLayer, as_dense_layers
from refimpl.layouts.sides import Side
from refimpl.layouts.table import GATES, Arrays, array_name, form_of
from refimpl.text import listing
from refimpl.weight_reading.matching import cannot_tell_apart, check_not_quantized
from refimpl.weight_reading.names import Words, words_of
from refimpl.weight_reading.pairing import LayerPairs, pair_layers
from refimpl.weights import Array

_EMBEDDING_WORDS = {"embedding", "embeddings", "embed", "emb", "wte", "wpe"}
_PASS_MORE = "Pass the model or the target's own weights, or convert it by hand."


@dataclass(frozen=True, eq=False)
class LayerConversion:
    source: StoredLayer
    target: StoredLayer | None
    kind: str
    layouts: tuple[str, str]
    flattened: Flattened | None = None
    doubt: str = ""  # what the layer is, if that leaves its conversion open

    def read(self) -> Arrays:
        """The source's arrays in the neutral form."""
        neutral = form_of(self.kind, self.layouts[0]).read(self.source.arrays)
        if self.flattened and self.layouts[0] == "pytorch":
            return self.flattened.reorder_layer(self.kind, neutral, from_pytorch=True)
        return neutral

    def write(self, neutral: Arrays) -> Arrays:
        """By the target's labels. They may be views of the source's arrays."""
        if self.flattened and self.layouts[1] == "pytorch":
            neutral = self.flattened.reorder_layer(self.kind, neutral, from_pytorch=False)
        terms = self.target.arrays if self.target else {}
        written = form_of(self.kind, self.layouts[1]).write(neutral, terms)
        if self.target:  # some forms have no place for a bias, which is no loss if it is zero
            written = {t: it for t, it in written.items() if t in terms or self._matters(t, it)}
        return {self._label(term): self._shaped(term, array) for term, array in written.items()}

    @staticmethod
    def _matters(term: str, array: Array) -> bool:
        return "bias" not in term or bool(array.any())

    def _label(self, term: str) -> str:
        if self.target and term in self.target.labels:
            return self.target.labels[term]
        layer = self.target or self.source
        return array_name(self.layouts[1], self.kind, layer.name, term, layer.cell)

    def _shaped(self, term: str, array: Array) -> Array:
        """Only shapes in Keras's or Flax's layout know of heads and of a depth multiplier."""
        guide = self.target or self.source
        if self.layouts[1] == "pytorch" or term not in guide.arrays:
            return array
        own = guide.arrays[term]
        if self.kind == "attention":
            fits = form_of("attention", "keras").read({term: own})[term].shape == array.shape
        elif self.kind == "depthwise" and self.target and self.layouts[1] == "keras":
            fits = own.size == array.size and own.shape[:-2] == array.shape[:-2]
        else:
            fits = self.target is not None and own.shape == array.shape
        return array.reshape(guide.shape_of(term)) if fits else array

    @property
    def lacks_reset_after(self) -> bool:
        """Keras's GRU with one bias applies its reset gate earlier: it is another function."""
        layers = zip((self.source, self.target), self.layouts, strict=True)
        return self.kind == "gru" and any(
            layer and layout == "keras" and "bias" in layer.arrays and layer.arrays["bias"].ndim < 2
            for layer, layout in layers
        )


@dataclass(frozen=True)
class Conversion:
    layers: list[LayerConversion]  # in the source's order
    target_layers: Sequence[StoredLayer]
    alike: list[list[str]]  # the source's layers that only their values could tell apart


def plan(source: Side, target: Side | str, *, by_values: bool = False) -> Conversion:
    """`target` is a side to fill, or only a layout. `by_values`: it holds an attempt already."""
    layout = target if isinstance(target, str) else target.layout
    partners: dict[StoredLayer, StoredLayer] = {}
    alike: list[list[str]] = []
    sides = [source]
    if isinstance(target, Side):
        sides = [_with_attention_alike(source, target), _with_attention_alike(target, source)]
        source, target = sides
        pairs = _pairs_by_values(target, source) if by_values else _pairs(target, source)
        partners = {source.by_words[b]: target.by_words[a] for a, b in pairs.partners.items()}
        alike = [[source.by_words[layer].name for layer in each] for each in pairs.doubts]
    first_kernel = next((it for it in source.layers if it.kind == "convolution"), None)
    layers = []
    for layer in source.layers:
        each = LayerConversion(layer, partners.get(layer), layer.kind, (source.layout, layout))
        if each.target or len(sides) == 1:
            kind, doubt = _kind(each, layer is first_kernel)
            each = replace(each, kind=kind, doubt=doubt)
        layers.append(each)
    if (source.layout == "pytorch") != (layout == "pytorch"):
        layers = list(_with_flattening(layers, sides))
    return Conversion(layers, sides[1].layers if sides[1:] else [], alike)


def _with_attention_alike(side: Side, other: Side) -> Side:
    """Attention as four dense layers, if the other side has it so."""
    if side.layout == "pytorch" or any(layer.kind == "attention" for layer in other.layers):
        return side
    parts = {
        layer: list(as_dense_layers(layer, side.layout)) if layer.kind == "attention" else [layer]
        for layer in side.layers
    }
    layers = [part for each in parts.values() for part in each]
    return replace(side, layers=layers) if len(layers) <= len(other.layers) else side


def _pairs(target: Side, source: Side) -> LayerPairs:
    return pair_layers(target.listing(), source.listing())


def _pairs_by_values(target: Side, source: Side) -> LayerPairs:
    """A kernel with the wrong axes has another layer's shape, so sizes alone are tried too."""
    length = functools.cache(length_of)

    def distance(ours: Words, theirs: Words) -> float:
        a, b = length(target.by_words[ours]), length(source.by_words[theirs])
        return abs(a - b) / (a + b) if 0 < a + b < math.inf else 0.0

    def total(pairs: LayerPairs) -> float:
        return round(sum(map(distance, pairs.partners, pairs.partners.values())), 3)

    strict, loose = (pair_layers(target.listing(at), source.listing(at), distance) for at in (0, 2))
    is_better = loose.partners != strict.partners and total(loose) < total(strict)
    return loose if is_better else strict


def length_of(layer: StoredLayer) -> float:
    """No layout changes it. It leaves out biases that may be summed, and statistics."""
    terms = [term for term in layer.arrays if layer.kind not in GATES or "bias" not in term]
    terms = [term for term in terms if term not in ("mean", "variance")]
    flat = (layer.arrays[term].ravel("K") for term in terms)
    return math.sqrt(sum(float(np.einsum("i,i", it, it, dtype=np.float64)) for it in flat))


def _kind(each: LayerConversion, is_first: bool) -> tuple[str, str]:
    """What the layer is, by either side, and any doubt about that."""
    source, target = each.source, each.target
    layers = [(it, at) for it, at in zip((source, target), each.layouts, strict=True) if it]
    kinds = [layer.kind for layer, _ in layers]
    if source.is_transposed:
        return source.kind, "a recurrent layer whose kernels have another layout's shapes"
    if "depthwise" in kinds:
        return "depthwise", ""
    if source.kind == "convolution" and each.layouts.count("keras") == 1:
        # Keras 3 calls a depthwise kernel just "kernel", and the others give it one input.
        inputs = {at: it.arrays["weight"].shape[1 if at == "pytorch" else -2] for it, at in layers}
        if not target and not is_first and "keras" not in inputs and 1 in inputs.values():
            return "convolution", "a convolution that may be depthwise"
        if target and inputs.pop("keras") > 1 and 1 in inputs.values():
            shapes = {form_of("depthwise", at).read(it.arrays)["weight"].shape for it, at in layers}
            return "depthwise" if len(shapes) == 1 else "convolution", ""
    if set(kinds) == {"matrix"}:
        if any(_is_embedding(layer) for layer, _ in layers):
            return "embedding", ""
        is_open = len(set(each.layouts)) > 1
        return "dense", "a weight that may be a Linear's or an Embedding's" * is_open
    if source.kind == "attention" and not target and each.layouts[0] == "pytorch":
        return "attention", "attention, whose number of heads PyTorch does not store"
    if source.kind == "other" and each.layouts.count("pytorch") == 1:
        has_axes = sum(size > 1 for size in source.arrays[""].shape) > 1
        if has_axes and not _is_embedding(source):
            return "other", "an array of no known kind of layer, whose axes may need to move"
    doubt = next(filter(None, (layer.doubt for layer, _ in layers)), "")
    return next(kind for kind in kinds if kind != "matrix"), doubt


def _is_embedding(layer: StoredLayer) -> bool:
    return not _EMBEDDING_WORDS.isdisjoint(words_of(layer.name)[-3:])


def _with_flattening(layers: list[LayerConversion], sides: list[Side]) -> Iterator[LayerConversion]:
    def own(each: LayerConversion, index: int) -> StoredLayer | None:
        return (each.source, each.target)[index]

    for index, side in enumerate(sides):
        if side.flattened is not None:
            for each in layers:
                layer = own(each, index)
                yield replace(each, flattened=side.flattened.get(layer.name) if layer else None)
            return
    # PyTorch lists layers as they were declared, so the other side's order is the better guide.
    index = min(range(len(sides)), key=lambda it: _distrust(sides[it]))
    places = {layer: place for place, layer in enumerate(sides[index].layers)}
    ordered = sorted(layers, key=lambda each: places.get(own(each, index), len(places)))  # type: ignore[arg-type]
    is_ordered = sides[index].ordering.is_kept
    sizes = [(each.kind, _size(each)) for each in ordered]
    guesses = {ordered[at]: it for at, it in guess_flattened(sizes, is_ordered).items()}
    for each in layers:
        if each in guesses and any(side.may_permute for side in sides):
            each = replace(each, doubt="a layer whose inputs the model may have rearranged")
        yield replace(each, flattened=guesses.get(each))


def _distrust(side: Side) -> tuple[bool, bool]:
    return not side.ordering.is_kept, side.layout == "pytorch"


def _size(each: LayerConversion) -> tuple[int, ...]:
    """The neutral shape of the layer's main array, or a recurrent one's inputs and units."""
    neutral = form_of(each.kind, each.layouts[0]).read(each.source.arrays)
    if each.kind in GATES:
        return len(neutral["kernel"]), len(neutral["recurrent_kernel"])
    return neutral.get("weight", neutral.get("output/kernel", next(iter(neutral.values())))).shape


def converted(source: Side, target: Side | str) -> Arrays:
    """By the target's labels. Every doubt is an error."""
    conversion = plan(source, target)
    where = source.where
    if isinstance(target, Side):
        _check_counts(where, conversion)
    if conversion.alike:
        error = cannot_tell_apart(where, conversion.alike[0])
        hint = "Give those layers the same names on both sides, or pass the model."
        raise InputError(where, error.expected, error.found, hint)
    arrays: Arrays = {}
    for each in conversion.layers:
        place = f"{where}, {(each.target or each.source).name}"
        for term, array in each.source.arrays.items():
            check_not_quantized(f"{where}, {each.source.labels[term]}", array)
        if each.doubt:
            raise InputError(place, "a layer whose conversion is known", each.doubt, _PASS_MORE)
        if each.flattened and not each.flattened.is_sure:
            found = "inputs that may be a flattened image"
            raise InputError(place, "inputs in a known order", found, "Pass the model.")
        if each.lacks_reset_after and len(set(each.layouts)) > 1:
            hint = "PyTorch's and Flax's GRUs compute what Keras's does with reset_after=True."
            raise InputError(place, "reset_after=True", "a GRU with one bias", hint)
        written = each.write(each.read())
        if each.target:
            _check_fit(where, each, written)
        arrays |= written
    return arrays


def _check_counts(where: str, conversion: Conversion) -> None:
    filled = {each.target for each in conversion.layers}
    lacking = [layer.name for layer in conversion.target_layers if layer not in filled]
    left_over = [each.source.name for each in conversion.layers if not each.target]
    if lacking or left_over:
        parts = [f"none for {listing(lacking)}"] * bool(lacking)
        parts += [f"no place for {listing(left_over)}"] * bool(left_over)
        hint = "They are from another model; refimpl.diff shows what is missing or extra."
        raise InputError(where, "one layer's arrays for each layer", " and ".join(parts), hint)


def _check_fit(where: str, each: LayerConversion, written: Arrays) -> None:
    assert each.target
    shapes = {label: each.target.shape_of(term) for term, label in each.target.labels.items()}
    if shapes.keys() != written.keys():
        hint = (
            "Both layers need the same biases and statistics. PyTorch's named_parameters() leaves "
            "out statistics, and so do Flax's params; pass state_dict(), or all the variables."
        )
        found = listing(list(each.source.labels.values()))
        raise InputError(where, f"arrays for {listing(list(shapes))}", found, hint)
    for label, shape in shapes.items():
        if written[label].shape != shape:
            found = f"{written[label].shape} from {each.source.name}"
            hint = "Check the model's sizes, and that the weights have the layout that you named."
            raise InputError(f"{where}, {label}", f"shape {shape}", found, hint)
