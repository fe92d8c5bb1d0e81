"""Two sets in different layouts: the source is converted, and the result is held to that."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from refimpl.checking.diff import thresholds
from refimpl.checking.diff.entries import Entry, Side, are_equal
from refimpl.checking.diff.mistakes import RESET_AFTER, Mistake, as_stored, attempts
from refimpl.checking.diff.transforms import find_transform, rounding_floors
from refimpl.descriptions.model import Model
from refimpl.files.conversion_sides import Given, sides_of
from refimpl.files.convert import in_place_of
from refimpl.layouts.conversion import Conversion, LayerConversion, length_of, plan
from refimpl.layouts.grouping import StoredLayer
from refimpl.layouts.table import Arrays
from refimpl.text import listing
from refimpl.weights import Array, Weights


@dataclass
class Comparison:
    """What the result should hold, by its own labels, and what it holds."""

    result: Given
    conversion: Conversion
    knows_architecture: bool
    wanted: Arrays = field(default_factory=dict)  # or, after a mistake, what that would leave
    found: Arrays = field(default_factory=dict)
    origins: dict[str, dict[str, Array]] = field(default_factory=dict)  # the source's arrays
    mistakes: dict[str, Mistake] = field(default_factory=dict)
    arrived: set[str] = field(default_factory=set)  # in layers whose values were only moved
    doubts: list[str] = field(default_factory=list)  # each rules out "same"

    def sides(self) -> tuple[Side, Side]:
        def entry(label: str, array: Array) -> Entry:
            is_pytorch, has_arrived = self.result.layout == "pytorch", label in self.arrived
            return Entry(label, array, True, is_pytorch=is_pytorch, has_arrived=has_arrived)

        places = {label: place for place, label in enumerate(self.found)}
        wanted = sorted(self.wanted.items(), key=lambda it: places.get(it[0], len(places)))
        expected, observed = (
            Side([entry(*it) for it in arrays]) for arrays in (wanted, self.found.items())
        )
        return expected, observed

    @property
    def is_repairable(self) -> bool:
        """Whether the correct conversion is known, and the result has a place for all of it."""
        fits = self.wanted.keys() == self.found.keys() and all(
            self.found[label].size == array.size for label, array in self.wanted.items()
        )
        return fits and not self.doubts and RESET_AFTER not in self.mistakes.values()

    def repaired(self) -> Weights:
        arrays: Arrays = {}
        for each in self.conversion.layers:
            arrays |= _idle_values(each) | each.write(each.read())
        placed = in_place_of(self.result.weights, arrays)
        return Weights((label, np.array(array, order="C")) for label, array in placed.items())

    def notes(self) -> Iterator[str]:
        yield from dict.fromkeys(self.doubts)
        if alike := list(itertools.chain(*self.conversion.alike)):
            yield (
                f"Neither names nor order tell {listing(alike, 4)} apart, so their values paired "
                "them, and a swap of whole layers could not show. Pass the model, or name both "
                "sides' layers alike."
            )
        layers = self.conversion.layers
        guessed = [it.source.name for it in layers if it.flattened and it.flattened.is_sure]
        if guessed and not self.knows_architecture:
            yield f"By its size, {listing(guessed)} reads a flattened image. A model would tell."


def compare(source: Given, result: Given, model: Model | None) -> Comparison:
    ours, theirs = sides_of(source, result, model)
    conversion = plan(ours, theirs, by_values=True)
    done = Comparison(result, conversion, (ours.flattened, theirs.flattened) != (None, None))
    labels = (label for layer in conversion.target_layers for label in layer.labels.values())
    done.found = {label: result.weights.arrays[label] for label in labels}
    filled = {each.target for each in conversion.layers}
    unfilled = [layer for layer in conversion.target_layers if layer not in filled]
    unplaced = [each for each in conversion.layers if not each.target]
    unknown = [each for each in conversion.layers if each.kind == "other" and _is_open(each)]
    # What is left over on one side may be the other's unknown layer, or the same in another form.
    is_unclear = any(each.target for each in unknown) or bool(unplaced and unfilled)
    for each in conversion.layers:
        targets = [each.target] if each.target else unfilled
        if each.doubt or (is_unclear and (each in unknown or not each.target)):
            _leave_out(done, each.source, targets, each.doubt or "of no kind that both sides have")
        elif each.target:
            _add_layer(done, each, each.target)
        else:
            for term, label in each.source.labels.items():
                key = f"{label} of the source" if label in done.found else label
                done.wanted[key] = each.source.arrays[term]
                done.origins[key] = {label: done.wanted[key]}
    return done


def _is_open(each: LayerConversion) -> bool:
    """For an array of no known layer: only an equal partner shows that it needed no change."""
    return not (each.target and are_equal(each.source.arrays[""], each.target.arrays[""]))


def _leave_out(done: Comparison, layer: StoredLayer, targets: list[StoredLayer], why: str) -> None:
    done.doubts.append(f"{layer.name} was not compared: it is {why}.")
    for target in targets:
        for label in target.labels.values():
            done.found.pop(label, None)


def _add_layer(done: Comparison, each: LayerConversion, target: StoredLayer) -> None:
    correct = as_stored(each, each.read())
    for label, array in correct.items():
        done.wanted[label] = _shared(array, done.found.get(label))
        done.origins[label] = _origins(each.source, target, label)
    if math.isclose(length_of(each.source), length_of(target), rel_tol=thresholds.SAME_VALUES):
        done.arrived.update(correct)
    for label, array in _idle_values(each).items():
        if label not in correct and are_equal(done.found[label], array):
            del done.found[label]
    statistics = [target.labels.get(term, "") for term in ("mean", "variance")]
    if all(label in done.found and label not in correct for label in statistics):
        for label in statistics:
            del done.found[label]
        done.doubts.append(
            "The source has no BatchNorm statistics, so they were not compared. PyTorch's "
            "named_parameters() and Flax's params leave them out."
        )
    if each.lacks_reset_after:
        biases = [label for term, label in target.labels.items() if "bias" in term]
        done.mistakes |= dict.fromkeys(biases, RESET_AFTER)
        done.wanted |= {label: done.found[label] for label in biases if label in done.found}
    else:
        _fit_mistakes(done, each, {it: done.found[it] for it in correct if it in done.found})


def _shared(array: Array, found: Array | None) -> Array:
    """The result's own array stands in for an equal one, so that the copy is freed."""
    return found if found is not None and are_equal(array, found) else array


def _origins(source: StoredLayer, target: StoredLayer, label: str) -> Arrays:
    """The source's arrays that go into this one, as near as their terms say."""
    term = next((term for term, own in target.labels.items() if own == label), "")
    terms = [term] if term in source.labels else list(source.labels)
    for words in (("bias",), ("recurrent_kernel", "weight_hh"), ("output", "out_proj")):
        alike = [it for it in terms if _has_any(it, words) == _has_any(term, words)]
        terms = alike or terms
    return {source.labels[it]: source.arrays[it] for it in terms}


def _has_any(term: str, words: tuple[str, ...]) -> bool:
    return any(word in term for word in words)


def _idle_values(each: LayerConversion) -> Arrays:
    """For the target's biases and scales: the values with which they would do nothing."""
    assert each.target
    target = each.target
    scales = {"weight"} if target.kind == "normalization" else set()
    return {
        label: np.full(target.shape_of(term), term in scales, target.arrays[term].dtype)
        for term, label in target.labels.items()
        if "bias" in term or term in scales
    }


def _fit_mistakes(done: Comparison, each: LayerConversion, found: Arrays) -> None:
    """Each wrong array gets the account with the fewest further changes, if a mistake is in it."""
    wrong = [label for label in found if done.wanted[label] is not found[label]]
    # Of the mistakes that reproduce an array, the best is that which reproduces most of the layer.
    best = dict.fromkeys(wrong, 0)
    for mistake, arrays in attempts(each) if wrong else ():
        equal = [it for it in found if it in arrays and are_equal(arrays[it], found[it])]
        for label in [it for it in equal if it in best and len(equal) > best[it]]:
            best[label] = len(equal)
            _blame(done, each, label, mistake, found[label])
        if len(equal) == len(found):
            return
    changes = {it: _changes(done.wanted[it], found[it]) for it in wrong if not best[it]}
    for label, kinds in changes.items():
        is_open = "pytorch" in each.layouts and not (done.knows_architecture or each.flattened)
        if kinds == {"flatten-order"} and is_open:
            done.wanted[label] = found[label]
            done.doubts.append(
                f"{label} has its inputs reordered. That is right only if they are a flattened "
                "image of that size. Pass the model."
            )
    # A mistake may have a general change on top of it, such as a missing transpose.
    costs = {it: math.inf if kinds is None else len(kinds) for it, kinds in changes.items()}
    costs = {label: cost for label, cost in costs.items() if cost > 1}
    for mistake, arrays in attempts(each) if costs else ():
        for label in costs.keys() & arrays.keys():
            kinds = _changes(arrays[label], found[label])
            if kinds is not None and len(kinds) < costs[label]:
                costs[label] = len(kinds)
                _blame(done, each, label, mistake, arrays[label])


def _changes(array: Array, found: Array) -> set[str] | None:
    """The kinds of the general changes that make `found` of it. None if none do."""
    entry = Entry("", array)
    transform = find_transform(entry, Entry("", found), rounding_floors([entry])[0])
    return set(transform.effects) if transform and transform.change.conclusive else None


def _blame(
    done: Comparison, each: LayerConversion, label: str, mistake: Mistake, left: Array
) -> None:
    done.wanted[label] = left
    if mistake.kind == "flatten-order" and each.flattened and not each.flattened.is_sure:
        done.doubts.append(
            f"{label} has its inputs in the source's order. That is wrong if they are a flattened "
            "image, and right if they are joined branches. Pass the model."
        )
    else:
        done.mistakes[label] = mistake
