"""The zoo's six baseline models agree with TFF's own over three rounds in float64."""

import pytest

pytestmark = pytest.mark.tff

NAMES = [
    "emnist_cnn",
    "emnist_autoencoder",
    "cifar_resnet18",
    "shakespeare_lstm",
    "stackoverflow_lstm",
    "stackoverflow_tags",
]


@pytest.mark.parametrize("name", NAMES)
def test_three_rounds_agree_with_stock_tff(name):
    from parity_tests.live import baseline_tasks

    task = getattr(baseline_tasks, name)(full=False)
    for gap, update, ours, theirs in baseline_tasks.compare(task):
        assert gap < 1e-12 and update > 1e-4
        assert ours["num_examples"] == theirs["num_examples"]
        if "num_tokens" in theirs:
            assert ours["num_tokens"] == theirs["num_tokens"]
            assert ours["accuracy"] == pytest.approx(theirs["accuracy"], abs=1e-6)
