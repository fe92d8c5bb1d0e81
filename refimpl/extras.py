"""Optional libraries, imported on first use, with the line that installs a missing one."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}, which the extra `{extra}` brings. In a clone, type: "
            f'pip install ".[{extra}]"   (with uv: uv sync --extra {extra})',
            name=error.name,
        ) from error
