"""Runs the checks in order: the model, then each client's data and its trial training."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import clients_of, is_dataset, map_inputs, read_batches
from refimpl.checking.doctor import data_checks, model_checks, thresholds
from refimpl.checking.doctor.model_under_test import LayeredModel, ModelUnderTest
from refimpl.checking.doctor.report import Caution, DoctorReport
from refimpl.checking.doctor.training_checks import TrialTraining
from refimpl.checking.findings import Cause
from refimpl.data.examples import Examples
from refimpl.errors import InputError, check_count
from refimpl.weight_reading.holders import as_numbers

Client = Examples | Iterable[Batch]
Clients = Mapping[Any, Client] | Iterable[Client] | Examples
ClientBatches = tuple[Hashable, list[Batch]]  # a client's id and its batches

_NOT_LAYERED = (
    "Not checked, since the model's layers and loss cannot be seen: its last layers against the "
    "loss, the labels' form and range, the inputs' shape and scale, zero kernels, inference, and "
    "whether the gradients are right."
)


def run_checks(
    model: ModelUnderTest,
    clients: Iterable[ClientBatches],
    trial_clients: int,
    known: Iterable[Cause] = (),
    notes: Iterable[str] = (),
    unchecked: str = _NOT_LAYERED,
) -> DoctorReport:
    """`known` and `notes` are the caller's own findings. They are read after the trial."""
    trial_clients = check_count("trial_clients", trial_clients, 0)
    bad_values = list(model_checks.check_values(model))
    if bad_values or not model.trainable:
        trial_clients = 0  # a trial could only repeat that fault under another name

    training = TrialTraining(model)
    sizes = []
    by_kind: dict[str, dict[Hashable, Cause]] = defaultdict(dict)
    with np.errstate(all="ignore"):  # NaN and Inf are looked for, and reported
        for client, batches in clients:
            sizes.append(sum(map(data_checks.count_rows, batches)))
            found, can_train = data_checks.check_client(model, client, batches)
            if can_train and training.clients < trial_clients:
                found += training.check_client(client, batches)
            for cause in found:
                earlier = by_kind[cause.kind].get(client)
                by_kind[cause.kind][client] = _gravest([earlier, cause] if earlier else [cause])
        gradient_causes = list(training.check_gradients())
    if "empty-client" in by_kind and not any(sizes):
        by_kind["empty-client"] = dict.fromkeys(by_kind["empty-client"], data_checks.ALL_EMPTY)

    causes = list(known)
    notes = list(notes)
    if isinstance(model, LayeredModel):
        causes += model_checks.check_last_layers(model)
        causes += bad_values
        causes += model_checks.check_zero_kernels(model.trainable, training.with_gradient)
    else:
        causes += bad_values
        notes.append(unchecked)
    causes += [*map(_for_all_clients, by_kind.values()), *gradient_causes]
    causes.sort(key=lambda cause: isinstance(cause, Caution))
    examined = "the model alone"
    if sizes:
        examined = f"the model and {sum(sizes):,} examples of {_count_clients(len(sizes))}"
    if not training.clients:
        notes.append("Nothing was trained, so gradients and overflow are not checked.")
    elif training.clients < len(sizes):
        notes.append(f"Gradients and overflow were checked on {_count_clients(training.clients)}.")
    return DoctorReport(tuple(causes), examined, tuple(notes))


def _for_all_clients(by_client: Mapping[Hashable, Cause]) -> Cause:
    """The first client's cause, with the names of all that have one of its kind."""
    first = _gravest(by_client.values())
    return replace(first, where=tuple(f"client {client!r}" for client in by_client))


def _gravest(causes: Iterable[Cause]) -> Cause:
    """The first fault, so that a warning of the same kind cannot hide it; or the first warning."""
    return min(causes, key=lambda cause: isinstance(cause, Caution))


def _count_clients(count: int) -> str:
    return "1 client" if count == 1 else f"{count:,} clients"


def read_clients(
    clients: Clients | None, batch_size: int | None = None, *, any_inputs: bool = False
) -> Iterator[ClientBatches]:
    """Unbatched clients are batched. If the model fixes `batch_size`, a short batch is dropped.

    A `LayeredModel` takes numbers. With `any_inputs`, x may be text too.
    """
    if clients is None:
        return
    is_empty = True
    is_one_client = isinstance(clients, Examples) or is_dataset(clients)
    cohort: Any = [clients] if is_one_client else clients
    for client, given in clients_of(cohort):
        is_empty = False
        where = f"client {client!r}"
        batches = _batched(given, batch_size) if isinstance(given, Examples) else given
        # The labels' type and all shapes are left to the checks, which report and do not raise.
        yield (
            client,
            [
                (x if any_inputs else _numbers(f"{where}, batch {index}, x", x), y)
                for index, (x, y) in enumerate(read_batches(where, batches))
            ],
        )
    if is_empty:
        raise InputError("clients", "at least one", "none", "Pass None to examine the model alone.")


def _numbers(where: str, x: Any) -> Any:
    return map_inputs(lambda part: np.atleast_1d(as_numbers(where, part)), x)


def _batched(examples: Examples, batch_size: int | None) -> Iterable[Batch]:
    if batch_size is None:
        return examples.batches(thresholds.BATCH_SIZE)
    return examples.batches(batch_size)[: len(examples) // batch_size]
