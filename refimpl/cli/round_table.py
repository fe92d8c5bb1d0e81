"""A run as it happens: what is being run, a line for each round, and a progress bar."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.progress import track

from refimpl.cli.output import console
from refimpl.data.federation import Federation
from refimpl.descriptions.aggregators import Mean
from refimpl.descriptions.recipes import Recipe
from refimpl.summaries import short
from refimpl.text import listing

Columns = Mapping[str, tuple[str, str]]  # a row's key -> (its heading, its format)
TRAINING_COLUMNS = {
    "round": ("round", "d"),
    "client_learning_rate": ("rate", ".4g"),
    "train_loss": ("train loss", ".4f"),
    "train_accuracy": ("train accuracy", ".1%"),
}


_EVENTS = {"dropped": "dropped, not finite: client", "empty": "no examples: client"}
_WIDTH = 7  # of a column, at least


def run_facts(recipe: Recipe, federation: Federation) -> dict[str, str]:
    model = recipe.model
    layers = listing([type(layer).__name__ for layer in model.layers], 9)
    optimizers = f"server {short(recipe.server_optimizer)}"
    if recipe.client_optimizer:
        optimizers = f"client {short(recipe.client_optimizer)}, {optimizers}"
    if recipe.aggregator != Mean():
        optimizers += f", {short(recipe.aggregator)}"
    return {
        "Data": " ".join([federation.description.rstrip(".") + ".", *federation.notes]),
        "Model": f"{layers}; {model.size:,} {model.dtype} weights",
        "Recipe": f"{type(recipe).__name__}, {optimizers}, {short(recipe.loss)}",
    }


class RoundTable:
    """Prints nothing when `as_json`; the progress bar goes to a terminal's standard error."""

    def __init__(self, facts: Mapping[str, str], columns: Columns, as_json: bool) -> None:
        self.facts = facts
        self.columns = columns
        self.console = console()
        self.console.quiet = as_json
        self._begun = False

    def rounds(self, start: int, stop: int, title: str = "Rounds") -> Iterator[int]:
        """The rounds, under a progress bar. The first call prints the table's head."""
        if not self._begun:
            self._begun = True
            for name, fact in self.facts.items():
                self.console.print(f"{name:<7}{fact}")
            headings = "  ".join(heading.rjust(_WIDTH) for heading, _ in self.columns.values())
            self.console.print("\n" + headings, style="bold", soft_wrap=True)
        # Lines and the bar share a console where they share a screen, so that they do not collide.
        shared = self.console.is_terminal and not self.console.quiet
        screen = self.console if shared else console(stderr=True)
        hidden = not screen.is_terminal
        return iter(
            track(range(start, stop), title, console=screen, transient=True, disable=hidden)
        )

    def add(self, row: Mapping[str, Any], show: bool = True) -> None:
        """A round in which anything went wrong is shown in any case."""
        events = [f"{label} {listing(row[key])}" for key, label in _EVENTS.items() if row[key]]
        if row["rejected"]:
            events.append("rejected: no finite update, so the weights stay")
        events += row.get("differences", [])
        if show or events:
            cells = [_cell(row.get(key), *column) for key, column in self.columns.items()]
            self.console.print("  ".join(cells), soft_wrap=True)
        for event in events:
            self.console.print(f"{'':9}{event}", style="yellow")


def _cell(value: object, heading: str, style: str) -> str:
    text = "-" if value is None else format(value, style)
    return text.rjust(max(len(heading), _WIDTH))
