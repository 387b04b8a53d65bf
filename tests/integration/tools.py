"""The programs that `make integration` installs, and how to run servers for a test."""

import socket
import subprocess
import time
from contextlib import contextmanager

from tests.support.machine import ROOT

TOOLS = ROOT / ".tools"
NODE = TOOLS / "pi/node_modules/node/bin/node"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(found, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := found()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(command, env, port=None, **options):
    with subprocess.Popen(list(map(str, command)), env=env, **options) as process:
        try:
            eventually(lambda: port is None or listens(port), 180)
            yield process
        finally:
            process.kill()


def recordings(machine, count=1):
    """Waits for the detached sealer."""
    folder = machine.data / "recordings"
    eventually(
        lambda: len(list(folder.glob("*.parquet"))) >= count and not any(folder.glob("*.journal"))
    )
    return folder
