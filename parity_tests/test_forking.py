"""In a forked child, TFF gives a result or an error at once, and the parent's worker lives on."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.tff

PRELUDE = """
import os, signal, sys
import refimpl as ri
from parity_tests.small import MSE, line, rows, start, the_weight

def one_round():
    import tff_backend as tb
    backend = tb.TffBackend(ri.FedAvg(line(), ri.SGD(0.25), loss=MSE))
    return the_weight(backend.next(start(backend), [[rows(1)]]))

def in_child(*calls):
    if child := os.fork():
        return print("status", os.waitpid(child, 0)[1])
    signal.alarm(120)  # a hang ends as a status other than 0
    for call in calls:
        try:
            print(call())
        except RuntimeError as error:
            print("refused" if 'get_context("spawn")' in str(error) else error)
    sys.exit()  # with every exit handler and finalizer
"""


def run(script, folder):
    command = [sys.executable, "-uc", PRELUDE + script]
    environment = os.environ | {"TMPDIR": str(folder)}
    ran = subprocess.run(command, capture_output=True, text=True, timeout=400, env=environment)
    assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stderr
    assert list(folder.glob("tff-*")) == []
    return ran.stdout.splitlines()


def test_a_child_runs_until_the_parent_has_started_and_then_leaves_its_worker_alone(tmp_path):
    script = """
import psutil, tff_backend as tb
in_child(one_round)

backend = tb.TffBackend(ri.FedAvg(line(), ri.SGD(0.25), loss=MSE))
state, cohort = start(backend), [[rows(1)]]
updates = list(backend.client_updates(state, cohort))
(worker,) = psutil.Process().children()
in_child(
    backend.initialize,
    lambda: backend.next(state, cohort),
    lambda: backend.client_updates(state, cohort),
    lambda: backend.server_update(state, updates),
    lambda: backend.evaluate(state, cohort),
    lambda: tb.safe_runtime().__enter__(),
    lambda: tb.doctor(lambda: tb.to_keras(line())),
)
print(one_round(), psutil.Process().children() == [worker], os.listdir(worker.cwd()))
"""
    expected = ["0.5", "status 0", *["refused"] * 7, "status 0", "0.5 True ['1']"]
    assert run(script, tmp_path) == expected


def test_a_child_is_refused_if_the_parent_has_only_used_tensorflow(tmp_path):
    script = """
import tensorflow as tf
tf.ones(3) + 1
in_child(one_round)
import tff_backend
in_child(one_round)
"""
    assert run(script, tmp_path) == ["refused", "status 0"] * 2
