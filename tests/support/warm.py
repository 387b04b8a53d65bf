"""Runs the command in a process of its own, forked from one that has made the slow imports.

Those take most of a small run. `pytest --cold` starts the installed program each time instead.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from replay.cli import COMMANDS, main
from tests.support.hurried import hurry

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        *(f"replay.cli.{command}" for command in COMMANDS),
        *(f"replay.{name}" for name in ("store.ingest", "store.batches", "trace.rebuild")),
        *(f"replay.{name}" for name in ("deliver.run", "deliver.export", "rollup.facts", "status")),
        *("filelock", "pyarrow.parquet"),
    ]
)


def run(args, env, cwd, is_hurried, timeout):
    with tempfile.TemporaryDirectory() as folder:
        streams = Path(folder, "out"), Path(folder, "err")
        process = _FORKS.Process(target=_main, args=(args, env, cwd, is_hurried, streams))
        process.start()
        try:
            process.join(timeout)
            assert process.exitcode is not None, f"{args} has not ended"
            return subprocess.CompletedProcess(
                args, process.exitcode, *map(Path.read_text, streams)
            )
        finally:
            process.kill()


def _main(args, env, cwd, is_hurried, streams):
    for descriptor, file in enumerate(streams, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    time.tzset()
    tempfile.tempdir, sys.argv = None, ["replay", *args]
    if is_hurried:
        hurry()
    sys.exit(main())
