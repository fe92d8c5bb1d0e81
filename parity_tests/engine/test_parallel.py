"""Threads, executors, and memory that does not grow with the cohort."""

import contextlib
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import refimpl as ri
from parity_tests.small import MSE, digits_cohort, line, rows
from refimpl.engine import default_runner, threads


def blas_threads():
    return {i["num_threads"] for i in threadpoolctl.threadpool_info() if i["user_api"] == "blas"}


def test_a_real_cnn_gives_the_same_bits_on_any_number_of_threads():
    recipe = ri.FedAvg(ri.zoo.story003((8, 8, 1)), loss=ri.SparseCategoricalCrossentropy(True))
    state, cohort = ri.NumpyBackend(recipe).initialize(), digits_cohort((40, 3, 25, 0, 17), 20)
    first, *others = (
        ri.NumpyBackend(recipe, threads=n).next(state, cohort) for n in (1, 2, 7, None)
    )
    assert others == [first] * 3


@pytest.mark.parametrize("count", [1, 2])
def test_blas_has_one_thread_during_a_round_and_gets_the_others_back(count):
    during = []

    def client():
        during.append(min(blas_threads()))
        yield rows(1)

    backend = ri.NumpyBackend(ri.FedAvg(line(), loss=MSE), threads=count)
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = blas_threads()
        backend.next(backend.initialize(), [client(), client()])
        list(backend.client_updates(backend.initialize(), [client()]))
        assert (during, blas_threads()) == ([1, 1, 1], before)


class PerThreadBlas:
    """As under OpenMP and MKL, a limit holds only for the thread that set it."""

    def __init__(self):
        self.local = threading.local()

    @property
    def count(self):
        return getattr(self.local, "count", 8)

    @contextlib.contextmanager
    def limit(self, limits, user_api):
        before, self.local.count = self.count, limits
        yield
        self.local.count = before


@pytest.mark.parametrize("count", [1, 2])
def test_a_limit_that_holds_for_one_thread_is_set_in_each(count, monkeypatch):
    blas, during = PerThreadBlas(), []
    monkeypatch.setattr(threads, "_prepare_process", lambda: blas)

    def client():
        during.append(blas.count)
        yield rows(1)

    backend = ri.NumpyBackend(ri.FedAvg(line(), loss=MSE), threads=count)
    backend.next(backend.initialize(), [client(), client(), client()])
    assert (during, blas.count) == ([1, 1, 1], 8)


def test_clients_really_run_side_by_side():
    meeting = threading.Barrier(2, timeout=10)

    def client():
        meeting.wait()
        yield rows(1)

    backend = ri.NumpyBackend(ri.FedAvg(line(), loss=MSE), threads=2)
    assert backend.next(backend.initialize(), [client(), client()]).metrics["num_examples"] == 2


def test_only_large_steps_get_threads(monkeypatch):
    monkeypatch.setattr(default_runner, "usable_cores", lambda: 8)

    def chosen(model, rows):
        batches = iter([]) if rows is None else [([], [0] * rows)]
        return default_runner.threads_worth_using(model, [("a", batches)])

    named = ri.Model([ri.Conv2D(2, 1, use_bias=False, name="block/conv")], (3, 5, 7))
    assert default_runner.multiplications(named) == 3 * 5 * 7 * 2
    assert [chosen(ri.zoo.mlp(), rows) for rows in (20, 200, None)] == [1, 8, 1]
    assert [chosen(ri.zoo.story000(), rows) for rows in (1, 20, None)] == [1, 8, 8]


@pytest.mark.parametrize("count", [1, 2, None])
def test_memory_does_not_grow_with_the_cohort(count):
    options = {"threads": count} if count else {"executor": ThreadPoolExecutor(2)}
    backend = ri.NumpyBackend(ri.FedAvg(line(inputs=20_000), loss=MSE), **options)
    state = backend.next(backend.initialize(), []).state
    clients = 100 * threads.usable_cores()
    tracemalloc.start()
    backend.next(state, ([(np.zeros((1, 20_000)), [0.0])] for _ in range(clients)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < clients / 4 * state.weights[0].nbytes


def test_sampling_is_seeded_and_without_replacement():
    clients = {name: ri.Examples(np.arange(7)[:, None], np.arange(7)) for name in "abcdefgh"}

    def labels(**settings):
        cohort = ri.sample_cohort(clients, size=5, batch_size=3, epochs=2, **settings)
        return {name: [y.tolist() for _, y in batches] for name, batches in cohort.items()}

    cohort = labels(round=1)
    assert labels(round=2) != cohort == labels(round=1) != labels(round=1, seed=1)
    assert len(cohort) == 5
    for batches in cohort.values():
        assert list(map(len, batches)) == [3, 3, 1] * 2
        assert batches[:3] != batches[3:]
        assert sorted(y for batch in batches[:3] for y in batch) == list(range(7))
    assert next(iter(labels(shuffle=False).values())) == [[0, 1, 2], [3, 4, 5], [6]] * 2
