"""Every name, argument, field and option that 0.1.0 showed is still there."""

import inspect
import pkgutil
from importlib.metadata import metadata

import click
import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.released import interface
from refimpl.cli.main import main


def resolve(path):
    first, rest = path.split(".", 1)
    package = {"ri": "refimpl", "tb": "tff_backend"}.get(first)
    return pkgutil.resolve_name(f"{package}:{rest}" if package else path)


def broken_promises(promised, function):
    """How the calls that the `promised` arguments allow would fail, or mean something else."""
    old = inspect.signature(eval(f"lambda {promised}: None", {"ri": ri})).parameters
    new = inspect.signature(function).parameters
    by_position = [each for each in new.values() if each.kind < each.KEYWORD_ONLY]
    unmatched = dict(new)
    for position, was in enumerate(old.values()):
        if was.kind == was.KEYWORD_ONLY:
            now = new.get(was.name)
        else:
            now = by_position[position] if position < len(by_position) else None
        is_named = was.kind in (was.POSITIONAL_OR_KEYWORD, was.KEYWORD_ONLY)
        if now is None or (is_named and (now.name != was.name or now.kind == now.POSITIONAL_ONLY)):
            yield f"{was.name} is gone or has moved"
            continue
        del unmatched[now.name]
        if was.default is not was.empty and now.default is now.empty:
            yield f"{was.name} has become required"
        elif was.default not in (was.empty, ..., now.default):
            yield f"{was.name} has another default"
    for now in unmatched.values():
        if now.default is now.empty and now.kind not in (now.VAR_POSITIONAL, now.VAR_KEYWORD):
            yield f"{now.name} is new and required"


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=pytest.mark.tff) if path.startswith("tb.") else path
        for path in interface.CALLS
    ],
)
def test_a_call_takes_the_same_arguments(path):
    assert list(broken_promises(interface.CALLS[path], resolve(path))) == []


@pytest.mark.parametrize(
    ("function", "is_broken"),
    [
        (lambda renamed, b=1, more=0, *, c=2, extra=0: None, False),
        (lambda a, renamed=1, *, c=2: None, True),
        (lambda a, more=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, b=1, *, c: None, True),
        (lambda a, b=1, *, c=2, extra: None, True),
    ],
)
def test_only_changes_that_break_a_caller_are_reported(function, is_broken):
    assert any(broken_promises("a, /, b=1, *, c=...", function)) == is_broken


@pytest.mark.parametrize("path", interface.OTHER_NAMES)
def test_a_name_is_there(path):
    assert resolve(path) is not None


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """One of each record, under the names that `interface.FIELDS` uses."""
    folder = tmp_path_factory.mktemp("records")
    examples = ri.load_digits()[:60]
    cohort = [examples[:15].batches(10), examples[15:].batches(10)]
    model = ri.Model([ri.Flatten(), ri.Dense(10, "softmax")], (8, 8, 1))
    recipe = ri.FedAvg(model, ri.SGD(0.1), weighting="uniform")
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize()
    result = backend.next(state, cohort)
    trace = ri.Trace(state.weights, ri.FedAvg(model, ri.SGD(0.1)))
    trace.add(cohort, result.state.weights)
    ri.save_checkpoint(folder / "run.npz", state, recipe)
    with pytest.raises(ValueError, match="expected") as refusal:
        ri.Dense(0)

    def wrong_probe(weights, x, y, training):
        return {"flatten": x.reshape(len(x), -1), "dense": np.full((len(x), 10), 0.1)}, None

    with ri.open_log(folder / "run.csv") as log:
        yield {
            "model": model,
            "recipe": recipe,
            "state": state,
            "result": result,
            "update": next(backend.client_updates(state, cohort)),
            "evaluation": backend.evaluate(state, cohort),
            "error": refusal.value,
            "examples": examples,
            "clients": ri.load_clients("digits"),
            "federation": resolve("refimpl.cli.data_options.DataOptions")().load(),
            "checkpoint": ri.load_checkpoint(folder / "run.npz"),
            "log": log,
            "check": ri.check(trace),
            "probed": ri.check(trace, ri.FedAvg(model, ri.Adam(0.1)), probe=wrong_probe),
            "diff": ri.diff(state.weights, [state.weights[0].T, state.weights[1]]),
            "doctor": ri.doctor(recipe, [ri.Examples(255 * examples.x, examples.y)]),
        }


@pytest.mark.parametrize("expression", interface.FIELDS)
def test_a_record_has_its_fields(records, expression):
    record = eval(expression, dict(records))
    fields = interface.FIELDS[expression].split()
    assert [field for field in fields if not hasattr(record, field)] == []


def options_of(name):
    command = main.get_command(click.Context(main), name)
    return {flag: each for each in command.params for flag in each.opts + each.secondary_opts}


@pytest.mark.parametrize("command", interface.OPTIONS)
def test_a_command_has_its_options(command):
    assert set(interface.OPTIONS[command].split()) <= set(options_of(command))


@pytest.mark.parametrize("line", interface.CHOICES)
def test_an_option_has_its_choices(line):
    command, flag = line.split()
    assert set(interface.CHOICES[line].split()) <= set(options_of(command)[flag].type.choices)


@pytest.mark.parametrize("flags", interface.TRAINING_FLAGS)
def test_train_takes_a_value(flags):
    result = CliRunner().invoke(main, f"train --rounds 1 --cohort-size 1 {flags}".split())
    assert result.exit_code == 0, result.output


def test_the_extras_are_there():
    extras = metadata("fedavg-refimpl").get_all("Provides-Extra")
    assert set(interface.EXTRAS.split()) <= set(extras)
