"""A worked round in words and tables. It does no arithmetic on the round's behalf."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from rich import box
from rich.console import Group
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from refimpl.checking.judge.verdict import PASSING
from refimpl.engine import algorithms, fedavg
from refimpl.engine.network import Network
from refimpl.engine.optimizers import Optimizer
from refimpl.teaching.tff_comparison import Comparison
from refimpl.teaching.worked_round import Numbers, WorkedRound
from refimpl.text import listing, plural

# The functions themselves, so that the names on screen cannot go stale.
FUNCTIONS: dict[str, Sequence[Callable[..., Any]]] = {
    "broadcast": [algorithms.plan_round],
    "train": [fedavg.train_client, Network.gradient, Optimizer.step],
    "upload": [fedavg.train_client, fedavg.make_upload],
    "mean": [fedavg.WeightedMean.add, fedavg.WeightedMean.result],
    "server": [fedavg.server_step],
}


_FINDINGS = {
    "match": "every number agrees, up to rounding",
    "consistent": "the numbers differ by no more than this round magnifies rounding",
    "inconclusive": "this round magnifies rounding too much to compare; try a lower rate",
}


def function_names() -> dict[str, list[str]]:
    return {
        step: [f"{function.__module__}.{function.__qualname__}" for function in functions]
        for step, functions in FUNCTIONS.items()
    }


def narrate(rounds: Sequence[WorkedRound]) -> Group:
    """The first round in full, and one line for each of the others."""
    worked = rounds[0]
    start = f"Every client gets the server's weights: W = (w, b) = {_pair(worked.start)}."
    return Group(
        _section("One round of FedAvg", _problem(worked)),
        _section("1. The server broadcasts", [start], "broadcast"),
        _section("2. Each client trains alone", _training(worked), "train"),
        _section("3. Each client sends its delta and its weight", _uploads(worked), "upload"),
        _section("4. The server takes the weighted mean", _mean(worked), "mean"),
        _section("5. The server steps", _server(worked), "server"),
        _section("Is that the same as averaging the weights?", _averaging(worked)),
        _section("Did it help?", _progress(rounds)),
    )


def narrate_comparison(comparison: Comparison) -> Group:
    cells = [
        [row.quantity, _listed(row.ours), _listed(row.theirs), f"{row.gap:.2g}"]
        for row in comparison.rows
    ]
    finding = _FINDINGS.get(comparison.verdict) or listing(comparison.differences)
    style = "bold green" if comparison.verdict in PASSING else "bold red"
    verdict = Text(f"{comparison.verdict.upper()}: {finding}.", style)
    body = [_table(["", "NumPy", "TFF", "gap"], cells), verdict]
    return _section("The same round in TensorFlow Federated", body)


def _section(title: str, body: Iterable[Any], step: str | None = None) -> Group:
    names = function_names()[step] if step else []
    code = [Text(f"→ {name}", "cyan") for name in names]
    parts = [Text(part) if isinstance(part, str) else part for part in body]
    return Group(
        Text(title, "bold"), Padding(Group(*parts, *code), (0, 0, 0, 3), expand=False), Text()
    )


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Padding:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        made.add_column(heading, overflow="fold")
    for row in rows:
        made.add_row(*map(Text, row))
    return Padding(made, (1, 0), expand=False)


def _pair(numbers: Numbers, digits: int = 6) -> str:
    return f"({_listed(numbers, digits)})"


def _step(start: Numbers, rate: float, direction: Numbers) -> str:
    return f"{_pair(start)} − {rate:g}·{_pair(direction)}"


def _listed(numbers: Numbers, digits: int = 6) -> str:
    return ", ".join(f"{number + 0.0:.{digits}g}" for number in numbers)  # + 0.0 turns −0 into 0


def _problem(worked: WorkedRound) -> Iterator[Any]:
    yield "The clients fit one line, ŷ = w·x + b, without sharing their points."
    yield "The loss is the mean of (ŷ − y)² over a batch."
    yield ""
    for client, own in worked.problem.clients.items():
        yield f"{client} holds " + " ".join(map(_pair, np.hstack([own.x, own.y]).tolist()))


def _training(worked: WorkedRound) -> Iterator[Any]:
    rate = worked.problem.rate
    first = worked.clients[0].steps[0]
    yield f"For each batch of up to {plural(worked.problem.batch_size, 'point')}:"
    yield "  gradient = the mean of (2·(ŷ − y)·x, 2·(ŷ − y))"
    yield f"  (w, b)   ← (w, b) − {rate:g}·gradient"
    yield f"A's first step is {_step(first.before, rate, first.gradient)} = {_pair(first.after)}."
    rows = [
        [
            "" if index else client.client,
            *(_listed(numbers, 4) for numbers in (step.x, step.y, step.prediction, [step.loss])),
            *(_pair(numbers, 4) for numbers in (step.gradient, step.after)),
        ]
        for client in worked.clients
        for index, step in enumerate(client.steps)
    ]
    yield _table(["", "x", "y", "ŷ", "loss", "gradient", "(w, b) after"], rows)


def _uploads(worked: WorkedRound) -> Iterator[Any]:
    yield "Δ = start − end, so it points the way that a gradient does."
    if worked.problem.weighting == "examples":
        again = ", counted again in each epoch" if worked.problem.epochs > 1 else ""
        yield f"The weight n is the number of points that the client trained on{again}."
    else:
        yield "The weight n is 1, however many points the client has."
    for client in worked.clients:
        if client.dropped:
            yield f"{client.client}'s delta is not finite, so it is dropped: Δ = 0 and n = 0."
    rows = [
        [each.client, _pair(worked.start), _pair(each.end), _pair(each.delta), f"{each.weight:g}"]
        for each in worked.clients
    ]
    yield _table(["", "start", "end", "Δ", "n"], rows)


def _weighted_sum(name: str, worked: WorkedRound, part: str, result: Numbers) -> Iterator[str]:
    kept = [client for client in worked.clients if not client.dropped]
    for index, client in enumerate(kept):
        lead = f"{' ' * len(name)} +" if index else f"{name} ="
        share = f"{client.weight:g}/{worked.total_weight:g}"
        yield f"{lead} {share}·{_pair(getattr(client, part))}"
    yield f"{' ' * len(name)} = {_pair(result)}"


def _mean(worked: WorkedRound) -> Iterator[str]:
    if worked.total_weight:
        yield from _weighted_sum("mean Δ", worked, "delta", worked.mean_delta)
    else:
        yield "Every client was dropped, so the mean is 0/0."


def _server(worked: WorkedRound) -> Iterator[str]:
    if worked.rejected:
        yield f"The step would not be finite. The round is rejected: W stays {_pair(worked.start)}."
        return
    yield "new W = W − server rate·mean Δ"
    yield f"      = {_step(worked.start, worked.problem.server_rate, worked.mean_delta)}"
    yield f"      = {_pair(worked.new_weights)}"


def _averaging(worked: WorkedRound) -> Iterator[str]:
    if worked.rejected:
        yield "A rejected round has no step to compare."
        return
    yield from _weighted_sum("mean end", worked, "end", worked.averaged_weights)
    gap = np.abs(np.subtract(worked.new_weights, worked.averaged_weights)).max()
    if worked.problem.server_rate == 1:
        yield f"Yes: the gap to new W is {gap:.2g}. The shares add up to 1, so"
        yield "W − Σ share·(W − end) = Σ share·end."
    else:
        yield f"No: the gap to new W is {gap:.4g}. In general they agree only at server rate 1."


def _progress(rounds: Sequence[WorkedRound]) -> Iterator[Any]:
    problem = rounds[0].problem
    yield "The global loss is the mean of (ŷ − y)² over all clients' points."
    if problem.bad_client:
        yield "It uses the true label, and not the spoiled one."
    rows = [
        [
            str(number),
            _pair(each.start),
            f"{each.loss_before:.6g}",
            "rejected" if each.rejected else _pair(each.new_weights),
            f"{each.loss_after:.6g}",
        ]
        for number, each in enumerate(rounds)
    ]
    yield _table(["round", "W before", "loss before", "W after", "loss after"], rows)
    best = problem.best_line
    yield f"No line does better than {_pair(best)}, whose loss is {problem.loss(best):.6g}."
