"""Where batches run: in this process, in local worker processes, or on a Dask cluster."""

import gc
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from typing import Any, TypeVar

from replay import __version__
from replay.errors import ReplayError, TryLater, UsageError

Task = TypeVar("Task")
Result = TypeVar("Result")
MAX_PROCESSES = 8
CONNECT_SECONDS = 15


class Workers:
    def parse(self, work: Callable[[Task], Result], tasks: list[Task]) -> Iterator[Result]:
        """For work that holds Python's interpreter lock."""
        if len(tasks) <= 2:  # done before a process would have started
            yield from map(work, tasks)
            return
        count = min(_cores(), len(tasks), MAX_PROCESSES)
        pool = _process_pool(count)
        try:
            yield from _in_order(pool, work, tasks, ahead=4 * count)
        except BrokenExecutor:
            raise TryLater("a worker process was killed, perhaps for lack of memory") from None
        finally:
            pool.shutdown()

    def compute(self, work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """For work that is done inside Polars and Arrow."""
        with ThreadPoolExecutor(2) as pool:
            yield from _in_order(pool, work, tasks, ahead=2)

    def close(self) -> None:
        pass


class Cluster(Workers):
    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise UsageError("--scheduler needs Dask: pip install 'pi-replay[dask]'") from None
        self._address = address
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except ValueError as error:
            raise UsageError(f"--scheduler {address}: {error}") from None
        except OSError:
            raise TryLater(f"no Dask scheduler answers at {address}") from None
        try:
            self._client.wait_for_workers(1, timeout=CONNECT_SECONDS)
            self._check_versions()
        except TimeoutError:
            self.close()
            raise TryLater(f"the Dask scheduler at {address} has no workers") from None

    def _check_versions(self) -> None:
        def version() -> str:  # local, so that it travels whole to a worker that lacks replay
            import replay

            return replay.__version__

        for worker, found in self._client.run(version, on_error="return").items():
            if found != __version__:
                self.close()
                has = f"replay {found}" if isinstance(found, str) else "no replay"
                raise ReplayError(f"Dask worker {worker} has {has}. Install {__version__} there")

    def parse(self, work: Callable[[Task], Result], tasks: list[Task]) -> Iterator[Result]:
        return self.compute(work, tasks)

    def compute(self, work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        from concurrent.futures import CancelledError

        import distributed

        lost = distributed.KilledWorker, distributed.comm.CommClosedError, CancelledError
        try:
            threads = sum(self._client.nthreads().values())
            pool = self._client.get_executor(pure=False)
            yield from _in_order(pool, work, tasks, ahead=max(2, threads))
        except lost as error:
            raise TryLater(f"the Dask cluster at {self._address} failed: {error}") from None

    def close(self) -> None:
        self._client.close()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _process_pool(count: int) -> Executor:
    """Forking saves a tenth of a first report, but is safe only before any thread has started."""
    native_threads = "polars" in sys.modules or "replay.sources.remote" in sys.modules
    if sys.platform == "linux" and threading.active_count() == 1 and not native_threads:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context

        return ProcessPoolExecutor(count, get_context("fork"), _start_worker, (os.getpid(),))
    # Unlike multiprocessing's own `spawn`, loky does not run the caller's script again.
    import loky

    pool: Executor = loky.ProcessPoolExecutor(
        count, initializer=_start_worker, initargs=(os.getpid(),)
    )
    return pool


def _start_worker(parent: int) -> None:
    gc.disable()  # parsing makes no cycles
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def die_with_parent() -> None:
        """A worker that outlived a killed parent would wait for ever, holding the store's lock."""
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=die_with_parent, daemon=True).start()


def _in_order(
    pool: Executor, work: Callable[[Task], Result], tasks: Iterable[Task], ahead: int
) -> Iterator[Result]:
    """`Executor.map`, but with few results waiting, so that memory stays flat."""
    running: deque[Future[Any]] = deque()
    try:
        for task in tasks:
            running.append(pool.submit(work, task))
            if len(running) >= ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()
