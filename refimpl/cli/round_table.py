"""A run as it happens: what is being run, a line for each round, and a progress bar."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.progress import track

from refimpl.backend import RoundResult
from refimpl.checking.findings import listing
from refimpl.cli.output import console
from refimpl.data.federation import Federation
from refimpl.descriptions.recipes import Recipe
from refimpl.summaries import short

Columns = Mapping[str, tuple[str, str]]  # a row's key -> (its heading, its format)
TRAINING_COLUMNS = {
    "round": ("round", "d"),
    "client_learning_rate": ("rate", ".4g"),
    "train_loss": ("train loss", ".4f"),
    "train_accuracy": ("train accuracy", ".1%"),
}


def run_facts(recipe: Recipe, federation: Federation) -> dict[str, str]:
    model, client = recipe.model, recipe.client_optimizer
    layers = listing([type(layer).__name__ for layer in model.layers], 9)
    optimizers = (
        f"client {short(client)}, " * bool(client) + f"server {short(recipe.server_optimizer)}"
    )
    return {
        "Data": " ".join([federation.description.rstrip(".") + ".", *federation.notes]),
        "Model": f"{layers}; {model.size:,} {model.dtype} weights",
        "Recipe": f"{type(recipe).__name__}, {optimizers}, {short(recipe.loss)}",
    }


def round_row(result: RoundResult) -> dict[str, Any]:
    # Without examples, TFF's loss of 0 would look like success.
    scored = result.metrics["num_examples"]
    train = {name: value for name, value in result.metrics.items() if scored or "num_" in name}
    return {
        "round": result.state.round - 1,
        "client_learning_rate": result.client_learning_rate,
        "server_learning_rate": result.server_learning_rate,
        **{f"train_{name}": value for name, value in train.items()},
        **result.measurements,
        "dropped": list(result.dropped),
        "empty": list(result.empty),
        "rejected": result.rejected,
    }


class RoundTable:
    """Prints nothing when `as_json`; the progress bar goes to a terminal's standard error."""

    def __init__(self, facts: Mapping[str, str], columns: Columns, as_json: bool) -> None:
        self.columns, self.console, self.as_json = columns, console(), as_json
        self.console.quiet = as_json
        for name, fact in facts.items():
            self.console.print(f"{name:<7}{fact}")
        headings = "  ".join(f"{heading:>7}" for heading, _ in columns.values())
        self.console.print("\n" + headings, style="bold", soft_wrap=True)

    def rounds(self, start: int, stop: int) -> Iterator[int]:
        # Lines and the bar share a console where they share a screen, so that they do not collide.
        shared = self.console.is_terminal and not self.as_json
        screen = self.console if shared else console(stderr=True)
        options: dict[str, Any] = {"transient": True, "disable": not screen.is_terminal}
        return iter(track(range(start, stop), "Rounds", console=screen, **options))

    def add(self, row: Mapping[str, Any], *, show: bool = True) -> None:
        """A round in which anything went wrong is shown in any case."""
        events = [f"{label} {listing(row[key])}" for key, label in _EVENTS.items() if row[key]]
        events += ["rejected: no finite update, so the weights stay"] * row["rejected"]
        events += row.get("differences", [])
        if show or events:
            cells = (
                ("-" if row.get(key) is None else format(row[key], style)).rjust(
                    max(len(heading), 7)
                )
                for key, (heading, style) in self.columns.items()
            )
            self.console.print("  ".join(cells), soft_wrap=True)
        for event in events:
            self.console.print(f"{'':9}{event}", style="yellow")


_EVENTS = {"dropped": "dropped, not finite: client", "empty": "no examples: client"}
