"""`refimpl lessons` writes notebooks that Jupyter runs, and never over a student's work."""

import sys

import nbclient
import nbformat
import pytest
from click.testing import CliRunner

from refimpl.cli.main import main
from refimpl.teaching.course import LESSONS


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lessons(*arguments, status=0):
    result = CliRunner().invoke(main, ["lessons", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_a_solution_differs_from_its_lesson_in_the_exercise_alone(tmp_path):
    assert "wrote 12 lessons." in lessons("new/course")
    for lesson in LESSONS:
        blank, solved = (
            nbformat.read(tmp_path / folder / f"{lesson.stem}.ipynb", 4)
            for folder in ("new/course", "new/course/solutions")
        )
        nbformat.validate(blank)
        pairs = zip(blank.cells, solved.cells, strict=True)
        differing = [cell.metadata for cell, other in pairs if cell.source != other.source]
        assert differing == [{"tags": ["exercise"]}]


def test_only_missing_notebooks_are_written(tmp_path):
    lessons(".", "--no-solutions")
    edited, deleted, linked, *_ = notebooks = sorted(tmp_path.iterdir())
    assert len(notebooks) == len(LESSONS)
    edited.write_text("my work")
    deleted.unlink()
    linked.unlink()
    linked.symlink_to("elsewhere")
    assert "wrote 1 lesson, and kept 11" in lessons(".", "--no-solutions")
    assert edited.read_text() == "my work"
    assert sorted(tmp_path.iterdir()) == notebooks


def test_a_handout_that_still_holds_solutions_says_so(tmp_path):
    (tmp_path / "solutions").mkdir()
    assert "solutions is still there" in lessons(".", "--no-solutions")


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert "is a file" in lessons("notes", status=2)
    assert "notes" in lessons("notes/course", status=2)


def test_without_the_extra_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jupytext", None)
    assert "the extra `lessons`" in lessons("course", status=2)
    assert not list(tmp_path.iterdir())


def test_a_solved_notebook_runs_in_a_real_kernel_without_tensorflow(tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    lessons(".")
    notebook = nbformat.read("solutions/04_write_fedavg.ipynb", 4)
    notebook.cells.append(
        nbformat.v4.new_code_cell("import sys; print('tensorflow' in sys.modules)")
    )
    # A socket file and not a port, so that nothing listens on the network.
    client = nbclient.NotebookClient(notebook, timeout=300)
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "kernel")
    client.execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert [output.text for output in outputs if "text" in output][-2:] == ["Correct.\n", "False\n"]
