"""How models, weights and a round's records look in `print()` and in a notebook."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from refimpl.descriptions.fields import Description
from refimpl.errors import InputError
from refimpl.text import listing

if TYPE_CHECKING:  # these records show themselves through this module
    from refimpl.backend import ClientUpdate, Evaluation, RoundResult, State
    from refimpl.descriptions.model import Model
    from refimpl.weights import Array, Weights

MAX_ROWS = 40


def _model(model: Model) -> Any:
    sizes = dict.fromkeys((layer.name for layer in model.layers), 0)
    for parameter in model.parameters:
        sizes[parameter.layer] += parameter.size
    rows = [
        (layer.name, short(layer), shape, f"{sizes[layer.name]:,}")
        for layer, shape in zip(model.layers, model.shapes[1:], strict=True)
    ]
    trainable = sum(parameter.size for parameter in model.with_role("trainable"))
    shapes = ", ".join(str(each.shape) for each in model.inputs)
    title = f"Model on inputs of shape {shapes}: {model.size:,} {model.dtype} weights"
    title += f", {trainable:,} of them trainable" if trainable < model.size else ""
    return Group(Text(title), _table(["name", "layer", "output"], ["weights"], rows, len(rows)))


def _weights(weights: Weights) -> Any:
    rows = (
        (name, "×".join(map(str, a.shape)), a.dtype, *_spread(a)) for name, a in weights.items()
    )
    return _table(
        ["array", "shape", "dtype"], ["mean", "std", "min", "max", "NaN/Inf"], rows, len(weights)
    )


def _state(state: State) -> Any:
    lines = [f"State before round {state.round}"]
    for owner, optimizer in [("server", state.server_optimizer), ("base", state.base_optimizer)]:
        if optimizer.slots:
            lines.append(
                f"{owner} optimizer: {optimizer.steps} steps, {', '.join(optimizer.slots)}"
            )
    if state.estimates:
        lines.append(f"norm estimates: {_pairs(state.estimates)}")
    return Group(Text("\n".join(lines)), _weights(state.weights))


def _update(update: ClientUpdate) -> Any:
    title = f"Update of client {update.client!r}, with weight {update.weight:g}"
    title += ", DROPPED because its delta was not finite" if update.dropped else ""
    lines = [title, f"training: {_pairs(update.metrics)}", "delta (start minus end):"]
    return Group(Text("\n".join(lines)), _weights(update.delta))


def _result(result: RoundResult) -> Any:
    rates = {"client": result.client_learning_rate, "server": result.server_learning_rate}
    facts = {
        "training": _pairs(result.metrics),
        "learning rates": _pairs({side: rate for side, rate in rates.items() if rate is not None}),
        "aggregator": _pairs(result.measurements),
        "dropped (not finite)": _some(result.dropped),
        "without examples": _some(result.empty),
    }
    title = f"Round {result.state.round - 1}"
    title += (
        " was REJECTED: it had no finite update, so the weights stay" if result.rejected else ""
    )
    return Text("\n".join([title, *(f"  {name}: {fact}" for name, fact in facts.items() if fact)]))


def _evaluation(evaluation: Evaluation) -> Any:
    names = list(evaluation.pooled)
    clients = evaluation.clients
    rows = ((client, *(_number(own[name]) for name in names)) for client, own in clients.items())
    title = Text(f"Evaluation, pooled: {_pairs(evaluation.pooled)}")
    return Group(title, _table(["client"], names, rows, len(clients)))


# By the name of the record's class. Each gives a rich renderable of bounded length.
SUMMARIES: dict[str, Callable[[Any], Any]] = {
    "Model": _model,
    "Weights": _weights,
    "State": _state,
    "ClientUpdate": _update,
    "RoundResult": _result,
    "Evaluation": _evaluation,
}


def short(description: Any) -> str:
    """The call that makes a description, without its name, and without what is a default."""
    if not isinstance(description, Description):
        return getattr(description, "__name__", None) or repr(description)
    arguments = []
    for field in sorted(dataclasses.fields(description), key=lambda field: bool(field.kw_only)):
        value = getattr(description, field.name)
        default = {field.name: field.default}
        if field.name in ("learning_rate", "pool_size") or field.default is dataclasses.MISSING:
            arguments.append(f"{field.name}={short(value)}" if field.kw_only else short(value))
        elif field.repr and field.name != "name" and _differs(description, default):
            arguments.append(f"{field.name}={short(value)}")
    return f"{type(description).__name__}({', '.join(arguments)})"


def _differs(description: Any, default: Mapping[str, Any]) -> bool:
    """A default may stand for another value, or not go with the other fields."""
    try:
        return bool(dataclasses.replace(description, **default) != description)
    except InputError:
        return True


def _table(
    left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[object]], count: int
) -> Table:
    table = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        caption_justify="left",
    )
    for heading in [*left, *right]:
        table.add_column(heading, justify="left" if heading in left else "right", overflow="fold")
    for row in itertools.islice(rows, MAX_ROWS):
        table.add_row(*(Text(str(cell)) for cell in row))
    table.caption = f"and {count - MAX_ROWS:,} more" if count > MAX_ROWS else None
    return table


@np.errstate(all="ignore")
def _spread(array: Array) -> list[str]:
    finite = array[np.isfinite(array)]
    measures: tuple[Any, ...] = (np.mean, np.std, np.min, np.max)
    shown = [f"{measure(finite):.3g}" if finite.size else "" for measure in measures]
    return [*shown, f"{array.size - finite.size:,}"]


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def _pairs(values: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {_number(value)}" for name, value in values.items())


def _some(clients: Sequence[object]) -> str:
    return listing([repr(client) for client in clients], 10)
