"""A script that becomes TFF's worker, on a unix socket. runtime.py starts it and says why.

Arguments: the parent's process id, the worker's binary.
"""

import ctypes
import os
import signal
import sys
from pathlib import Path

PR_SET_PDEATHSIG = 1
EVERY_INTERFACE = b"\0[::]:\0"
UNIX_SOCKET = b"\0unix:\0"


def become_worker(parent: int, binary: Path) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # this outlives exec
    if os.getppid() != parent:
        sys.exit("the parent has already ended")
    image = binary.read_bytes()
    if image.count(EVERY_INTERFACE) != 1:
        sys.exit("this is not the worker of TFF 0.87.0; reinstall tensorflow-federated==0.87.0")
    # The copy lives in memory: installers share the file on disk between environments.
    with os.fdopen(os.memfd_create("tff-worker"), "wb") as copy:
        copy.write(image)
        copy.seek(image.index(EVERY_INTERFACE))
        copy.write(UNIX_SOCKET)
        copy.flush()
        # Its address is the prefix and the port joined: the file "1" in the working folder.
        arguments = ["tff-worker", "--port=1"]
        os.execve(copy.fileno(), arguments, os.environ)


if __name__ == "__main__":
    become_worker(int(sys.argv[1]), Path(sys.argv[2]))
