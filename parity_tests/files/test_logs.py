"""Logs, read back by other people's readers."""

import csv
import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest

import refimpl as ri

# TensorBoard's own reader comes with TensorFlow.
NAMES = ["log.csv", "log.jsonl", pytest.param("board", marks=pytest.mark.tff)]


def read(path):
    """(round, name, value) for everything in a log."""
    if path.is_dir():
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(path), purge_orphaned_data=False).Reload()
        tags = events.Tags()["scalars"]
        return sorted((each.step, tag, each.value) for tag in tags for each in events.Scalars(tag))
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))
    cells = ((int(row.pop("round")), row) for row in rows)
    return sorted((r, name, float(v)) for r, row in cells for name, v in row.items() if v != "")


def row(number):
    return {"loss": number / 4} | ({"test/accuracy, é": number / 8} if number % 3 == 2 else {})


def write(path, rounds, **options):
    with ri.open_log(path, **options) as log:
        for number in rounds:
            log.write(number, row(number))


def expected(count):
    return sorted((number, *item) for number in range(count) for item in row(number).items())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("checkpoint", [0, 1, 4, 6])
def test_a_resumed_log_neither_loses_nor_repeats(tmp_path, name, checkpoint):
    write(path := tmp_path / "runs" / name, range(6))
    assert read(path) == expected(6)
    write(path, range(checkpoint, 9), resume_from=checkpoint)
    assert read(path) == expected(9)
    assert bool(list(tmp_path.rglob("*superseded"))) == (checkpoint < 6)


@pytest.mark.parametrize("name", NAMES)
def test_a_killed_run_keeps_its_rows(tmp_path, name):
    program = (
        "import os, sys, refimpl; log = refimpl.open_log(sys.argv[1]); "
        "log.write(0, {'loss': 0}); log.write(1, {'loss': 0.25}); os.kill(os.getpid(), 9)"
    )
    ended = subprocess.run([sys.executable, "-c", program, tmp_path / name], check=False)
    assert ended.returncode == -signal.SIGKILL
    assert read(tmp_path / name) == expected(2)


@pytest.mark.parametrize("name", NAMES)
def test_a_row_torn_anywhere_is_written_again(tmp_path, name):
    def file_of(path):
        return next(path.iterdir()) if path.is_dir() else path

    write(path := tmp_path / name, range(12))
    whole = file_of(path).stat().st_size
    write(path, [12], resume_from=12)
    last = sum(f.stat().st_size for f in tmp_path.rglob("*") if f.is_file()) - whole
    for missing in range(1, min(last, 30) + 1, 2):
        write(path := tmp_path / str(missing) / name, range(13))
        file_of(path).write_bytes(file_of(path).read_bytes()[:-missing])
        write(path, [12, 13], resume_from=12)
        assert read(path) == expected(14)


@pytest.mark.parametrize("name", NAMES)
def test_an_existing_log_is_left_alone(tmp_path, name):
    write(path := tmp_path / name, range(3))
    with pytest.raises(ri.InputError, match="a new log"):
        ri.open_log(path)
    assert read(path) == expected(3)


@pytest.mark.parametrize("name", ["people.csv", "people.jsonl", "people.txt"])
def test_resuming_never_touches_a_file_that_is_no_log(tmp_path, name):
    (path := tmp_path / name).write_text("age,height\n3,4\n")
    with pytest.raises(ri.InputError, match=name):
        ri.open_log(path, resume_from=0)
    assert path.read_text() == "age,height\n3,4\n"


def test_a_csv_log_that_a_spreadsheet_saved_still_resumes(tmp_path):
    write(path := tmp_path / "log.csv", range(4))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").rstrip())
    write(path, [4], resume_from=4)
    assert read(path) == expected(5)


def test_spaces_and_empty_rows_add_no_columns(tmp_path):
    (path := tmp_path / "log.csv").write_text("round, loss\n0, 0.5\n,\n1, 0.25\n")
    ri.open_log(path, resume_from=2).write(2, {"loss": 0.125})
    assert path.read_text() == "round, loss\n0, 0.5\n1, 0.25\n2,0.125\n"


def test_values_keep_their_digits_and_names_stay_text(tmp_path):
    values = {"=1+1": 1 / 3, "n": np.int64(7), "rejected": True, "rate": None, "loss": math.nan}
    for name in ("log.csv", "log.jsonl"):
        ri.open_log(tmp_path / name).write(0, values)
    assert (tmp_path / "log.csv").read_text() == f"round,'=1+1,n,rejected,loss\n0,{1 / 3},7,1,nan\n"
    line = json.loads((tmp_path / "log.jsonl").read_text())
    assert line == {"round": 0, "=1+1": 1 / 3, "n": 7, "rejected": 1, "loss": None}


@pytest.mark.parametrize("values", [{"round": 1}, {"a\nb": 1}, {"a": "text"}, {"a": np.ones(2)}])
def test_what_is_not_a_named_number_is_refused(tmp_path, values):
    with pytest.raises(ri.InputError, match="the log"):
        ri.open_log(tmp_path / "log.csv").write(0, values)
