"""Refuses to run in a process that was forked after TensorFlow or TFF had started.

A fork copies their thread pools without the threads, so the child would wait for ever.
"""

import os
import sys
from pathlib import Path

_worker_started = False
_threads_lost = False


def watch_for_forks() -> None:
    """Called once, before TFF is imported."""
    # A started TensorFlow always has threads. If they are gone, the fork has already happened.
    if len(list(Path("/proc/self/task").iterdir())) == 1:
        _after_fork()
    # Python never frees this hook, so it must hold nothing of TFF's, whose finalizers would then
    # run too late and complain.
    os.register_at_fork(after_in_child=_after_fork)


def note_worker_started() -> None:
    global _worker_started
    _worker_started = True


def _after_fork() -> None:
    global _threads_lost
    _threads_lost = _worker_started or _tensorflow_started()


def _tensorflow_started() -> bool:
    # TensorFlow 2.14 has no public way to ask this.
    module = sys.modules.get("tensorflow.python.eager.context")
    context = module.context_safe() if module else None
    return context is not None and context._initialized


def is_forked() -> bool:
    return _threads_lost


def check_not_forked() -> None:
    if is_forked():
        raise RuntimeError(
            "This process was forked after TensorFlow or TFF had started, and neither can run "
            'here. Start processes with multiprocessing.get_context("spawn"), which '
            "ProcessPoolExecutor takes as mp_context; or use NumpyBackend."
        )
