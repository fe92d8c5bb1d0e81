"""Worker processes give the same bits, survive what may happen to them, and leave nothing."""

import os
import signal
import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import MSE, digits_cohort, line
from refimpl.engine import default_runner
from refimpl.engine.objective import BatchKey
from refimpl.engine.primitives import spare_cores
from refimpl.engine.processes import parcels, pool, sharing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

MODEL = ri.Model([ri.Flatten(), ri.Dense(16, "relu"), ri.Dropout(0.2), ri.Dense(10)], (8, 8, 1))
PLAIN = ri.FedAvg(MODEL, ri.SGD(0.1), loss=ri.SparseCategoricalCrossentropy(True))
COHORT = digits_cohort((40, 3, 25, 0, 17, 90, 8, 8, 8, 60), 4)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def workers(monkeypatch):
    """Two that are ready, and a caller that never takes a task back from them."""
    three = pool.pool_of(3)
    three.grow(3)
    until(lambda: not list(three.replies()) and len(three.ready) == 2)
    take_back = three.take_back
    monkeypatch.setattr(three, "take_back", lambda: None if three.workers else take_back())
    three.received = received = []
    read = parcels.read
    monkeypatch.setattr(parcels, "read", lambda file: received.append(1) or read(file))
    return three


def expected(recipe=PLAIN, cohort=COHORT):
    backend = ri.NumpyBackend(recipe, threads=1)
    return backend.next(backend.initialize(), cohort)


def shared(recipe=PLAIN, cohort=COHORT):
    backend = ri.NumpyBackend(recipe, processes=3)
    return backend.next(backend.initialize(), cohort)


@pytest.mark.parametrize(
    "recipe",
    [
        PLAIN,
        replace(PLAIN, client_optimizer=ri.SGD(lambda round: 0.1), aggregator=ri.Median()),
        ri.FedProx(MODEL, ri.Adam(0.01), proximal_strength=0.1, loss=PLAIN.loss),
        ri.FedSGD(MODEL, loss=PLAIN.loss),
        ri.MimeLite(MODEL, ri.SGD(0.1, 0.9), loss=PLAIN.loss),
    ],
)
def test_workers_give_the_same_bits(workers, recipe):
    assert shared(recipe) == expected(recipe) and workers.received


def test_evaluation_is_shared_too(workers):
    weights = ri.initial_weights(MODEL)
    alone = ri.NumpyBackend(PLAIN, threads=1).evaluate(weights, COHORT)
    assert ri.NumpyBackend(PLAIN, processes=3).evaluate(weights, COHORT) == alone
    assert workers.received


def test_a_users_code_and_iterators_stay_with_the_caller(workers):
    class Name(str): ...

    def one_buffer(batches):
        buffer = np.empty((4, 8, 8, 1), np.float32)
        for x, y in batches:
            buffer[: len(x)] = x
            yield buffer[: len(x)], y

    named = {Name(index): batches for index, batches in enumerate(COHORT)}
    assert shared(cohort=named) == expected(cohort=named)
    assert shared(cohort=map(one_buffer, COHORT)) == expected()
    assert not workers.received


@pytest.mark.parametrize("after", [0, 2, 5])
def test_a_killed_worker_costs_no_result(workers, after):
    def cohort():
        for index, client in enumerate(COHORT):
            if index == after:
                next(iter(workers.workers.values())).kill()
            yield client

    assert shared(cohort=cohort()) == expected() == shared()


def test_no_room_for_a_task_costs_no_result(workers, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: write(file, data[:20_000], at))
    assert shared() == expected()


def test_workers_that_cannot_start_cost_no_result(monkeypatch):
    monkeypatch.setattr(pool, "_PROGRAM", "print('an error')")
    backend = ri.NumpyBackend(PLAIN, processes=4)

    def has_given_up():
        assert backend.next(backend.initialize(), COHORT) == expected()
        return pool.pool_of(4).failed_starts >= 3 and not pool.pool_of(4).workers

    until(has_given_up)


def test_an_error_or_an_unfinished_round_leaves_the_next_one_right(workers):
    backend = ri.NumpyBackend(replace(PLAIN, seed=1), processes=3)
    unfinished = backend.client_updates(backend.initialize(), COHORT)
    next(unfinished)
    assert shared() == expected()
    unfinished.close()
    with pytest.raises(ri.InputError, match="client 10, batch 0"):
        shared(cohort=[*COHORT, [(np.zeros((1, 3)), [0])]])
    assert shared() == expected()


@pytest.mark.parametrize("first", range(4))
def test_the_first_bad_client_is_named_whoever_trains_it(workers, first):
    bad = [(np.zeros((2, 8, 8, 1)), np.array([0, 10]))]
    with pytest.raises(ri.InputError, match=f"client {first}, batch 0"):
        shared(cohort=[*COHORT[:first], *[bad] * 8])


def test_memory_does_not_grow_with_the_cohort(workers, monkeypatch):
    monkeypatch.setattr(sharing, "_MOST_CLIENTS_IN_A_TASK", 2)
    backend = ri.NumpyBackend(ri.FedAvg(line(inputs=20_000), loss=MSE), processes=3)
    state = backend.initialize()
    tracemalloc.start()
    backend.next(state, ([(np.zeros((1, 20_000)), [0.0])] for _ in range(600)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert workers.received and peak < 75 * state.weights[0].nbytes


def test_a_short_run_starts_no_worker(monkeypatch):
    monkeypatch.setattr(default_runner, "_spent", default_runner._Spent())
    monkeypatch.setattr(default_runner, "_WORTH_STARTING_SECONDS", 1e9)
    monkeypatch.setattr(pool, "pool_of", lambda processes: pytest.fail("a pool was asked for"))
    backend = ri.NumpyBackend(PLAIN)
    assert backend.next(backend.initialize(), COHORT) == expected()


SCRIPT = """
import os, sys, time
import refimpl as ri
from refimpl.engine.processes import pool

print("began", flush=True)  # there is no guard for __main__
backend = ri.NumpyBackend(ri.FedAvg(ri.zoo.softmax((8, 8, 1))), processes=2)
cohort = ri.sample_cohort(ri.partition.uneven(ri.load_digits(), 10))
first = backend.next(backend.initialize(), cohort)
while not pool.pool_of(2).ready:
    backend.next(backend.initialize(), cohort)
if not (child := os.fork()):
    os._exit(backend.next(backend.initialize(), cohort) != first)
assert not os.waitpid(child, 0)[1] and backend.next(backend.initialize(), cohort) == first
print(*(worker.pid for worker in pool.pool_of(2).workers.values()), flush=True)
sys.stdin.readline()
"""


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:  # noqa: PTH123
            return status.read().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("ending", [None, signal.SIGKILL, signal.SIGINT])
def test_a_script_runs_once_may_fork_and_leaves_no_worker(tmp_path, ending):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], text=True, **pipes) as caller:
        assert caller.stdout.readline() == "began\n"
        worker = int(caller.stdout.readline())
        assert is_running(worker)
        if ending:
            caller.send_signal(ending)
        output, errors = caller.communicate("\n")
    until(lambda: not is_running(worker))
    assert not output and (ending or not errors)


@pytest.mark.parametrize("model", [ri.zoo.story003((16, 16, 1)), ri.zoo.lenet()])
def test_spare_cores_change_no_bit(model, monkeypatch):
    monkeypatch.setattr(spare_cores, "_WORTH_A_THREAD", 1)
    backend = ri.NumpyBackend(ri.FedAvg(model, loss=PLAIN.loss), threads=1)
    rng = np.random.default_rng(0)
    client = [(rng.random((rows, *model.input_shape)), np.arange(rows) % 10) for rows in (20, 7)]
    alone = backend.next(backend.initialize(), [client])
    asked = []
    with spare_cores.using(lambda: asked.append(1) or 2):
        assert backend.next(backend.initialize(), [client]) == alone and asked


def test_a_large_batch_in_pieces_has_the_gradient_of_the_whole():
    layers = [ri.Conv2D(32, 3, kernel_regularizer="l2"), ri.Flatten(), ri.Dense(3)]
    recipe = ri.FedAvg(ri.Model(layers, (28, 28, 1), "float64"), loss=PLAIN.loss)
    backend = ri.NumpyBackend(recipe)
    rng = np.random.default_rng(0)
    x = {"x": rng.random((151, 28, 28, 1)), "sample_weight": rng.random(151)}
    arguments = backend.layout.pack(backend.initialize().weights), (x, np.arange(151) % 3)
    g, score = backend.objective.gradient(*arguments, BatchKey())
    whole, due = replace(backend.objective, rows_at_once=None).gradient(*arguments, BatchKey())
    assert 0 < np.abs(g - whole).max() < 1e-14
    assert score == replace(due, loss=pytest.approx(due.loss, abs=1e-11))
