"""Adds what only the site has: its navigation, and the reference from docstrings and commands.

It is appended during the build, so that the pages stay plain Markdown in the repository.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from textwrap import indent
from typing import Any

import click
from sphinx.application import Sphinx

import refimpl
from refimpl.cli.main import main

ROOT = Path(__file__).parents[2]
# A public name goes to the first section whose pattern is found in the name of its module.
SECTIONS = {
    "Checking": r"checking|testing|external|conventions",
    "Recipes": r"recipes",
    "Backends and their results": r"backend$|engine|refimpl\.weights",
    "Models": r"descriptions\.model|zoo",
    "Layers": r"layers|initializers|regularizers",
    "Losses": r"losses",
    "Optimizers and schedules": r"optimizers|schedules",
    "Aggregators": r"aggregators",
    "Data": r"data|tf_random",
    "Files, reports and errors": r"",
}
# The methods of other classes are for the backends' use.
WITH_METHODS = {"Backend", "Examples", "History", "Trace", "Weights"}


def navigation(front_page: str) -> Iterator[str]:
    """Each section of the front page lists pages, and becomes a group in the sidebar."""
    for section in front_page.split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        links = re.findall(r"^- \[(.+?)\]\(([\w-]+)\.md\)", section, re.M)
        entries = "\n".join(f"{title} <{page}>" for title, page in links)
        yield f"```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```"


def python_reference() -> Iterator[str]:
    names: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name in sorted(refimpl.__all__, key=str.swapcase):  # functions before classes
        value = getattr(refimpl, name)
        module = value.__name__ if inspect.ismodule(value) else value.__module__
        title = next(title for title, pattern in SECTIONS.items() if re.search(pattern, module))
        names[title].append(name)
    for title, listed in names.items():
        yield f"## {title}"
        # A module has a heading of its own, so it must come last.
        for name in sorted(listed, key=lambda name: inspect.ismodule(getattr(refimpl, name))):
            yield from entries(name, getattr(refimpl, name))

    yield "## TensorFlow Federated"
    yield from tff_entries()


def tff_entries() -> Iterator[str]:
    """Read from the source, since TFF cannot be imported beside Sphinx."""
    for line in parse("tff_backend/__init__").body:
        if not isinstance(line, ast.ImportFrom):
            continue
        names = {alias.name for alias in line.names} - {"load_tff"}
        for node in parse(str(line.module).replace(".", "/")).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in names:
                kind = "class" if isinstance(node, ast.ClassDef) else "function"
                header = f".. py:{kind}:: {node.name}({arguments(node)})\n   :module: tff_backend"
                yield rst(f"{header}\n\n{indent(escape(ast.get_docstring(node) or ''), '   ')}")


def parse(module: str) -> ast.Module:
    return ast.parse((ROOT / f"{module}.py").read_text(encoding="utf-8"))


def arguments(definition: ast.AST) -> str:
    """Of a function, or of a class's first method, without annotations."""
    found = next(node for node in ast.walk(definition) if isinstance(node, ast.arguments))
    for node in ast.walk(found):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(found).removeprefix("self, ")


def entries(name: str, value: Any) -> Iterator[str]:
    if inspect.ismodule(value):
        yield f"### `refimpl.{name}`"
        yield rst(f".. automodule:: {value.__name__}\n   :members:\n   :undoc-members:")
    elif inspect.isclass(value):
        yield rst(f".. autoclass:: refimpl.{name}" + "\n   :members:" * (name in WITH_METHODS))
    else:
        yield rst(f".. autofunction:: refimpl.{name}")


def command_reference() -> Iterator[str]:
    group = click.Context(main, info_name="refimpl", terminal_width=90, **main.context_settings)
    for name in main.list_commands(group):
        context = click.Context(main.get_command(group, name), group, name)
        yield f"## `refimpl {name}`\n\n```text\n{context.get_help()}\n```"


def rst(directive: str) -> str:
    return f"```{{eval-rst}}\n{directive}\n```"


def extend_page(app: Sphinx, page: str, source: list[str]) -> None:
    if page == "index":
        source[0] = "\n\n".join([source[0], *navigation(source[0])])
    elif page == "reference":
        source[0] = "\n\n".join([source[0], *python_reference()])
    elif page == "commands":
        source[0] = "\n\n".join([source[0], *command_reference()])
    elif page == "changelog":
        changes = ROOT / "CHANGELOG.md"
        source[0] = changes.read_text(encoding="utf-8").replace("](docs/", "](")


def escape(docstring: str) -> str:
    """reStructuredText needs an escaped space between `code` and a plural's s."""
    return re.sub(r"(?<=\w)`(?=s\b)", r"`\\ ", docstring)


def escape_lines(app: Sphinx, what: str, name: str, obj: Any, _: Any, lines: list[str]) -> None:
    lines[:] = map(escape, lines)


def setup(app: Sphinx) -> None:
    app.connect("source-read", extend_page)
    app.connect("autodoc-process-docstring", escape_lines)
