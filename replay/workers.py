"""Where batches run: in this process, in local worker processes, or on a Dask cluster."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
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
        # Unlike multiprocessing, loky neither forks nor runs the caller's script again.
        import loky

        count = min(loky.cpu_count(), len(tasks), MAX_PROCESSES)
        pool = loky.ProcessPoolExecutor(count, initializer=gc.disable)  # parsing makes no cycles
        try:
            yield from _in_order(pool, work, tasks, ahead=3 * count)
        except loky.BrokenProcessPool:
            raise TryLater("a worker process was killed, perhaps for lack of memory") from None
        finally:
            pool.shutdown(kill_workers=True)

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


def _in_order(
    pool: Executor, work: Callable[[Task], Result], tasks: Iterable[Task], ahead: int
) -> Iterator[Result]:
    """`Executor.map`, but with few results waiting, so that memory stays flat."""
    running: deque[Future[Any]] = deque()
    for task in tasks:
        running.append(pool.submit(work, task))
        if len(running) >= ahead:
            yield running.popleft().result()
    while running:
        yield running.popleft().result()
