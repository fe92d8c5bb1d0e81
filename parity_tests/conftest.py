import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

import refimpl as ri

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_COMMON)
settings.register_profile("long", max_examples=1200, **_COMMON)
settings.register_profile(
    "mutation", max_examples=30, derandomize=True, phases=[Phase.generate], **_COMMON
)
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


def pytest_terminal_summary(terminalreporter):
    """Prints what tests have measured and noted with `record_property("summary", ...)`."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, value in report.user_properties:
            if name == "summary":
                terminalreporter.write_line(value)


@pytest.fixture(scope="session")
def tb():
    import tff_backend

    return tff_backend


@pytest.fixture(params=["numpy", pytest.param("tff", marks=pytest.mark.tff)])
def make_backend(request):
    """Each backend's class in turn."""
    if request.param == "numpy":
        return ri.NumpyBackend
    import tff_backend

    return tff_backend.TffBackend


@pytest.fixture(autouse=True)
def fewer_collections(request):
    """While TensorFlow builds graphs, the garbage collector would take a fifth of the time."""
    before = gc.get_threshold()
    if request.node.get_closest_marker("tff"):
        gc.set_threshold(50_000)
    yield
    gc.set_threshold(*before)
