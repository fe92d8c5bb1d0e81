"""`refimpl parity` can fail. A faulty stand-in takes the place of `TffBackend`."""

import json
import sys
import types
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from refimpl.cli.main import main


def parity(monkeypatch, fault, *flags, start=1):
    """`fault(result)` edits each result from round `start` on."""

    class StandIn(ri.NumpyBackend):
        calls = 0

        def next(self, state, cohort):
            result = super().next(state, cohort)
            self.calls += 1
            return fault(result) if self.calls > start else result

    monkeypatch.setitem(sys.modules, "tff_backend", types.SimpleNamespace(TffBackend=StandIn))
    flags = ["parity", "--model", "softmax", "--rounds", "4", "--json", *flags]
    result = CliRunner().invoke(main, flags, catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def in_state(**changes):
    def fault(result):
        edited = {name: change(getattr(result.state, name)) for name, change in changes.items()}
        return replace(result, state=replace(result.state, **edited))

    return fault


def scale_slots(factor):
    return lambda o: replace(o, slots={k: v.map(lambda a: factor * a) for k, v in o.slots.items()})


def in_metrics(**changes):
    return lambda result: replace(result, metrics=result.metrics | changes)


# The fault, the flags under which it can show, and words from the finding.
FAULTS = {
    "momentum lost": (
        in_state(server_optimizer=scale_slots(0)),
        ["--server-optimizer", "momentum"],
        "server optimizer's accumulator",
    ),
    "slots off by 1%": (
        in_state(server_optimizer=scale_slots(1.01)),
        ["--server-optimizer", "adagrad"],
        "server optimizer's preconditioner",
    ),
    "step count lost": (
        in_state(server_optimizer=lambda o: replace(o, steps=0)),
        ["--server-optimizer", "adam"],
        "step count is 0, and should be 2",
    ),
    "base optimizer lost": (
        in_state(base_optimizer=scale_slots(0)),
        ["--algorithm", "mimelite", "--client-optimizer", "momentum"],
        "base optimizer's accumulator",
    ),
    "rate never decays": (in_state(round=lambda _: 0), [], "number is 0, and should be 2"),
    "estimate stuck": (
        in_state(estimates=lambda estimates: estimates | {"clipping": 1.0}),
        ["--aggregator", "robust"],
        "clipping estimate",
    ),
    "wrong rate": (lambda r: replace(r, client_learning_rate=0.1), [], "rate is 0.1, and should"),
    "made-up accuracy": (in_metrics(accuracy=0.99), [], "accuracy"),
    "made-up loss": (in_metrics(loss=0.5), [], "loss"),
    "wrong count": (in_metrics(num_examples=7), [], "num_examples is 7"),
    "weights shrink": (in_state(weights=lambda w: w.map(lambda a: a * 0.999)), [], "dense/"),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_any_part_of_the_state_is_found_in_its_round(name, dtype, monkeypatch):
    fault, flags, words = FAULTS[name]
    status, found = parity(monkeypatch, fault, *flags, "--dtype", dtype)
    assert (status, found["verdict"]) == (1, "mismatch")
    assert [row["verdict"] for row in found["rounds"][:2]] == ["match", "mismatch"]
    assert found["findings"][0].startswith("in round 1,") and words in found["findings"][0]

    status, found = parity(monkeypatch, lambda result: result, *flags, "--dtype", dtype)
    assert (status, found["verdict"]) == (0, "match")


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_gap_between_the_free_runs_is_always_shown(dtype, monkeypatch):
    fault, flags, _ = FAULTS["momentum lost"]
    _, found = parity(monkeypatch, fault, *flags, "--dtype", dtype)
    largest = max(row["free_gap"] for row in found["rounds"])
    assert largest > 0.01 and f"{largest:.1e} apart" in found["findings"][1]


def test_float64_runs_that_drift_apart_are_no_match_though_each_round_is(monkeypatch):
    def drift(weights):
        return ri.Weights({**dict(weights.items()), "dense/bias": weights["dense/bias"] + 6e-13})

    _, found = parity(monkeypatch, in_state(weights=drift), start=0)
    assert [row["verdict"] for row in found["rounds"]] == ["match", *["consistent"] * 3]
    assert np.isclose(found["rounds"][-1]["gap"], 24e-13, rtol=0.05, atol=0)
