"""The worker is private, ends with its parent, and fails aloud."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import refimpl as ri
from parity_tests.small import MSE, line, rows, start, the_weight

pytestmark = pytest.mark.tff

SCRIPT = """
import sys, tff_backend as tb, tensorflow_federated as tff
with tb.safe_runtime():
    print(tff.federated_computation(lambda: 7)(), flush=True)
sys.stdin.read()
"""


def workers_of(pid):
    import psutil

    alive = (c for c in psutil.Process(pid).children() if c.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if child.cmdline()[:1] == ["tff-worker"]]


@pytest.mark.parametrize("ending", [None, signal.SIGKILL])
def test_the_worker_is_silent_opens_no_port_and_ends_with_its_parent(ending, tmp_path):
    import psutil

    long_folder = tmp_path / ("long" * 40)  # beyond the 107 bytes of a socket's path
    long_folder.mkdir()
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = {k: v for k, v in os.environ.items() if not k.startswith("TF_")}
    environment["TMPDIR"] = str(long_folder)
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT], env=environment, text=True, **pipes
    ) as parent:
        assert parent.stdout.readline() == "7\n"
        (worker,) = workers_of(parent.pid)
        assert worker.net_connections("unix")
        assert (
            worker.net_connections("inet") + psutil.Process(parent.pid).net_connections("inet")
            == []
        )
        assert os.stat(worker.cwd()).st_mode & 0o077 == 0  # noqa: PTH116
        if ending:
            parent.send_signal(ending)
        assert parent.communicate(timeout=60) == ("", "")

    deadline = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:  # ended, and nobody is there to reap it
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.05)


def test_a_dead_worker_is_an_error_and_the_next_call_works():
    import tff_backend as tb
    from tff_backend.runtime import WorkerError

    backend = tb.TffBackend(ri.FedAvg(line(), ri.SGD(0.25), loss=MSE))
    state, results = start(backend), []
    backend.next(state, [[rows(1)]])
    (worker,) = workers_of(os.getpid())
    worker.kill()
    with pytest.raises(WorkerError, match="code -9"):
        backend.next(state, [[rows(1)]])

    # A worker started from a thread must outlive that thread.
    thread = threading.Thread(target=lambda: results.append(backend.next(state, [[rows(1)]])))
    thread.start()
    thread.join()
    assert [the_weight(r) for r in (*results, backend.next(state, [[rows(1)]]))] == [0.5, 0.5]


def test_the_stock_worker_listens_on_every_interface():
    """Read from its binary, so that no such port is ever opened."""
    from tff_backend import launcher, runtime

    assert launcher.EVERY_INTERFACE in runtime.WORKER_BINARY.read_bytes()
