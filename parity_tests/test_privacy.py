"""What `train` claims of a private run, and what it gives away."""

import json
import math
import zipfile

import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.small import digits_cohort
from refimpl.cli.main import main
from refimpl.data.federation import DataOptions
from refimpl.problem import ModelOptions
from refimpl.training.checkpointing import CheckpointOptions
from refimpl.training.loop import train
from refimpl.training.privacy import privacy_spent
from refimpl.training.rounds import RoundOptions

SECRET = 918273645
DP = ["--aggregator", "dp", "--noise-multiplier", "2", "--clip-norm", "0.1", "--model", "softmax"]


def run(*arguments):
    return CliRunner().invoke(main, ["train", *map(str, arguments)], catch_exceptions=False)


def true_delta(epsilon, deviation):
    """Of the Gaussian mechanism, exactly (Balle and Wang 2018, theorem 8)."""
    ends = (sign / (2 * deviation) - epsilon * deviation for sign in (1, -1))
    above, below = (math.erfc(-end / math.sqrt(2)) / 2 for end in ends)
    return above - math.exp(epsilon) * below


@pytest.mark.parametrize("cohort", [[], ["--cohort-size", 2]])
def test_epsilon_holds_for_the_busiest_client_without_any_credit_for_sampling(cohort):
    spent = json.loads(run(*DP, "--rounds", 9, "--json", *cohort).stdout)["privacy"]
    assert spent["participations"] in (range(2, 9) if cohort else [9])
    deviation = 2 / math.sqrt(spent["participations"])
    assert (
        true_delta(spent["epsilon"], deviation)
        < 1e-5
        < true_delta(0.85 * spent["epsilon"], deviation)
    )


def test_a_resumed_run_accounts_for_all_its_rounds(tmp_path):
    files = ["--checkpoint", tmp_path / "run.npz"]
    run(*DP, "--rounds", 2, *files)
    shown = " ".join(run(*DP, "--rounds", 5, *files, "--resume", "--delta", 0.001).stdout.split())
    assert "at delta 0.001" in shown and "took part in 5 rounds" in shown and "no credit" in shown


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--aggregator", "dp"], "--noise-multiplier"),
        (["--aggregator", "dp", "--noise-multiplier", 2], "--clip-norm"),
        (["--noise-multiplier", 1], "no --noise-multiplier"),
        ([*DP, "--weighting", "examples"], "count alike"),
        (["--bits", 4], "no --bits"),
    ],
)
def test_options_that_do_not_fit_are_refused(arguments, words):
    result = run(*arguments)
    assert result.exit_code == 2 and words in " ".join(result.output.split())


@pytest.fixture
def problem():
    return ModelOptions("softmax").load(DataOptions())


def test_a_bound_that_adapts_without_noise_leaves_no_guarantee(problem):
    given = problem.federation, RoundOptions()
    assert privacy_spent(ri.dp_aggregator(0.5, 10), *given) is None
    assert privacy_spent(ri.dp_aggregator(0, 10, zeroing=False), *given) is None
    assert privacy_spent(ri.dp_aggregator(0.5, 10, zeroing=False), *given).epsilon > 0


def test_the_seed_reaches_no_file_and_resumes_exactly_when_it_is_given_again(problem, tmp_path):
    aggregator = ri.dp_aggregator(0.5, 10, seed=SECRET)
    recipe = ri.FedAvg(problem.model, aggregator=aggregator, weighting="unweighted")
    backend = ri.NumpyBackend(recipe)

    def trained(rounds, **options):
        return train(backend, problem.federation, RoundOptions(rounds), **options).state

    paths = {"checkpoint": str(tmp_path / "run.npz"), "logs": (str(tmp_path / "log.jsonl"),)}
    trained(2, files=CheckpointOptions(**paths))
    page = str(tmp_path / "page.html")
    resumed = trained(4, files=CheckpointOptions(resume=True, **paths), report=page)
    assert resumed.weights == trained(4).weights

    ri.save_model(tmp_path / "model.safetensors", problem.model, resumed.weights)
    trace = ri.Trace(resumed.weights, recipe)
    trace.add(digits_cohort((5,)), resumed.weights)
    trace.save(tmp_path / "run.trace")
    texts = [repr(recipe).encode(), str(recipe).encode(), str(ri.check(trace)).encode()]
    for path in tmp_path.iterdir():
        texts.append(path.read_bytes())
        if zipfile.is_zipfile(path):
            texts += map(zipfile.ZipFile(path).read, zipfile.ZipFile(path).namelist())
    assert not any(str(SECRET).encode() in text for text in texts)
