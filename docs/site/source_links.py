"""Gives each file outside docs/ that a page links to a page of its own, with highlighting."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

from sphinx.application import Sphinx

LINK = re.compile(r"\[([^\]]+)\]\(\.\./([^)#]+?)/?\)")


def redirect_links(app: Sphinx, page: str, source: list[str]) -> None:
    source[0] = LINK.sub(r'<a href="source/\2.html">\1</a>', source[0])


def contents(path: Path) -> str:
    if path.is_dir():
        return "\n".join(sorted(child.name for child in path.iterdir()))
    return path.read_text(encoding="utf-8")


def source_pages(app: Sphinx) -> Iterator[tuple[str, dict[str, str], str]]:
    texts = (page.read_text(encoding="utf-8") for page in Path(app.srcdir).glob("*.md"))
    for name in sorted({name for text in texts for _, name in LINK.findall(text)}):
        code = contents(Path(app.srcdir).parent / name)
        language = "python" if name.endswith((".py", ".pyi")) else "text"
        highlighted = app.builder.highlighter.highlight_block(code, language)
        body = f"<h1>{html.escape(name)}</h1>{highlighted}"
        yield f"source/{name}", {"title": name, "body": body}, "page.html"


def setup(app: Sphinx) -> None:
    app.connect("source-read", redirect_links)
    app.connect("html-collect-pages", source_pages)
