import json

import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.diff.test_diff import ARRAYS, MODEL, NAMED, state_dict
from refimpl.cli.main import main


def run(line):
    return CliRunner().invoke(main, ["diff", *line.split()], catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    from safetensors.numpy import save_file

    monkeypatch.chdir(tmp_path)
    for name in ("net.keras", "net.h5", "net.weights.h5"):
        ri.save_model(name, MODEL, ARRAYS)
    np.savez("list.npz", *ARRAYS)
    np.savez("half.npz", *(array.astype("f2") for array in ARRAYS))
    save_file(NAMED, "net.safetensors")
    save_file(state_dict(), "torch.safetensors")


@pytest.mark.parametrize("other", ["net.h5", "net.weights.h5", "net.safetensors", "list.npz"])
@pytest.mark.parametrize("first", ["net.keras", "list.npz", "net.safetensors"])
def test_the_same_weights_are_the_same_in_any_format(first, other):
    result = run(f"{first} {other}")
    assert (result.exit_code, result.stdout[:4]) == (0, "SAME")


def test_a_swap_shows_in_a_format_that_keeps_no_order():
    from safetensors.numpy import save_file

    swap = {"dense_1/kernel": NAMED["dense_2/kernel"], "dense_2/kernel": NAMED["dense_1/kernel"]}
    save_file(NAMED | swap, "swapped.safetensors")
    assert ri.diff("list.npz", "swapped.safetensors").kinds == ["reordered"]


@pytest.mark.parametrize("target", ["fixed.npz", "fixed.keras --model net.keras"])
@pytest.mark.parametrize("first", ["net.keras", "list.npz"])
def test_a_repair_loads_as_the_expected_weights(first, target):
    result = run(f"{first} torch.safetensors --layouts keras keras --json --repair {target}")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert {c["kind"] for c in report["causes"]} == {"transposed", "flatten-order", "extra-arrays"}
    assert ri.load_weights(report["repaired_file"], MODEL) == ri.Weights(NAMED)


def test_nothing_is_written_when_values_are_lost(tmp_path):
    result = run("net.keras half.npz --repair fixed.npz")
    assert result.exit_code == 1 and "Did not write" in result.stderr
    assert not (tmp_path / "fixed.npz").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("net.keras absent.npz", "does not exist"),
        ("net.keras cut.npz", "cut.npz"),
        ("net.keras list.npz --repair list.npz", "a file of its own"),
        ("net.keras list.npz --repair out.keras", "need --model"),
        ("net.keras list.npz --model cnnn", "Check the spelling"),
        ("net.keras list.npz --model mlp", "the model's 6 arrays"),
    ],
)
def test_bad_input_exits_with_2(line, words, tmp_path):
    (tmp_path / "cut.npz").write_bytes((tmp_path / "list.npz").read_bytes()[:500])
    result = run(line)
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.real_data
def test_two_separately_trained_lenets_get_no_false_cause(data_folder):
    paths = [
        data_folder / f"keras/tensorspace_{name}.h5" for name in ("keras_seq_model", "weights")
    ]
    report = ri.diff(*paths)
    assert (report.verdict, report.causes) == ("different", ())
