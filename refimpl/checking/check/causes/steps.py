"""Which local steps were taken, and on whose examples?"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import join_batches, map_inputs, take_rows
from refimpl.checking.check.causes.questions import (
    Change,
    Guess,
    Question,
    fitted,
    known,
    result_of,
)
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.losses import SparseCategoricalCrossentropy
from refimpl.descriptions.model import Model
from refimpl.engine.conventions import count_epochs
from refimpl.text import plural

Batches = Sequence[Batch]
Cohort = Mapping[Hashable, Batches]
_MOST_EPOCHS = 5  # times those meant
_USUAL_BATCHES = (1, 10, 32, 64)
_AS_THE_LAST = (
    "Every upload is the last client's: all clients trained on its data, or the uploads share one "
    "buffer, which it wrote last."
)
_LOOP = "Check the loop over epochs and batches, and that each batch gets one step."


def epochs_of(batches: Batches) -> list[Batches]:
    epochs = count_epochs(batches)
    size = len(batches) // epochs if len(batches) % epochs == 0 else len(batches)
    return [batches[start : start + size] for start in range(0, len(batches), size or 1)]


def epoch_lengths(variant: Variant) -> dict[Hashable, int]:
    """In batches."""
    return {
        c: len(batches) // len(epochs_of(batches))
        for c, batches in variant.cohort.items()
        if batches
    }


def has_epochs(run: Run) -> bool:
    """Whether some client makes more than one pass, in the first round."""
    return any(count_epochs(batches) > 1 for batches in (run.trace.rounds[0].cohort or {}).values())


def _each_epoch(change: Callable[[Batches], Batches]) -> Callable[[Batches], Batches]:
    return lambda batches: [batch for epoch in epochs_of(batches) for batch in change(epoch)]


def _without_short(batches: Batches) -> Batches:
    full = max((len(y) for _, y in batches), default=0)
    return [batch for batch in batches if len(batch[1]) == full]


_SELECTIONS: dict[str, Callable[[Batches], Batches]] = {
    "left out their short batches": _without_short,
    "left out the last batch of each epoch": _each_epoch(lambda epoch: epoch[:-1]),
    "left out their very last batch": lambda batches: batches[:-1],
    "left out the first batch of each epoch": _each_epoch(lambda epoch: epoch[1:]),
    "stepped only on the first batch of each epoch": _each_epoch(lambda epoch: epoch[:1]),
    "stepped only on the last batch of each epoch": _each_epoch(lambda epoch: epoch[-1:]),
    "stepped only on their very last batch": lambda batches: batches[-1:],
    "took every step on their first batch": lambda batches: [*batches[:1]] * len(batches),
    "took each epoch as one batch": _each_epoch(lambda epoch: [join_batches(epoch)]),
    "stepped only on every second batch": _each_epoch(lambda epoch: epoch[1::2]),
    "trained only for their last epoch": lambda batches: epochs_of(batches)[-1] if batches else [],
    "stepped twice on each batch": lambda batches: [it for it in batches for _ in range(2)],
}


def questions(run: Run) -> Iterator[Question]:
    yield Question(partial(_how_many, "epoch"), "clients")
    for what, select in _SELECTIONS.items():
        change = partial(_with_batches, select)
        yield known("clients", change, "local-steps", f"The clients {what}.", _LOOP)
    yield Question(partial(_how_many, "step"), "clients")
    yield Question(_batch_size, "clients", numbers=1)

    fix = "Check which dataset each client is given, above all in a closure made in a loop."
    for what, source in {
        "Every client trained on the first client's data.": lambda place, count: 0,
        _AS_THE_LAST: lambda place, count: count - 1,
        "Each client trained on the next client's data.": lambda place, count: (place + 1) % count,
    }.items():
        yield known("clients", partial(_with_data_of, source), "wrong-data", what, fix)
    yield Question(_first_rounds_data, "clients")

    model = run.recipe.model
    if isinstance(model, Model) and isinstance(run.recipe.loss, SparseCategoricalCrossentropy):
        for by in (1, -1):
            change = partial(
                _with_batches, partial(_with_labels_shifted, by, model.output_shape[-1])
            )
            seen = f"The clients trained on labels that are shifted by {by:+d}."
            yield known("clients", change, "wrong-data", seen, "Number the classes from 0.")
    yield fitted("clients", _with_inputs_scaled, _inputs_scaled, _usual_scales, own=1.0)


def _with_batches(change: Callable[[Batches], Batches], variant: Variant) -> Variant:
    return replace(variant, cohort={c: change(batches) for c, batches in variant.cohort.items()})


def _how_many(unit: str, base: Replay, run: Run) -> Guess | None:
    """The number of steps or epochs, the same for all, by bisection on the update's length."""
    cohort = base.variant.cohort

    def units(batches: Batches) -> Sequence[Batches]:
        return epochs_of(batches) if unit == "epoch" else [[batch] for batch in batches]

    def change(count: int, variant: Variant) -> Variant:
        def taken(batches: Batches) -> Batches:
            parts = itertools.cycle(units(batches)) if unit == "epoch" else units(batches)
            return [batch for part in itertools.islice(parts, count) for batch in part]

        return _with_batches(taken, variant)

    meant = max((len(units(batches)) for batches in cohort.values()), default=0)
    went_further = base.residual() @ base.update > 0
    low, high = (meant + 1, _MOST_EPOCHS * meant) if went_further else (1, meant - 1)
    distances: dict[int, float] = {}
    while low <= high and not (went_further and unit == "step"):
        count = low if went_further and len(distances) < 2 else (low + high) // 2
        residual = base.residual(result_of(change(count, base.variant), "clients", base))
        distances[count] = float(np.nan_to_num(np.linalg.norm(residual), nan=np.inf))
        low, high = (count + 1, high) if residual @ base.update > 0 else (low, count - 1)
    if not distances:
        return None
    count = min(distances, key=distances.__getitem__)
    seen = f"Each client trained for {plural(count, unit)}, where the trace has up to {meant}."
    fix = _LOOP + (" An iterator is used up after one epoch." if count == 1 else "")
    lasting = partial(change, count)
    return Guess(lasting(base.variant), Cause("local-steps", seen, fix), lasting)


def _batch_size(base: Replay, run: Run) -> Guess | None:
    own = max((len(y) for batches in base.variant.cohort.values() for _, y in batches), default=0)

    def change(size: int) -> Change:
        def rebatched(epoch: Batches) -> Batches:
            joined = join_batches(epoch)
            rows = np.arange(len(joined[1]))
            return [take_rows(joined, rows[start : start + size]) for start in rows[::size]]

        return partial(_with_batches, _each_epoch(rebatched))

    # Smaller batches mean more steps, and so a longer update.
    went_further = base.residual() @ base.update > 0
    sizes = {own // 2, 2 * own, *_USUAL_BATCHES} - {0, own}
    nearest = sorted(
        (size for size in sizes if (size < own) == went_further), key=lambda size: abs(size - own)
    )
    results = {size: result_of(change(size)(base.variant), "clients", base) for size in nearest[:4]}
    if not results:
        return None
    size = min(results, key=lambda size: base.distance(results[size]))
    cause = Cause("local-steps", f"The clients' batches had {size} rows, not {own}.", _LOOP)
    return Guess(change(size)(base.variant), cause, change(size))


def _with_data_of(source: Callable[[int, int], int], variant: Variant) -> Variant:
    data = list(variant.cohort.values())
    cohort = {client: data[source(place, len(data))] for place, client in enumerate(variant.cohort)}
    return replace(variant, cohort=cohort)


def _first_rounds_data(base: Replay, run: Run) -> Guess | None:
    first = list(run.cohort(0).values())
    if not run.index_of(base.variant) or len(first) != len(base.variant.cohort):
        return None
    variant = replace(base.variant, cohort=dict(zip(base.variant.cohort, first, strict=True)))
    seen = "The clients trained on the first round's batches again."
    return Guess(variant, Cause("wrong-data", seen, "Fetch each round's clients inside the loop."))


def _with_labels_shifted(by: int, classes: int, batches: Batches) -> Batches:
    return [(x, (y + by) % classes) for x, y in batches]


def _with_inputs_scaled(scale: float, variant: Variant) -> Variant:
    def scaled(batches: Batches) -> Batches:
        return [
            (map_inputs(lambda a: a * scale if a.dtype.kind == "f" else a, x), y)
            for x, y in batches
        ]

    return _with_batches(scaled, variant)


def _usual_scales(base: Replay) -> list[float]:
    is_larger = np.linalg.norm(base.update + base.residual()) > np.linalg.norm(base.update)
    return [255.0, 16.0, 2.0] if is_larger else [1 / 255, 1 / 16, 0.5]


def _inputs_scaled(scale: float) -> Cause:
    factor = f"{scale:.6g}" if scale > 1 else f"1/{1 / scale:.6g}"
    seen = f"The clients trained on inputs that are {factor} times the recorded ones."
    return Cause(
        "wrong-data", seen, "Scale the inputs once, and record them as the model gets them."
    )
