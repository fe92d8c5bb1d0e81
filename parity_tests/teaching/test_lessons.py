"""Each lesson runs, its prose is true, and its exercise tells right from wrong."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from refimpl.teaching.exercises import exercise, expect

LESSONS = sorted((Path(__file__).parents[2] / "lessons").glob("[0-9]*.py"))

# What the prose says, in the lesson's own variables.
CLAIMS = {
    "01": [
        "abs(loss(kernel, bias) - 2.30) < 0.01",
        "abs(slope - dkernel[20, 3]) < 1e-8",
        "abs(fall / forecast - 1) < 0.02",
        "gap < 1e-15",
    ],
    "02": [
        "(convolve(image, kernel)[:, :3] < 0).all() and (convolve(image, kernel)[:, 3:] > 0).all()",
        "np.abs(dkernel - measured).max() < 1e-8",
        "max(forward_gap, gradient_gap, gap) < 1e-14",
    ],
    "03": ["gap < 1e-15", "0.5 < reach < 0.6", "momentum_gap > 0.1"],
    "04": [
        "max(gaps.values()) < 1e-14",
        "two_steps['one digit each'] > 50 * two_steps['equal random shares']",
        "95 < by_rate[1e-3] / by_rate[1e-4] < 105",
    ],
    "05": [
        "scores['examples'][0] < scores['uniform'][0]",
        "scores['uniform'][1] < scores['examples'][1]",
        "scores['examples'][2] > scores['uniform'][2] + 0.05",
        "changes['examples'] < 1e-14 and changes['uniform'] > 0.1",
    ],
    "06": [
        "left['skewed'] < 0.5 < 0.9 < left['random']",
        "runs['skewed'][0] < runs['random'][0] and runs['skewed'][1] > 2 * runs['random'][1]",
        "(np.diff(list(springs.values()), axis=0) * [-1, 1] > 0).all()",
    ],
    "07": [
        "last['small'].min() > 3 * max(last['large'].max(), last['decayed'].max())",
        "np.ptp(last['large']) > 20 * np.ptp(last['decayed'])",
        "np.ptp(rates) == 0 and np.ptp(losses[-10:]) > 20 * np.ptp(last['decayed'])",
    ],
    "08": [
        "spoiled < 0.2 and honest > 0.8",
        "result.dropped == (0,) and 1.5 < min(lengths) < max(lengths) < 2",
        "min(clipped.values()) > honest - 0.03",
    ],
    "09": [
        "accuracy(suspect_w) > accuracy(engine_w) > 2 * accuracy(loaded)",
        "report.kinds == ['clients-chained'] and transfer.kinds == ['reshaped']",
    ],
}

# One likely slip for each exercise, as an edit of its solution.
SLIPS = {
    "01": ("sum", "mean"),
    "02": ("+=", "="),
    "03": ("    for _ in range(rounds):\n        m = 0", "    m = 0\n    for _ in range(rounds):"),
    "04": ("central_rate / client_rate", "client_rate / central_rate"),
    "05": (", weights=sizes", ""),
    "06": ("g + ", "g - "),
    "07": ("(round + 1)", "round"),
    "08": ("median", "mean"),
    "09": ("0.5**round", "0.5 ** (round + 1)"),
}


def solution(lesson):
    return (lesson.parent / "solutions" / lesson.name).read_text(encoding="utf-8")


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_lesson(lesson, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = re.split(r"^(?=# %%)", lesson.read_text(encoding="utf-8"), flags=re.MULTILINE)
    assert cells[-2].startswith('# %% tags=["exercise"]')
    names = {}
    with np.printoptions():
        for cell in cells:
            exec(cell, names)
    assert names["passed"] is False
    said = capsys.readouterr().out
    assert "Not yet" in said
    assert "Traceback" not in said
    for claim in CLAIMS[lesson.name[:2]]:
        assert eval(claim, names), claim

    right = solution(lesson)
    for answer, passes in [(right.replace(*SLIPS[lesson.name[:2]]), False), (right, True)]:
        exec(answer, names)
        exec(cells[-1], names)
        assert names["passed"] is passes
        assert "Traceback" not in capsys.readouterr().out


def test_a_lesson_runs_in_a_real_kernel_and_draws_its_figure(tmp_path):
    import jupytext
    import nbclient

    lesson = next(lesson for lesson in LESSONS if "drift" in lesson.name)
    notebook = jupytext.read(lesson)
    next(cell for cell in notebook.cells if cell.metadata.get("tags")).source = solution(lesson)
    # A socket file and not a port, so that nothing listens on the network.
    client = nbclient.NotebookClient(notebook, kernel_name="python3", timeout=300)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "kernel")
    client.execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)
    assert outputs[-1].text == "Correct.\n"


def test_a_lesson_runs_as_a_script_without_tensorflow():
    program = f"import runpy, sys; runpy.run_path({str(LESSONS[0])!r}); print(sorted(sys.modules))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"refimpl.engine" in done.stdout
    assert b"tensorflow" not in done.stdout


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda: None, "`return` missing"),
        (lambda: [1.0], "expected shape (2,), got (1,)"),
        (lambda: [1.0, np.nan], "off by"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_answer_never_stops_the_notebook(answer, said, capsys):
    assert exercise(lambda: expect(answer(), [1.0, 2.0], "A hint.")) is False
    assert said in capsys.readouterr().out
