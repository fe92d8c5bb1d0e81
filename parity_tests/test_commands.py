"""`refimpl train` and `refimpl parity`, as a user runs them."""

import csv
import json
import random
import signal
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

import refimpl as ri
from refimpl.cli.main import main

SMALL = ["--model", "softmax", "--clients", "4", "--batch-size", "100"]
STATEFUL = [*SMALL, "--cohort-size", "2", "--server-optimizer", "adam", "--aggregator", "robust"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refimpl(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.output


@pytest.mark.parametrize("command", ["parity", "train", "check", "diff", "doctor", "explain"])
def test_help_has_an_example_and_json(command):
    text = refimpl(command, "--help")
    assert "--json" in text
    assert f"  refimpl {command}" in text.partition("Example")[2]


def test_train_learns_the_digits_and_saves_what_it_learned():
    last = refimpl("train", "--rounds", 12, "--save", "net.keras", "--json")["rounds"][-1]
    assert last["test_accuracy"] > 0.85
    digits = ri.load_digits()
    guesses = ri.predict(*ri.load_model("net.keras"), digits.x).argmax(axis=1)
    assert (guesses == digits.y).mean() > 0.85


@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        ("0.3", [0.3, 0.3, 0.3]),
        ("linear:0.3,0.1,0.15", [0.3, 0.2, 0.15]),
        ("exponential:0.4,1,0.5", [0.4, 0.2, 0.1]),
        ("inverse-time:0.6,1,1", [0.6, 0.3, 0.2]),
        ("cosine:0.4,2", [0.4, 0.2, 0]),
        ("piecewise:[1],[0.2,0.1]", [0.2, 0.2, 0.1]),
    ],
)
def test_rates(rate, expected):
    rows = refimpl("train", *SMALL, "--rounds", 3, "--client-rate", rate, "--json")["rounds"]
    assert [row["client_learning_rate"] for row in rows] == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ["fedprox", "fedsgd", "mimelite"])
def test_each_algorithm_lowers_the_loss(algorithm):
    rows = refimpl("train", *SMALL, "--rounds", 3, "--algorithm", algorithm, "--json")["rounds"]
    assert rows[2]["test_loss"] < rows[0]["test_loss"]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--client-rate", "-1"], "at least 0"),
        (["--client-rate", "nan"], "finite"),
        (["--client-rate", "fast"], "exponential:"),
        (["--client-rate", "cosine:1"], "cosine:FIRST,ROUNDS"),
        (["--model", "resnet"], "story000"),
        (["--cohort-size", "11"], "at most 10"),
        (["--algorithm", "fedsgd", "--client-rate", "1"], "no --client-rate"),
        (["--proximal-strength", "1"], "change --algorithm"),
        (["--resume"], "--checkpoint"),
        (["--report", "nowhere/run.html"], "folder"),
    ],
)
def test_bad_input_exits_with_2(flags, says):
    assert says in refimpl("train", *flags, status=2)


def test_dropped_clients_and_rejected_rounds_are_printed():
    output = refimpl("train", "--model", "mlp", "--rounds", 1, "--client-rate", "1e30", status=1)
    assert "dropped, not finite: client 0" in output
    assert "rejected" in output


def test_a_checkpoint_is_neither_overwritten_nor_resumed_with_other_settings():
    run = ["train", *SMALL, "--rounds", 1, "--checkpoint", "run.npz"]
    refimpl(*run)
    assert "--resume" in refimpl(*run, status=2)
    assert "0.25" in refimpl(*run, "--resume", "--client-rate", 0.25, status=2)
    assert "epochs" in refimpl(*run, "--resume", "--epochs", 2, status=2)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_run_stopped_at_a_random_moment_resumes_bit_for_bit(ending, tmp_path):
    kept = ["--eval-every", "1000", "--log", "log.csv"]
    kept += ["--checkpoint", "run.npz"] * (ending == signal.SIGKILL)  # Ctrl-C saves unasked
    command = [sys.executable, "-m", "refimpl", "train", *STATEFUL, *kept, "--rounds", "100000"]
    log = tmp_path / "log.csv"

    def handle_interrupts():  # a shell that starts the tests in the background turns them off
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, preexec_fn=handle_interrupts) as process:
        while process.poll() is None and not (log.exists() and log.stat().st_size > 5000):
            time.sleep(0.01)
        time.sleep(random.uniform(0, 0.2))
        process.send_signal(ending)
    assert process.returncode == (130 if ending == signal.SIGINT else -ending)

    (checkpoint,) = tmp_path.glob("[!.]*.npz")
    rounds = ri.load_checkpoint(checkpoint).state.round + 5
    refimpl("train", *STATEFUL, *kept, "--rounds", rounds, "--checkpoint", checkpoint, "--resume")
    refimpl("train", *STATEFUL, "--rounds", rounds, "--checkpoint", "whole.npz")
    assert ri.load_checkpoint(checkpoint).state == ri.load_checkpoint("whole.npz").state
    with log.open() as lines:
        assert [int(row["round"]) for row in csv.DictReader(lines)] == list(range(rounds))


@pytest.mark.tff
def test_a_checkpoint_moves_between_the_backends():
    run = ["train", *STATEFUL, "--dtype", "float64"]
    for rounds, backend, resume in [
        (1, "numpy", []),
        (2, "tff", ["--resume"]),
        (3, "numpy", ["--resume"]),
    ]:
        refimpl(
            *run, "--rounds", rounds, "--backend", backend, "--checkpoint", "mixed.npz", *resume
        )
    refimpl(*run, "--rounds", 3, "--checkpoint", "plain.npz")
    mixed, plain = (ri.load_checkpoint(name).state for name in ("mixed.npz", "plain.npz"))
    assert ri.diff(plain.weights, mixed.weights).verdict in ("same", "rounding")


@pytest.mark.tff
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_parity_matches(dtype, tmp_path):
    found = refimpl("parity", "--rounds", 3, "--dtype", dtype, "--report", "run.html", "--json")
    assert found["verdict"] == "match"
    assert [row["tff_client_learning_rate"] for row in found["rounds"]] == pytest.approx(
        [0.1, 0.095, 0.09025]
    )
    assert all(0 < row["gap"] <= row["allowance"] < 1e-4 for row in found["rounds"])
    assert "NumPy against TFF" in (tmp_path / "run.html").read_text()


@pytest.mark.tff
def test_parity_fails_when_the_engine_is_wrong(monkeypatch):
    monkeypatch.setattr("refimpl.engine.fedavg.Round.weight_of", lambda *_: 1.0)
    assert "MISMATCH" in refimpl("parity", *SMALL, "--rounds", 1, status=1)
