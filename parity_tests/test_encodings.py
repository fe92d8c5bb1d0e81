"""Every command and help page prints to an output that cannot encode its symbols."""

import json
import os
import subprocess
import sys
from pathlib import Path

import click
import pytest

import refimpl as ri
from refimpl.cli.main import main

ROOT = Path(__file__).parents[1]
COMMANDS = main.list_commands(click.Context(main))
TRACE = ROOT / "parity_tests" / "checking" / "format_1.trace"
DATA = "--data 表.csv --client site --label y --model softmax"
# Each line with its exit status. They share a process, to save start-ups.
LINES = {
    "--help": 0,
    **{f"{command} --help": 0 for command in COMMANDS},
    "explain": 0,
    "explain --bad-client missing": 0,
    "explain --json": 0,
    "lessons 課": 0,
    f"train {DATA} --rounds 2": 0,
    "train --model story002 --rounds 1": 0,
    "train --data 無.csv": 2,
    f"doctor {DATA} --client-rate 1e38": 1,
    f"check {TRACE}": 1,
    "diff é.npz 重.npz": 1,
    "convert é.npz 換.npz --to pytorch --layout keras": 0,
    "outputs 無.keras 無.npz": 2,
}
RUN_LINES = """
import json, sys
from refimpl.cli.main import main
for line, status in json.loads(sys.argv[1]).items():
    try:
        main(line.split(), "refimpl")
    except SystemExit as end:
        assert end.code == status, (line, end.code)
"""

pytestmark = pytest.mark.parametrize("encoding", ["cp1252", "ascii"])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{'東西'[i % 2]},{i},{i % 3},{'αβ'[i > 20]}\n" for i in range(40)]
    Path("表.csv").write_text("site,長さ,é,y\n" + "".join(rows), encoding="utf-8")
    model = ri.zoo.mlp((2,), 2)
    for seed, name in enumerate(["é.npz", "重.npz"]):
        ri.save_model(name, model, ri.initial_weights(model, seed))


def printed(encoding, program, *arguments):
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    command = [sys.executable, "-c", program, *arguments]
    ran = subprocess.run(command, env=environment, capture_output=True, check=False)
    assert ran.returncode == 0, ran.stderr.decode(errors="replace")
    return (ran.stdout + ran.stderr).decode(encoding)


def test_commands_and_their_help(encoding):
    assert {line.split()[0] for line in LINES if "--help" not in line} == {*COMMANDS} - {"parity"}
    text = printed(encoding, RUN_LINES, json.dumps(LINES))
    assert "Delta = start - end" in text
    assert "\\u8868.csv" in text
    assert "\\u7121.csv" in text


@pytest.mark.tff
def test_commands_that_run_tff(encoding):
    lines = {f"parity {DATA} --rounds 1": 0, "explain --tff": 0}
    assert "MATCH" in printed(encoding, RUN_LINES, json.dumps(lines))


def test_hints_and_tables_from_python(encoding):
    program = (
        "import refimpl as ri; from refimpl.teaching.exercises import exercise, expect\n"
        "exercise(lambda: expect(1, 2, 'Mind the \\u03bc.')); print(ri.zoo.mlp())"
    )
    text = printed(encoding, program)
    assert "Mind the mu." in text
    assert "-----" in text
