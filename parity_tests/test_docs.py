"""Every snippet in the docs runs. A page's snippets share one namespace and one empty folder."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from refimpl.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    return re.findall(
        r"^```(python|console)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S
    )


def as_case(page):
    code = "".join(body for _, body in snippets(page))
    live = re.search("tff_backend|tensorflow|refimpl parity|--backend tff|--tff", code)
    return pytest.param(page, id=page.name, marks=[pytest.mark.tff] if live else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if snippets(page)])
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for number, (language, body) in enumerate(snippets(page)):
        if language == "python":
            source = tmp_path / f"snippet_{number}.py"  # TensorFlow reads a function's source
            source.write_text(body, encoding="utf-8")
            exec(compile(body, source, "exec"), namespace)
            continue
        for line in re.findall(r"^\$ refimpl (.*)", body.replace("\\\n", " "), re.M):
            result = CliRunner().invoke(
                main, shlex.split(line, comments=True), catch_exceptions=False
            )
            assert result.exit_code in (0, 1), f"refimpl {line}\n{result.output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples_hold():
    with_examples = [
        p for p in (ROOT / "refimpl").rglob("*.py") if ">>> " in p.read_text(encoding="utf-8")
    ]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in with_examples]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
