"""Fails the build if the site would load from another host, or links to a file that it lacks."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from sphinx.application import Sphinx
from sphinx.errors import SphinxError

ADDRESSES = {
    ".html": re.compile(r'<(?P<tag>\w+)[^<>]*?\s(?:src|href)="(?P<address>[^"]*)"'),
    ".css": re.compile(r"""(?P<tag>url\(|@import (?=["']))["']?(?P<address>[^"')]*)"""),
}


def faults(site: Path) -> Iterator[str]:
    for suffix, pattern in ADDRESSES.items():
        for file in site.rglob(f"*{suffix}"):
            for found in pattern.finditer(file.read_text(encoding="utf-8")):
                address = urlsplit(found["address"])
                if address.netloc and found["tag"] != "a":
                    yield f"{file} loads {found['address']}"
                is_local = not (address.scheme or address.netloc)
                if is_local and not (file.parent / unquote(address.path)).exists():
                    yield f"{file} links to {found['address']}, which is missing"


def check_site(app: Sphinx, error: Exception | None) -> None:
    if not error and (found := list(faults(Path(app.outdir)))):
        raise SphinxError("\n".join(found))


def setup(app: Sphinx) -> None:
    app.connect("build-finished", check_site)
