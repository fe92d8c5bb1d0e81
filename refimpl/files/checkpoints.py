"""A run's whole state in one file, from which either backend continues bit for bit."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from refimpl.backend import OptimizerState, State
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.errors import InputError, check_count
from refimpl.files.archive import Archive, read_archive, write_archive
from refimpl.files.descriptions import differences, from_json, to_json
from refimpl.files.reading import FilePath, naming, reporting_damage
from refimpl.weight_checks import check_state
from refimpl.weights import Array, Weights

VERSION = 1
_OPTIMIZERS = ("server_optimizer", "base_optimizer")
_DIFFERENCES_SHOWN = 6


@dataclass(frozen=True)
class Checkpoint:
    state: State
    recipe: Recipe
    settings: dict[str, Any]


def save_checkpoint(
    path: FilePath, state: State, recipe: Recipe, settings: Mapping[str, Any] | None = None
) -> None:
    """Replaces `path` in one step. `settings` is whatever else decides the run, as plain JSON."""
    state = check_state(check_recipe(recipe), state)
    header: dict[str, Any] = {
        "recipe": to_json(recipe),
        "settings": _plain(settings or {}),
        "round": check_count("state.round", state.round, 0),
        "estimates": {name: float(value) for name, value in state.estimates.items()},
    }
    for name in _OPTIMIZERS:
        optimizer = getattr(state, name)
        header[name] = {"steps": int(optimizer.steps), "slots": list(optimizer.slots)}
    write_archive(path, "checkpoint", VERSION, header, _arrays(state))


def load_checkpoint(
    path: FilePath, recipe: Recipe | None = None, settings: Mapping[str, Any] | None = None
) -> Checkpoint:
    """What was saved. A `recipe` or `settings`, if given, must be those of the saved run.

    A Python function in a recipe is saved by name alone, so pass such a recipe in again.
    """
    archive = read_archive(path, "checkpoint", VERSION)
    with naming(path), reporting_damage(path, "a whole checkpoint"):
        saved_recipe = check_recipe(from_json(archive.header["recipe"], "recipe"))
        saved_settings = dict(archive.header["settings"])
        state = check_state(saved_recipe, _state(archive))
    changes: list[tuple[str, str, str]] = []
    if recipe is not None:
        changes += differences(to_json(saved_recipe), to_json(check_recipe(recipe)), "recipe")
    if settings is not None:
        changes += differences(saved_settings, _plain(settings))
    if changes:
        raise _another_run(path, changes)
    return Checkpoint(state, recipe or saved_recipe, saved_settings)


def _plain(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as they come back from a file: tuples are lists, and keys are text."""
    try:
        return json.loads(json.dumps(dict(settings)))
    except (TypeError, ValueError) as error:
        hint = "Use a dict of text, Python numbers, lists and dicts."
        raise InputError("settings", "plain JSON", f"something else ({error})", hint) from error


def _arrays(state: State) -> Iterator[tuple[str, Array]]:
    folders = {"weights": state.weights}
    for name in _OPTIMIZERS:
        folders |= {f"{name}/{slot}": held for slot, held in getattr(state, name).slots.items()}
    for folder, weights in folders.items():
        yield from ((f"{folder}/{name}", array) for name, array in weights.items())


def _state(archive: Archive) -> State:
    def weights_in(folder: str) -> Weights:
        inside = (item for item in archive.arrays.items() if item[0].startswith(folder))
        return Weights((name.removeprefix(folder), array) for name, array in inside)

    header = archive.header
    optimizers = {
        name: OptimizerState(
            check_count(f"{name}.steps", header[name]["steps"], 0),
            {slot: weights_in(f"{name}/{slot}/") for slot in header[name]["slots"]},
        )
        for name in _OPTIMIZERS
    }
    return State(
        weights_in("weights/"),
        check_count("round", header["round"], 0),
        estimates={name: float(value) for name, value in header["estimates"].items()},
        **optimizers,
    )


def _another_run(path: FilePath, changes: list[tuple[str, str, str]]) -> InputError:
    shown, more = changes[:_DIFFERENCES_SHOWN], len(changes) - _DIFFERENCES_SHOWN
    saved = ", ".join(f"{where} = {old}" for where, old, _ in shown)
    given = ", ".join(f"{where} = {new}" for where, _, new in shown)
    return InputError(
        str(path),
        f"the run that it saved, with {saved}",
        given + (f", and {more} more differences" if more > 0 else ""),
        "Resume with the saved values, or start a new run from this file's weights.",
    )
