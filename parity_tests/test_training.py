"""What a resumed run must share with the first, what its page shows, and runs that diverge."""

import csv
import json
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.data.samples import example, write_database
from parity_tests.released.resumed_runs import FOLDER, RUNS, write_data
from refimpl.cli.main import main
from refimpl.files.logs import Log

SMALL = "--model softmax --clients 4 --batch-size 100 --eval-every 1"
KEPT = "--checkpoint run.npz"
TABLE = "--client site --label name --ignore digit,ink --model softmax"
QUANTITY = "--data table.csv --client site --label ink --ignore name,digit"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(ri.load_digits())


def train(flags, status=0):
    result = CliRunner().invoke(main, ["train", *flags.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def page(name):
    return Path(name).read_text(encoding="utf-8")


def charts(name):
    return json.loads(re.search(r'<script id="charts"[^>]*>(.*?)</script>', page(name))[1])


def rounds_on(name):
    return charts(name)["loss"][0]["data"][0]["x"]


@pytest.mark.parametrize(("stop", "end"), [(1, 4), (4, 4), (10, 60)])
def test_the_page_of_a_resumed_run_is_that_of_one_that_never_stopped(stop, end):
    train(f"{SMALL} --rounds {end} --report whole.html")
    train(f"{SMALL} {KEPT} --rounds {stop} --report run.html")
    train(f"{SMALL} {KEPT} --rounds {end} --report run.html --resume")
    assert rounds_on("run.html") == list(range(end))
    assert page("run.html") == page("whole.html")


def test_a_run_that_began_without_a_report_has_its_whole_curves():
    train(f"{SMALL} --rounds 4 --report whole.html")
    train(f"{SMALL} {KEPT} --rounds 2")
    train(f"{SMALL} {KEPT} --rounds 4 --report run.html --resume")
    assert charts("run.html")["loss"] == charts("whole.html")["loss"]
    assert "only for rounds that were run with a report" in page("run.html")


@pytest.mark.parametrize("flags", ["--rounds 1", "--rounds 3"])
def test_a_checkpoint_without_a_history_gets_a_whole_page(flags):
    shutil.copy(FOLDER / "stateful.1.npz", "run.npz")
    train(f"{RUNS['stateful']} {flags} --report whole.html")
    train(f"{RUNS['stateful']} {flags} {KEPT} --resume --report run.html")
    assert charts("run.html") == charts("whole.html")
    assert float(re.search(r"gap from its weights was (\S+)\.<", page("run.html"))[1]) < 1e-12


@pytest.mark.parametrize(
    "owner", [(ri.NumpyBackend, "next"), (ri.NumpyBackend, "evaluate"), (Log, "write")]
)
def test_ctrl_c_in_any_part_of_a_round_loses_and_repeats_nothing(owner, monkeypatch):
    original, calls = getattr(*owner), []

    def interrupted(*arguments):
        calls.append(original(*arguments))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls[-1]

    flags = f"{SMALL} --rounds 5 --report run.html --log run.csv"
    monkeypatch.setattr(*owner, interrupted)
    checkpoint = re.search(r"--checkpoint \S+ --resume", train(flags, status=130).stderr)[0]
    assert rounds_on("run.html")[:2] == [0, 1]
    assert "stopped the run before round 2" in page("run.html")
    train(f"{flags} {checkpoint}")
    train(f"{SMALL} --rounds 5 --report whole.html --log whole.csv")
    assert (page("run.html"), page("run.csv")) == (page("whole.html"), page("whole.csv"))


def test_a_live_run_locks_its_checkpoint_and_a_killed_one_resumes_with_a_whole_page():
    flags = f"{SMALL} {KEPT} --log run.csv --report run.html"
    command = [sys.executable, "-m", "refimpl", "train", *flags.split(), "--rounds", "1000000"]
    Path("link.npz").symlink_to("run.npz")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not (Path("run.npz").exists() and ri.load_checkpoint("run.npz").state.round):
                assert process.poll() is None
                time.sleep(0.02)
            for again in ["--resume", "--resume --checkpoint link.npz", ""]:
                assert "another run is using" in train(f"{flags} {again}", status=2).stderr
        finally:
            process.send_signal(signal.SIGKILL)

    end = ri.load_checkpoint("run.npz").state.round + 2
    train(f"{flags} --resume --rounds {end}")
    with Path("run.csv").open() as lines:
        logged = [int(row["round"]) for row in csv.DictReader(lines)]
    assert rounds_on("run.html") == logged == list(range(end))


def test_a_rewritten_checkpoint_log_and_page_keep_their_modes():
    flags, names = (
        f"{SMALL} {KEPT} --log run.csv --report run.html",
        ["run.npz", "run.csv", "run.html"],
    )
    train(f"{flags} --rounds 1")
    for name in names:
        Path(name).chmod(0o640)
    train(f"{flags} --rounds 2 --resume")
    assert {stat.S_IMODE(Path(name).stat().st_mode) for name in names} == {0o640}


def test_the_same_data_resumes_under_any_path_and_however_it_was_saved():
    train(f"--data table.csv {TABLE} {KEPT} --rounds 1")
    train(f"--data ./table.csv {TABLE} {KEPT} --rounds 2 --resume")
    Path("moved.csv").write_bytes(
        b"\xef\xbb\xbf" + Path("table.csv").read_bytes().replace(b"\n", b"\r\n")
    )
    train(f"--data moved.csv {TABLE} {KEPT} --rounds 3 --resume")
    train(f"--data table.csv {TABLE} --checkpoint whole.npz --rounds 3")
    assert ri.load_checkpoint("run.npz").state == ri.load_checkpoint("whole.npz").state


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[:61],
        lambda rows: [[site, b, a, *rest] for site, a, b, *rest in rows],
        lambda rows: [*rows[:-1], [rows[-1][0], "7", *rows[-1][2:]]],
        lambda rows: [[site.replace("w3", "w4"), *rest] for site, *rest in rows],
    ],
    ids=["half the rows", "swapped columns", "one cell", "another client"],
)
@pytest.mark.parametrize("changed", ["table.csv", "test.csv"])
def test_other_data_under_the_same_path_is_refused(change, changed):
    shutil.copy("table.csv", "test.csv")
    flags = f"--data table.csv --test-data test.csv {TABLE} {KEPT} --log run.csv"
    train(f"{flags} --rounds 1")
    rows = change([line.split(",") for line in page(changed).splitlines()])
    if changed == "test.csv":  # its columns are found by name, so only their values count
        rows[0] = page("table.csv").splitlines()[0].split(",")
    Path(changed).write_text("".join(",".join(row) + "\n" for row in rows))
    before = Path("run.npz").read_bytes(), page("run.csv")
    assert "data that the run began with" in train(f"{flags} --resume", status=2).stderr
    assert (Path("run.npz").read_bytes(), page("run.csv")) == before


def test_a_checkpoint_that_does_not_name_its_data_is_refused():
    train(f"{SMALL} {KEPT} --rounds 1")
    saved = ri.load_checkpoint("run.npz")
    ri.save_checkpoint("run.npz", saved.state, saved.recipe, {"batch_size": 100})
    assert "data = 'digits'" in train(f"{SMALL} {KEPT} --resume", status=2).stderr


def test_a_database_is_compared_by_content_too():
    rows = [("train", f"c{row % 2}", example([row / 20] * 784, row % 3)) for row in range(20)]
    write_database("one.sqlite", rows)
    shutil.copy("one.sqlite", "copy.sqlite")
    flags = f"--model softmax --client-rate 0.001 {KEPT}"
    train(f"--data one.sqlite {flags} --rounds 1")
    train(f"--data copy.sqlite {flags} --rounds 2 --resume")
    write_database("other.sqlite", rows[:-1])
    Path("other.sqlite").replace("copy.sqlite")
    assert "other data" in train(f"--data copy.sqlite {flags} --resume", status=2).stderr


def test_a_checkpoint_without_digests_compares_where_the_data_is_and_then_gains_them():
    shutil.copy(FOLDER / "classes.1.npz", "run.npz")
    shutil.copy("table.csv", "copy.csv")
    flags = f"{TABLE} {KEPT} --resume --rounds 2"
    assert "data = 'copy.csv'" in train(f"--data copy.csv {flags}", status=2).stderr
    train(f"--data ./table.csv {flags}")
    train(f"--data copy.csv {flags}")


@pytest.mark.parametrize(
    ("flags", "symptom", "option"),
    [
        ("--client-rate 2", "no better than chance", "--client-rate"),
        ("--model mlp --client-rate 5", "its loss", "--client-rate"),
        ("--model mlp --client-rate 100 --holdout 0", "its loss", "--client-rate"),
        ("--model softmax --client-rate 1e30", "its loss went from 2.3 to", "--client-rate"),
        ("--model mlp --client-rate 1e30", "every round was rejected", "--client-rate"),
        ("--model mlp --client-rate piecewise:[1],[0.1,1e30]", "from round 2", "--client-rate"),
        ("--model mlp --client-optimizer adam --client-rate 1", "its loss", "--client-rate"),
        ("--model mlp --server-rate 50", "its loss", "--server-rate"),
        ("--model mlp --server-optimizer adam --server-rate 1", "its loss", "--server-rate"),
        ("--model mlp --algorithm fedsgd --server-rate 100", "its loss", "--server-rate"),
        (f"{QUANTITY} --model softmax --client-rate 2", "its loss went from", "--client-rate"),
    ],
)
def test_a_run_that_diverges_says_so_and_its_advice_works(flags, symptom, option):
    result = train(f"{flags} --rounds 4 --json --report run.html", status=1)
    message = json.loads(result.stdout)["divergence"]
    assert symptom in message
    assert message in result.stderr
    assert "The run diverged" in page("run.html")
    advice = re.search(r"try (\S+) (\S+) or less", message)
    assert advice[1] == option
    rows = json.loads(train(f"{flags} --rounds 4 --json {option} {advice[2]}").stdout)["rounds"]
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]


def test_unscaled_inputs_are_named_as_the_cause():
    assert "(--scale)" in train(f"{QUANTITY} --no-scale", status=1).stderr
    train(QUANTITY)


def test_a_run_that_diverged_before_it_was_resumed_still_says_so():
    flags = f"--model mlp --client-rate 5 {KEPT} --rounds 3"
    assert train(flags, status=1).stderr == train(f"{flags} --resume", status=1).stderr


@pytest.mark.parametrize(
    "flags",
    [
        "--client-rate 0",
        "--model softmax --client-rate 0",
        "--model mlp --client-rate 1e-6 --holdout 0",
        "--partition shards --cohort-size 1",
        "--model mlp --partition dirichlet --alpha 0.05 --cohort-size 2",
        "--model softmax --client-rate 5",
        f"{QUANTITY} --client-rate 1e-6",
    ],
)
def test_a_run_that_is_slow_or_noisy_has_not_diverged(flags):
    assert json.loads(train(f"{flags} --rounds 5 --json").stdout)["divergence"] is None


@pytest.fixture
def several_labels(data):
    """Rows of 6 tokens that count, of which the last is padding; and rows of 4 tags."""
    rng = np.random.default_rng(0)
    counting = 1 + (rng.integers(7, size=(40, 1)) + np.arange(7)) % 7
    counting[:, -1] = 0
    np.savez("tokens.npz", x=counting[:, :-1], y=counting[:, 1:])
    words = rng.normal(size=(400, 6))
    np.savez("tags.npz", x=words, y=words[:, :4] > 0.5)
    ri.save_model("lstm.json", ri.zoo.shakespeare_lstm((None,), 8, units=8))


SEQUENCES = "--data tokens.npz --model lstm.json --clients 2"
TAGS = "--data tags.npz --model stackoverflow_tags --clients 2"


@pytest.mark.parametrize(
    ("flags", "classes"), [(SEQUENCES, range(1, 8)), (TAGS, range(4))], ids=["sequences", "tags"]
)
def test_several_labels_an_example_resume_and_are_reported(several_labels, flags, classes):
    whole = json.loads(train(f"{flags} --rounds 3 --json").stdout)["rounds"]
    train(f"{flags} {KEPT} --rounds 2")
    rest = train(f"{flags} {KEPT} --rounds 3 --resume --report run.html --json")
    assert json.loads(rest.stdout)["rounds"] == whole[2:]
    assert charts("run.html")["labels"][0]["layout"]["xaxis"]["ticktext"] == [*map(str, classes)]


def test_the_log_counts_tokens_without_padding(several_labels):
    train(f"{SEQUENCES} --rounds 1 --log run.csv")
    (row,) = csv.DictReader(page("run.csv").splitlines())
    for part in ("train", "test"):
        assert float(row[f"{part}_num_tokens"]) == 5 * float(row[f"{part}_num_examples"]) > 0


@pytest.mark.parametrize(
    ("source", "model"),
    [
        ("--data tokens.npz", "--model lstm.json"),
        ("--data tags.npz", "--model stackoverflow_tags"),
        ("--holdout 0.9", "--model emnist_autoencoder"),
    ],
)
def test_a_saved_model_remembers_what_its_labels_are(several_labels, source, model):
    flags = f"{source} --clients 2 --rounds 1 --json"
    before = json.loads(train(f"{flags} {model} --save net.safetensors").stdout)
    after = json.loads(train(f"{flags} --model net.safetensors --server-rate 0").stdout)
    assert after["rounds"][0]["test_loss"] == before["rounds"][0]["test_loss"]


@pytest.mark.parametrize("flags", [SEQUENCES, TAGS, f"{TAGS} --batch-size 0"])
def test_a_slow_run_on_several_labels_has_not_diverged_and_a_wild_one_has(several_labels, flags):
    train(f"{flags} --rounds 2 --client-rate 1e-6")
    assert "The run diverged" in train(f"{flags} --rounds 2 --client-rate 1e5", status=1).stderr
