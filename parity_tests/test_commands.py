"""`refimpl train` and `refimpl parity`, as a user runs them."""

import csv
import json
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.data.samples import snippet, write_database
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


@pytest.fixture
def tasks(in_empty_folder):
    """Small data for each type of label, and models from files."""
    rng = np.random.default_rng(0)
    counting = 1 + (rng.integers(7, size=(60, 1)) + np.arange(7)) % 7
    counting[::2, -2:] = 0
    np.savez("tokens.npz", x=counting[:, :-1], y=counting[:, 1:])
    words = rng.normal(size=(200, 6))
    np.savez("tags.npz", x=words, y=words[:, :4] > 0.5)
    steps = rng.normal(size=(60, 5, 2))
    np.savez("steps.npz", x=steps, y=steps.argmax(axis=2), total=steps.sum(axis=2))
    np.savez("images.npz", x=rng.integers(150, size=(6, 8, 8, 3), dtype="u1"), y=np.arange(6))
    rows = [(split, who, snippet(b"Words, words.")) for split in ("train", "test") for who in "ab"]
    write_database("plays.sqlite", rows)

    each_step = ri.LSTM(8, return_sequences=True)
    inputs = [ri.Input((3,), name="left"), ri.Input((3,), name="right")]
    models = {
        "open": ri.Model([ri.Embedding(8, 8, mask_zero=True), each_step, ri.Dense(8)], (None,)),
        "last": ri.Model([ri.Embedding(8, 8), ri.LSTM(8), ri.Dense(8)], (None,)),
        "tagger": ri.Model([each_step, ri.Dense(2, "softmax")], (None, 2)),
        "meter": ri.Model([each_step, ri.Dense(1)], (None, 2)),
        "sigmoid": ri.Model([ri.Dense(4, "sigmoid")], (6,)),
        "linear": ri.Model([ri.Dense(4)], (6,)),
        "choice": ri.Model([ri.Dense(4, "softmax")], (6,)),
        "narrow": ri.Model([ri.Dense(3, "sigmoid")], (6,)),
        "pair": ri.Model([*inputs, ri.Add(inputs=["left", "right"]), ri.Dense(2)]),
    }
    for name, model in models.items():
        ri.save_model(f"{name}.json", model)


TOKENS = "SparseCategoricalCrossentropy(from_logits=True, masked_tokens=(0,))"
TAGS = "BinaryCrossentropy(reduction='sum')"


@pytest.mark.parametrize(
    ("flags", "model", "loss"),
    [
        ("--model emnist_cnn --holdout 0.9", "1,199,882", "SparseCategoricalCrossentropy()"),
        ("--model emnist_autoencoder --holdout 0.9", "2,837,314", "MeanSquaredError()"),
        ("--data plays.sqlite", "820,522", TOKENS),
        ("--data tokens.npz --model stackoverflow_lstm", "Embedding, LSTM, Dense, Dense;", TOKENS),
        ("--data tokens.npz --model open.json --partition dirichlet", "LSTM", TOKENS),
        ("--data tags.npz --model stackoverflow_tags --partition shards", "Dense; 28 ", TAGS),
        ("--data tags.npz --client-rate 0.01", "Dense, Dense, Dense;", TAGS),
        ("--data tags.npz --model sigmoid.json", "Dense; 28 ", TAGS),
        ("--data tags.npz --model linear.json", "Dense; 28 ", "MeanSquaredError()"),
        ("--data steps.npz --model tagger.json", "LSTM", "SparseCategoricalCrossentropy()"),
        ("--data steps.npz --model meter.json --label total", "LSTM", "MeanSquaredError()"),
    ],
)
def test_each_task_has_its_model_and_its_loss_and_lowers_it(tasks, flags, model, loss):
    result = refimpl("train", *flags.split(), "--clients", 2, "--rounds", 2, "--json")
    assert model in result["run"]["Model"]
    assert result["run"]["Recipe"].endswith(loss)
    first, second = result["rounds"]
    assert second["test_loss"] < first["test_loss"]


def test_the_resnet_takes_images_of_any_size(tasks):
    flags = "--data images.npz --model cifar_resnet18 --clients 1 --rounds 1 --client-rate 1e-4"
    result = refimpl("train", *flags.split(), "--json")
    assert "GroupNormalization" in result["run"]["Model"]
    assert result["rounds"][0]["train_num_examples"] > 0


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--model shakespeare_lstm", "a class number for each step"),
        ("--model stackoverflow_tags", "a 0 or 1 for each tag"),
        ("--model emnist_autoencoder --label-type class", "expected inputs"),
        ("--data plays.sqlite --model mlp", "an output for each of 80 steps"),
        ("--data plays.sqlite --model open.json", "whole numbers from 0 to 7, got 88"),
        ("--data plays.sqlite --model emnist_autoencoder", "inputs from 0 to 1"),
        ("--data tokens.npz --model last.json", "return_sequences=True"),
        ("--data tokens.npz --model tagger.json", "input shape (None, 2), got (6,)"),
        ("--data steps.npz --model shakespeare_lstm", "a row of token numbers"),
        ("--data tags.npz --model choice.json", "a sigmoid or logits at the end"),
        ("--data tags.npz --model narrow.json", "an output for each of 4 tags"),
        ("--data tags.npz --model linear.json --label-type inputs", "the inputs' shape (6,)"),
        ("--data tags.npz --model pair.json", "one input, got 2 (left, right)"),
    ],
)
def test_data_that_does_not_fit_the_model_is_refused(tasks, flags, says):
    assert says in refimpl("train", *flags.split(), status=2)


@pytest.mark.parametrize(
    "flags",
    [
        "--data tokens.npz --model open.json",
        "--data tags.npz --model stackoverflow_tags",
        "--data plays.sqlite",
        "--model emnist_autoencoder --holdout 0.9",
    ],
)
def test_doctor_finds_no_fault_in_a_sound_task(tasks, flags):
    assert refimpl("doctor", *flags.split(), "--clients", 2, "--json")["verdict"] != "faulty"


@pytest.mark.tff
@pytest.mark.parametrize("flags", ["tokens.npz --model open.json", "tags.npz --model sigmoid.json"])
def test_tff_agrees_on_several_labels_an_example(tasks, flags):
    result = refimpl("parity", "--data", *flags.split(), "--clients", 2, "--rounds", 1, "--json")
    assert result["verdict"] == "match"
