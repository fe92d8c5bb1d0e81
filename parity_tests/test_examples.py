"""The stories' examples run on both backends, print the same, and learn the real writers."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refimpl as ri
from parity_tests.printed import agrees

EXAMPLES = Path(__file__).parents[1] / "examples"
NAMES = [f"story00{number}" for number in range(5)] + ["robust_rules", "batch_norm"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(name, *flags):
        (path,) = EXAMPLES.glob(f"{name}*.py")
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [str(path), *map(str, flags)])
        runpy.run_path(str(path), run_name="__main__")
        return re.sub("to plot: .*", "", capsys.readouterr().out)

    return run


@pytest.fixture
def on_writers(run, data_folder):
    return lambda name, *flags: run(name, "--data", data_folder / "femnist/writers.npz", *flags)


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.\d+", text)]


@pytest.mark.tff
@pytest.mark.parametrize("name", NAMES)
def test_both_backends_print_the_same(run, name):
    rounds = 12 if name == "story002" else 1  # until its rate has reached the floor
    ours, theirs = (run(name, "--rounds", rounds, "--backend", kind) for kind in ("numpy", "tff"))
    assert agrees(ours, theirs), f"NumPy printed\n{ours}\nand TFF\n{theirs}"
    assert len(numbers(ours)) >= 2


@pytest.mark.parametrize("fault", [{"before_use": False}, {"dtype": "float64"}, {"floor": 0.0}])
def test_a_backend_with_a_slightly_wrong_rate_prints_something_else(run, monkeypatch, fault):
    right = run("story002", "--rounds", 12)
    decay = ri.LinearDecay
    monkeypatch.setattr(ri, "LinearDecay", lambda *args, **given: decay(*args, **given | fault))
    assert not agrees(right, run("story002", "--rounds", 12))


def test_story_002_follows_the_float32_recurrence(run):
    rate, expected = np.float32(0.01), []
    for _ in range(15):
        rate = max(rate - np.float32(0.0005), np.float32(0.005))
        expected.append(f"{rate:.10f}")
    assert re.findall(r"rate ([\d.]+)", run("story002")) == expected


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("story000", "backend: same"),
        ("story001", "delta norm"),
        ("story002", "0.0094999997"),
        ("story003", "zero"),
        ("story004", "ensemble"),
    ],
)
def test_each_story_learns_the_real_writers(on_writers, name, says):
    output = on_writers(name)
    assert says in output
    assert numbers(output)[-1] > 0.3  # guessing scores 0.1


@pytest.mark.real_data
def test_robust_rules_withstand_a_client_that_ruins_the_mean(on_writers):
    mean, median, trimmed = numbers(on_writers("robust_rules"))
    assert min(median, trimmed) > 3 * mean


@pytest.mark.real_data
@pytest.mark.parametrize("backend", ["numpy", pytest.param("tff", marks=pytest.mark.tff)])
def test_an_exported_batch_norm_model_scores_as_in_training(on_writers, backend):
    frozen, averaged = map(numbers, on_writers("batch_norm", "--backend", backend).splitlines())
    assert averaged[1] > averaged[0] - 0.03 > 0.9
    assert frozen[2] > 3 * averaged[2]


@pytest.mark.real_data
@pytest.mark.usefixtures("data_folder")
def test_the_character_lstm_beats_the_unigram_model_on_chapters_it_never_saw(run, tmp_path):
    printed = subprocess.run(["bible", "-l0", "gen1:1-rev22:21"], capture_output=True, check=True)
    (path := tmp_path / "kjv.txt").write_bytes(printed.stdout)
    output = run("char_lstm", path, "--rounds", 20)
    unigram_accuracy, unigram_bits, *_, accuracy, bits = numbers(output)
    assert output.startswith("1,177 chapters")
    assert accuracy > 2 * unigram_accuracy > 0.3  # one character in six is a space
    assert bits < unigram_bits - 1
