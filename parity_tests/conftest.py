import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1200, **_COMMON)
settings.load_profile(os.environ.get("REFIMPL_PROFILE", "quick"))


@pytest.fixture(scope="session")
def data_folder():
    """The public data that is not ours to ship. Tests that use it are marked `real_data`."""
    if not (folder := os.environ.get("REFIMPL_DATA")):
        pytest.skip("set REFIMPL_DATA to the folder of public data (docs/testing.md)")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def fashion_folder(data_folder):
    """Fashion-MNIST's IDX files, by default where Debian's dataset-fashion-mnist puts them."""
    return Path(os.environ.get("REFIMPL_FASHION", "/usr/share/datasets/fashion-mnist"))
