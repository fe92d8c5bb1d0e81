"""No command writes over one of its inputs or outputs, or works before it finds that it cannot."""

import os
import re
import shutil
import stat
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import refimpl as ri
from refimpl.cli.main import main
from refimpl.files.atomic import replacing

TABLE = "a,b,y\n" + "".join(f"{i},{i % 7},{'pq'[i % 2]}\n" for i in range(60))
TRAIN = "train --rounds 1 --model softmax --label y"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ["q.csv", "far.csv", "sites/a.csv", "splits/train/a.csv", "splits/test/a.csv"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(TABLE)
    Path("sites/b.csv").symlink_to("../far.csv")
    Path("soft.html").symlink_to("q.csv")
    Path("hard.html").hardlink_to("q.csv")
    Path("site.html").hardlink_to("sites/a.csv")
    Path("here").symlink_to(".")
    Path("dangling.html").symlink_to("run.npz")
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    for name in ["train-images-idx3-ubyte", "train-labels-idx1-ubyte"]:
        Path(name).write_bytes(b"idx")
    model = ri.zoo.softmax((2,), 2)
    for name in ["net.keras", "w.npz"]:
        ri.save_model(name, model, ri.initial_weights(model))
    shutil.copy(Path(__file__).parent / "checking" / "format_1.trace", "run.trace")


def contents():
    paths = (Path(folder, name) for folder, inner, names in os.walk(".") for name in inner + names)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def refused(line):
    """The message of a command that must stop before it prints or writes anything."""
    before = contents()
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, ""), result.output
    assert contents() == before
    return result.stderr


@pytest.mark.parametrize("flag", ["--report", "--save", "--checkpoint", "--log"])
@pytest.mark.parametrize(
    ("data", "output"),
    [
        ("q.csv", "q.csv"),
        ("q.csv", "./sites/../q.csv"),
        ("q.csv", "here/q.csv"),
        ("~/q.csv", "q.csv"),
        ("q.csv", "soft.html"),
        ("q.csv", "hard.html"),
        ("soft.html", "q.csv"),
        ("sites", "sites"),
        ("sites", "sites/a.csv"),
        ("sites", "sites/new.csv"),
        ("sites", "site.html"),
        ("sites", "far.csv"),
        ("splits", "splits/test"),
        ("splits", "splits/test/a.csv"),
        ("splits", "splits/train/new.npz"),
        ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    ],
)
def test_an_output_is_never_the_data(flag, data, output):
    assert "a file of its own" in refused(f"{TRAIN} --data {data} {flag} {output}")


@pytest.mark.parametrize(
    "line",
    [
        f"{TRAIN} --data q.csv --test-data far.csv --report far.csv",
        f"{TRAIN} --data q.csv --weights w.npz --save ./w.npz",
        "train --model net.keras --save net.keras",
        "train --checkpoint run.npz --save run.npz",
        "train --checkpoint run.npz --report dangling.html",
        "train --checkpoint w.npz --resume --report here/w.npz",
        "train --log a.csv --log ./a.csv",
        "train --log out --report out",
        "train --log out/a.csv --report out",
        "train --log a.csv --report a.csv.superseded",
        "train --log out --checkpoint out/superseded",
        "parity --data q.csv --report hard.html",
        "parity --model net.keras --report net.keras",
        "check run.trace --report here/run.trace",
        "check run.trace --start-weights w.npz --report w.npz",
        "diff net.keras w.npz --repair here/w.npz",
        "diff w.npz w.npz --model net.keras --repair net.keras",
    ],
)
def test_every_command_keeps_its_files_apart(line):
    assert "a file of its own" in refused(line)


@pytest.mark.parametrize(
    "command",
    [
        "train --report",
        "train --save",
        "train --checkpoint",
        "parity --report",
        "check run.trace --report",
        "diff net.keras w.npz --repair",
    ],
)
@pytest.mark.parametrize(
    "path", ["none/x.npz", "q.csv/x.npz", "sites", "pipe", "loop", "x" * 250 + ".npz"]
)
def test_an_output_that_cannot_be_written_is_refused(command, path):
    assert "Choose another path" in refused(f"{command} {path}")


@pytest.mark.parametrize("path", ["q.csv/log.csv", "q.csv/runs/a", "pipe", "net.keras"])
def test_a_log_that_cannot_be_written_is_refused(path):
    assert "expected a f" in refused(f"train --checkpoint new.npz --log fine.csv --log {path}")


def test_a_read_only_file_is_refused(monkeypatch):
    Path("w.npz").chmod(0o444)
    # The superuser may write anything, so answer as the system does for the file's owner.
    monkeypatch.setattr(
        os, "access", lambda path, mode: bool(Path(path).stat().st_mode >> 6 & mode)
    )
    assert "read-only" in refused("train --save w.npz")


@pytest.mark.parametrize(
    "flags",
    [
        "--data sites --report sites/run.html --save sites/net.keras --log sites/runs",
        "--data q.csv --log out/tb --checkpoint out/run.npz --report out/tb/run.html",
        "--data q.csv --log softmax",
    ],
)
def test_outputs_that_harm_nothing_are_written(flags):
    result = CliRunner().invoke(main, f"{TRAIN} {flags}".split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert all(Path(path).exists() for path in flags.split()[1::2])


def test_every_parameter_that_names_a_file_has_a_path_type():
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            if parameter.type is click.STRING:
                assert parameter.metavar, f"{name} {parameter.name}"
                assert not re.search("FILE|PATH|SOURCE|FOLDER", parameter.metavar)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
@pytest.mark.parametrize("name", ["w.npz", "net.keras", "w.safetensors", "w.h5"])
def test_a_rewritten_file_keeps_its_mode(name, mode):
    Path(name).touch()
    Path(name).chmod(mode)
    model = ri.zoo.softmax((2,), 2)
    ri.save_model(name, model, ri.initial_weights(model))
    assert stat.S_IMODE(Path(name).stat().st_mode) == mode


def test_a_private_file_is_private_while_it_is_rewritten():
    Path("w.npz").chmod(0o600)
    with replacing("w.npz") as scratch:
        assert stat.S_IMODE(scratch.stat().st_mode) == 0o600
