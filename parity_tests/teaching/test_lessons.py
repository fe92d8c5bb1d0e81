"""Each lesson runs, its prose is true, and its exercise tells right from wrong.

REFIMPL_LESSON_SEEDS=20 checks the prose and the solutions under that many seeds.
"""

import contextlib
import io
import itertools
import os
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest

import refimpl as ri
from parity_tests.teaching.claims import CLAIMS
from parity_tests.teaching.slips import SLIPS
from refimpl.teaching.classifier import SOFTMAX, gradient
from refimpl.teaching.course import LESSONS, notebook
from refimpl.teaching.exercises import exercise, expect

SEEDS = range(int(os.environ.get("REFIMPL_LESSON_SEEDS", 1)))
plt.switch_backend("agg")


def code(lesson, solved=False):
    return [cell for cell in notebook(lesson, solved=solved).cells if cell.cell_type == "code"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.stem)
def test_lesson(lesson, seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plots = []
    monkeypatch.setattr(plt, "show", lambda: (plots.append(plt.gcf()), plt.close()))
    names = {}

    def run(*sources):
        # In ASCII, since a student's console may be unable to show any symbol.
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as output:
            for source in sources:
                exec(re.sub("^seed = 0$", f"seed = {seed}", source, flags=re.M), names)
        output.seek(0)
        said = output.read()
        assert "Traceback" not in said
        return said

    cells = code(lesson)
    (blank,) = [index for index, cell in enumerate(cells) if cell.metadata.get("tags")]
    sources = [cell.source for cell in cells]
    assert "Not yet" in run(*sources)
    assert (names["passed"], names["seed"]) == (False, seed)
    assert plots

    # Without its imports, since the lesson must have given the student all that is needed.
    right = re.sub(r"^(import|from) .*", "", code(lesson, solved=True)[blank].source, flags=re.M)
    for old, new, named in SLIPS[lesson.name[:2]] if seed == 0 else []:
        assert old in right
        said = run(right.replace(old, new), sources[blank + 1])
        assert names["passed"] is False
        assert named in said, said
        assert re.findall(r"^(\S+)\n  in ", said, re.M) in ([], [named]), said
    assert "Correct." in run(right, *sources[blank + 1 :])
    assert [claim for claim in CLAIMS[lesson.name[:2]] if not eval(claim, names)] == []


def test_clients_that_share_one_array_are_told_to_copy_it(capsys):
    def fedavg(start_weights, cohorts):
        (w,) = start_weights
        for cohort in cohorts:
            for x, y in itertools.chain(*cohort):
                w -= 0.1 * gradient(w, x, y)
            yield [w]

    exercise(lambda: ri.testing.assert_conforms(fedavg, ri.FedAvg(SOFTMAX, ri.SGD(0.1))))
    assert capsys.readouterr().out.startswith("Not yet: does each client start from its own copy")


def test_an_error_in_the_students_fedavg_shows_its_line(capsys):
    def fedavg(start_weights, cohorts):
        yield start_weights[1]

    assert exercise(lambda: ri.testing.assert_conforms(fedavg, ri.FedAvg(SOFTMAX))) is False
    assert re.search(r"yield start_weights\[1\].*IndexError", capsys.readouterr().out, re.S)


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
