"""Settings of the manual's site. docs/architecture.md says how to build it."""

import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parent / "site"), str(Path(__file__).parents[1])]

project = html_title = "refimpl"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "generated_pages",
    "source_links",
    "self_contained",
]
html_theme = "furo"
html_show_copyright = html_copy_source = False
html_static_path = ["site/style.css"]
html_css_files = ["style.css"]

myst_heading_anchors = 4  # so that links to headings work as they do in the repository
smartquotes = False  # it would turn --rounds into a dash
default_role = "code"  # docstrings write `code` as Markdown does

autodoc_typehints = "none"  # written out, the unions of descriptions bury the arguments
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
maximum_signature_line_length = 160
toc_object_entries_show_parents = "hide"
