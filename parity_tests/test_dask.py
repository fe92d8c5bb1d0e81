"""A round's clients on a Dask cluster, bound to loopback."""

import dataclasses
import json
import os
import signal

import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.small import digits_cohort
from refimpl.cli.main import main

RECIPE = ri.FedAvg(ri.zoo.mlp((8, 8, 1)), ri.Adam(0.01), ri.SGD(1.0, 0.5))
COHORT = digits_cohort([20, 35, 0, 11] * 5)


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_a_cluster_gives_the_same_bits_and_gets_the_weights_once_a_worker(client):
    local, remote = ri.NumpyBackend(RECIPE), ri.NumpyBackend(RECIPE, executor=client)
    state = local.initialize()
    sent = []
    submit = client.submit

    def counting(function, *arguments, **options):
        sent.extend(type(argument).__name__ for argument in arguments)
        return submit(function, *arguments, **options)

    client.submit = counting
    try:
        assert remote.next(state, COHORT) == local.next(state, COHORT)
    finally:
        del client.submit
    assert (sent.count("Broadcast"), sent.count("Future")) == (1, len(COHORT))
    fetches = client.run(lambda dask_worker: len(dask_worker.transfer_incoming_log))
    assert sum(fetches.values()) <= 1  # the one worker that was not sent them fetched them once
    assert remote.evaluate(state, COHORT) == local.evaluate(state, COHORT)


def test_rates_and_rules_that_are_python_functions_work_too(client):
    recipe = dataclasses.replace(
        RECIPE, client_optimizer=ri.SGD(lambda r: 0.1), aggregator=lambda d, w: d[0]
    )
    state = ri.NumpyBackend(recipe).initialize()
    assert ri.NumpyBackend(recipe, executor=client).next(state, COHORT[:2]) == ri.NumpyBackend(
        recipe
    ).next(state, COHORT[:2])


def test_the_command_line_takes_a_scheduler(client):
    def rows(*flags):
        result = CliRunner().invoke(main, ["train", "--rounds", "2", "--json", *flags])
        return json.loads(result.stdout)["rounds"]

    assert rows("--scheduler", client.scheduler.address) == rows()


def test_a_worker_killed_mid_round_changes_nothing(client):
    pids = client.run(os.getpid)

    def cohort():
        for index, batches in enumerate(COHORT):
            if index == len(COHORT) // 2:
                (holder, *_), *_ = (w for key, w in client.who_has().items() if "identity" in key)
                os.kill(pids[holder], signal.SIGKILL)
            yield batches

    state = ri.NumpyBackend(RECIPE).initialize()
    assert ri.NumpyBackend(RECIPE, executor=client).next(state, cohort()) == ri.NumpyBackend(
        RECIPE
    ).next(state, COHORT)
