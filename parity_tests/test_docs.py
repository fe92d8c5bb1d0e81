"""Every snippet in the docs runs, and prints what the page says that it prints.

- A page's snippets share one namespace and one empty folder.
- In `console` and `sh` blocks, lines that start with `$ refimpl` or `uv run refimpl` are run. Each
  must exit with 0, or with the status in its comment, as in `# exits with 1`.
- A `text` block is all that the last snippet above it printed; printed.py says what may differ.
  For text that is no output, leave the fence without a language.
"""

import contextlib
import doctest
import importlib
import io
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import refimpl
from parity_tests.printed import agrees
from refimpl.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    """Each fenced block's first line number, language and body."""
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.M | re.S):
        yield text.count("\n", 0, block.start()) + 1, block[1], block[2]


def commands(body):
    return re.findall(r"^(?:\$ |uv run )refimpl (.*)", body.replace("\\\n", " "), re.M)


def run_python(body, source, namespace):
    source.write_text(body, encoding="utf-8")  # TensorFlow reads a function's source
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(body, source, "exec"), namespace)
    return output.getvalue()


def run_command(line):
    result = CliRunner().invoke(main, shlex.split(line, comments=True), catch_exceptions=False)
    stated = re.search(r"#.*exits with (\d+)", line)
    status = int(stated[1]) if stated else 0
    assert result.exit_code == status, f"refimpl {line}\nhas another status:\n{result.output}"
    return result.output


def check_page(page):
    namespace = {"__name__": "__main__"}
    printed = ""
    stale = []
    for line, language, body in blocks(page):
        if language == "python":
            printed = run_python(body, Path(f"snippet_{line}.py").resolve(), namespace)
        elif language in ("console", "sh"):
            printed = "".join(map(run_command, commands(body)))
        elif language == "text" and not agrees(body, printed):
            stale.append(f"{page.name}:{line} is not what its snippet printed:\n{printed}")
    assert not stale, "\n".join(stale)


def as_case(page):
    code = "\n".join(
        body if language == "python" else "\n".join(f"refimpl {line}" for line in commands(body))
        for _, language, body in blocks(page)
    )
    live = re.search("tff_backend|tensorflow|refimpl parity|--backend tff|--tff", code)
    return pytest.param(page, id=page.name, marks=[pytest.mark.tff] if live else [])


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if any(blocks(page))])
def test_snippets_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_page(page)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nprint(1 + 1)\n```\n```text\n3\n```", "page.md:4 is not what"),
        ("```python\nprint(2)\n```\n```sh\nls\n```\n```text\n2\n```", "page.md:7 is not what"),
        ("```sh\nuv run refimpl doctor\n```\n```text\nFAULTY ...\n```", "printed:\\s+HEALTHY"),
        ("```console\n$ refimpl doctor --client-rate 50\n```", "another status"),
        ("```console\n$ refimpl doctor  # exits with 1\n```", "another status"),
    ],
)
def test_an_untrue_page_fails(text, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (page := tmp_path / "page.md").write_text(text, encoding="utf-8")
    with pytest.raises(AssertionError, match=complaint):
        check_page(page)


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("one  two\nthree", "one two three\n", True),
        ("MATCH", "MISMATCH", False),
        ("... MATCH", "a MISMATCH", False),
        ("one two", "one two three", False),
        ("two three", "one two three", False),
        ("one ... four ... six", "one two three four five six", True),
        ("... four ... two ...", "one two three four five", False),
        ("one two ... two three", "one two three", False),
        ("... loss 0.5 ...", "loss 0.7, loss 0.5, loss 0.2", True),
        ("loss 2.2935", "loss 2.2936", True),
        ("loss 2.2935", "loss 2.2937", False),
        ("loss 2.2935", "loss -2.2935", False),
        ("loss 2.2935", "loss nan", False),
        ("rate 0.1", "rate 0.2", False),
        ("rate 0.0095", "rate 0.0094", False),
        ("1797 examples", "1796 examples", False),
        ("took ~0.2 s", "took 31.5 s", True),
        ("gap ~2.8e-17", "gap 0", True),
        ("gap ~2.8e-17", "gap 1.0e-12", False),
        ("gap ~2.8e-17", "gap nan", False),
    ],
)
def test_only_elisions_last_digits_and_marked_numbers_may_differ(shown, printed, same):
    assert agrees(shown, printed) == same


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def broken_links(page):
    text = re.sub(r"`.*?`", "", prose(page), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{path}#{anchor}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_is_found(tmp_path):
    text = "# TFF's `check`\n[a](#tffs-check) [b](page.md#other) [c](other.md)"
    (page := tmp_path / "page.md").write_text(text, encoding="utf-8")
    assert list(broken_links(page)) == ["page.md#other", "other.md#"]


def test_the_front_page_lists_every_page():
    listed = re.findall(r"^- \[.+?\]\((.+?)\)", prose(ROOT / "docs/index.md"), re.M)
    assert sorted([*listed, "index.md"]) == sorted(page.name for page in PAGES[1:])


def test_every_public_name_has_a_docstring_for_the_reference():
    docstrings = {name: getattr(refimpl, name).__doc__ for name in refimpl.__all__}
    # A dataclass without one is given its signature.
    assert [name for name, doc in docstrings.items() if not doc or doc.startswith(f"{name}(")] == []


def test_docstring_examples_hold():
    with_examples = [
        p for p in (ROOT / "refimpl").rglob("*.py") if ">>> " in p.read_text(encoding="utf-8")
    ]
    names = [".".join(path.relative_to(ROOT).with_suffix("").parts) for path in with_examples]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
