"""The doctor's round: the model, then every client's examples, then some trial training."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import clients_of
from refimpl.checking.doctor import batch_faults, model_checks
from refimpl.checking.doctor.model_under_test import Patient, Trial
from refimpl.checking.doctor.report import Caution, DoctorReport
from refimpl.checking.findings import Cause
from refimpl.data.examples import Examples
from refimpl.descriptions.losses import BinaryCrossentropy, SparseCategoricalCrossentropy
from refimpl.errors import InputError, brief, check_count
from refimpl.weight_checks import as_numbers
from refimpl.weights import Array

BATCH_SIZE = 20  # for clients that come unbatched
TRIAL_CLIENTS = 30
_BATCHES_MEASURED = 4  # of each client, for the scale of its inputs
_BATCHES_KEPT = 8
_CLIP = 1e-7  # Keras's epsilon
_ERASED_TOLERATED = 0.05


def examine(
    patient: Patient,
    clients: Any,
    trial_clients: int,
    known: Iterable[Cause] = (),
    notes: Iterable[str] = (),
) -> DoctorReport:
    """`known` and `notes` are what the caller found out while it prepared the patient."""
    visit = _Visit(patient, check_count("trial_clients", trial_clients, 0))
    causes = [*known, *model_checks.check_ending(patient)]
    if broken := list(model_checks.non_finite_weights(patient)):
        visit.trials_left = 0
    with np.errstate(all="ignore"):  # NaN and Inf are looked for, and reported
        for client, batches in () if clients is None else _clients(clients):
            visit.see(client, batches)
        stuck = visit.stuck()
    causes += [*broken, *model_checks.zero_kernels(patient.weights.items(), visit.learning)]
    causes += [*visit.causes(), *([model_checks.no_gradient(stuck)] if stuck else [])]
    causes.sort(key=lambda cause: isinstance(cause, Caution))
    examined = f"the model and {visit.rows:,} examples of {_clients_text(visit.clients)}"
    return DoctorReport(
        tuple(causes), examined if visit.clients else "the model alone", (*notes, *visit.notes())
    )


def _clients_text(count: int) -> str:
    return f"{count:,} client{'s' * (count != 1)}"


def _clients(clients: Any) -> Iterator[tuple[Hashable, list[Batch]]]:
    hint = "Pass a mapping or list of clients, each an Examples or a list of (x, y) batches."
    client = nobody = object()
    for client, given in clients_of([clients] if isinstance(clients, Examples) else clients):
        batches = given.batches(BATCH_SIZE) if isinstance(given, Examples) else given
        if not isinstance(batches, Iterable):
            raise InputError(f"client {client!r}", "examples or batches", brief(given), hint)
        where = f"client {client!r}, batch"
        yield client, [_pair(f"{where} {i}", batch, hint) for i, batch in enumerate(batches)]
    if client is nobody:
        raise InputError("clients", "at least one", "none", "Pass None to examine the model alone.")


def _pair(where: str, batch: Any, hint: str) -> Batch:
    if isinstance(batch, Mapping) and {"x", "y"} <= set(batch):
        batch = batch["x"], batch["y"]
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise InputError(where, "a pair (x, y)", brief(batch), hint)
    return np.atleast_1d(as_numbers(f"{where}, x", batch[0])), np.asarray(batch[1])


class _Visit:
    """Sees one client at a time, and keeps only what the report needs."""

    def __init__(self, patient: Patient, trials: int) -> None:
        self.patient, self.trials_left = patient, trials
        self.clients = self.rows = self.trained = self.trained_rows = self.erased = 0
        self.learning: set[str] = set()
        self.kept: list[Batch] = []
        self.found: dict[str, dict[Hashable, Cause]] = defaultdict(dict)

    def see(self, client: Hashable, batches: list[Batch]) -> None:
        filled = [(x, y) for x, y in batches if len(x)]
        self.clients, self.rows = self.clients + 1, self.rows + sum(len(x) for x, _ in filled)
        unusable = [cause for x, y in filled for cause in batch_faults.unusable(self.patient, x, y)]
        if not filled:
            evidence = "No examples. An unweighted mean counts such a client as a zero update."
            unusable = [Caution("empty-client", evidence, "Leave it out when you sample clients.")]
        for cause in unusable or self._usable(client, batches, filled):
            self.found[cause.kind].setdefault(client, cause)

    def _usable(
        self, client: Hashable, batches: list[Batch], filled: list[Batch]
    ) -> Iterator[Cause]:
        first = [x for x, _ in filled[:_BATCHES_MEASURED] if x.shape[1:] == filled[0][0].shape[1:]]
        yield from batch_faults.badly_scaled(self.patient, np.concatenate(first))
        classes = [batch_faults.classes_of(self.patient, y) for _, y in filled]
        if all(classes) and len(set().union(*filter(None, classes))) == 1:
            evidence = (
                "All its examples have one label, so its update pulls every prediction there."
            )
            fix = "If that is how the data is, use more clients a round, fewer steps, or FedProx."
            yield Caution("one-class-client", evidence, fix)
        if spoilt := _non_finite_data(client, batches):
            yield spoilt
        elif self.trials_left:
            yield from self._train(client, batches, filled)

    def _train(
        self, client: Hashable, batches: list[Batch], filled: list[Batch]
    ) -> Iterator[Cause]:
        self.trials_left, self.trained = self.trials_left - 1, self.trained + 1
        trial = self.patient.train(filled)
        self.learning |= trial.learning
        if trial.error:
            fix = "Check this client's labels and shapes against the model; TFF fails the round."
            yield Cause("forward-pass-fails", f"The model raised: {trial.error}", fix)
            return
        if trial.breakdown:
            index = [i for i, (x, _) in enumerate(batches) if len(x)][trial.breakdown[0]]
            evidence = f"First at client {client!r}, batch {index}, in {trial.breakdown[1]}."
            fix = "Lower the client rate, scale the inputs, or clip gradients."
            yield Cause("non-finite", evidence, fix)
            return
        self.kept += filled[: _BATCHES_KEPT - len(self.kept)]
        self.trained_rows += sum(len(x) for x, _ in filled)
        if erased := _erased(self.patient, trial, filled):
            self.erased += erased
            yield Caution("clipped-gradient", "", "")

    def stuck(self) -> list[str]:
        """Behind a last kernel of zeros, gradients start a step late: so a longer run decides."""
        if self.kept and model_checks.stuck_arrays(self.patient, self.learning):
            steps = list(itertools.islice(itertools.cycle(self.kept), _BATCHES_KEPT))
            self.learning |= self.patient.train(steps).learning
        return model_checks.stuck_arrays(self.patient, self.learning) if self.kept else []

    def causes(self) -> Iterator[Cause]:
        for kind, by_client in self.found.items():
            cause = next(iter(by_client.values()))
            if kind == "clipped-gradient":
                cause = _clipped_gradient(self.erased, self.trained_rows)
            if kind == "empty-client" and not self.rows:
                cause = Cause(kind, "No client has any examples.", "Check the data's filters.")
            yield replace(cause, where=tuple(f"client {client!r}" for client in by_client))

    def notes(self) -> Iterator[str]:
        if not self.trained:
            yield "Nothing was trained, so gradients and overflow are not checked."
        elif self.trained < self.clients:
            yield f"Gradients and overflow were checked on {_clients_text(self.trained)}."


def _non_finite_data(client: Hashable, batches: list[Batch]) -> Cause | None:
    for index, batch in enumerate(batches):
        for name, values in zip("xy", batch, strict=True):
            if values.size and not (finite := np.isfinite(values)).all():
                row = np.argwhere(~finite)[0][0]
                evidence = f"First at client {client!r}, batch {index}, in row {row} of {name}."
                fix = "Fill or drop the missing values. TFF drops such a client without a word."
                return Cause("non-finite", evidence, fix)
    return None


def _erased(patient: Patient, trial: Trial, batches: list[Batch]) -> int:
    """How many examples the model was so sure of, and so wrong about, that the clip hid them."""
    if getattr(patient.loss, "from_logits", True) or not patient.squashes:
        return 0
    wrong = 0
    for p, (_, labels) in zip(trial.outputs, batches, strict=True):
        y: Array = labels.reshape(len(p), -1)
        if isinstance(patient.loss, SparseCategoricalCrossentropy):
            y = y == np.arange(p.shape[1])
        lost = (p < _CLIP) & (y > 0.5)
        if isinstance(patient.loss, BinaryCrossentropy):
            lost |= (p > p.dtype.type(1) - p.dtype.type(_CLIP)) & (y < 0.5)
        wrong += int(lost.any(axis=1).sum())
    return wrong


def _clipped_gradient(erased: int, rows: int) -> Cause:
    evidence = (
        f"For {erased:,} of {rows:,} examples the right label had a probability below {_CLIP:g}. "
        "TFF clips it, so they teach nothing; plain Keras would learn from them."
    )
    fix = "End the model in logits and use from_logits=True. Check the inputs' scale and the rate."
    severity = Cause if erased > _ERASED_TOLERATED * rows else Caution
    return severity("clipped-gradient", evidence, fix)
