"""Runs the same batches on an existing Dask cluster."""

import logging
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait

from replay import __version__
from replay.errors import ReplayError, TryLater, UsageError, cause
from replay.runtime.workers import Result, Task, Workers

try:
    import distributed
except ImportError:
    raise UsageError("--scheduler needs Dask: pip install 'pi-replay[dask]'") from None

WAIT_SECONDS = 15
_LOST = (
    distributed.KilledWorker,
    distributed.client.ClosedClientError,
    distributed.comm.CommClosedError,
    CancelledError,
)


class Cluster(Workers):
    def __init__(self, address: str) -> None:
        self._address = address
        # It logs a traceback for each lost connection, which we tell of in one line.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        try:
            self._client = distributed.Client(address, timeout=WAIT_SECONDS, set_as_default=False)
        except ValueError as error:
            raise UsageError(f"--scheduler {address}: {error}") from None
        except OSError:
            raise TryLater(f"no Dask scheduler answers at {address}") from None
        try:
            self._require_workers()
            self._require_our_version()
        except ReplayError:
            self.close()
            raise

    def parse(self, work: Callable[[Task], Result], tasks: list[Task]) -> Iterator[Result]:
        return self.compute(work, tasks)

    def compute(
        self, work: Callable[[Task], Result], tasks: Iterable[Task], threads: int = 2
    ) -> Iterator[Result]:
        """As `Workers.compute`, but on all of the cluster's threads, whatever `threads` says."""
        try:
            on_cluster = sum(self._client.nthreads().values())
            pool = self._client.get_executor(pure=False)
            yield from self._in_order(pool, work, tasks, ahead=max(2, on_cluster))
        except _LOST as error:
            raise TryLater(f"the Dask cluster at {self._address} failed: {cause(error)}") from None

    def close(self) -> None:
        self._client.close()

    def _result(self, future: Future[Result]) -> Result:
        """Waits for a result, and raises `TryLater` if the cluster has no workers left.

        Dask itself would wait for ever once its last worker is gone.
        """
        while wait([future], WAIT_SECONDS).not_done:
            self._require_workers()
        return future.result()

    def _require_workers(self) -> None:
        try:
            self._client.wait_for_workers(1, timeout=WAIT_SECONDS)
        except (OSError, AttributeError):  # the second, once the client has lost its scheduler
            raise TryLater(f"the Dask cluster at {self._address} has no workers") from None

    def _require_our_version(self) -> None:
        def version() -> str:  # local, so that it travels whole to a worker that lacks replay
            import replay

            return replay.__version__

        for worker, found in self._client.run(version, on_error="return").items():
            if found != __version__:
                has = f"replay {found}" if isinstance(found, str) else "no replay"
                raise ReplayError(f"Dask worker {worker} has {has}. Install {__version__} there")
