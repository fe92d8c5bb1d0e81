import pytest


@pytest.fixture
def stock():
    """Imported here, so that the tests can be collected without TFF."""
    import tff_backend  # noqa: F401  (it loads TensorFlow quietly)
    from parity_tests.live import stock

    return stock
