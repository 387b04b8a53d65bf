"""Where batches run: in threads of this process, or in worker processes."""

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

from replay.errors import TryLater

Task = TypeVar("Task")
Result = TypeVar("Result")
MAX_PROCESSES = 8


class Workers:
    def parse(self, work: Callable[[Task], Result], tasks: list[Task]) -> Iterator[Result]:
        """Maps `work` over the tasks in processes, for work that holds the interpreter lock."""
        if len(tasks) <= 2:  # done before a process would have started
            yield from map(work, tasks)
            return
        count = min(_cores(), len(tasks), MAX_PROCESSES)
        pool = _process_pool(count)
        try:
            yield from self._in_order(pool, work, tasks, ahead=4 * count)
        except BrokenExecutor:
            raise TryLater("a worker process was killed, perhaps for lack of memory") from None
        finally:
            pool.shutdown()

    def compute(
        self, work: Callable[[Task], Result], tasks: Iterable[Task], threads: int = 2
    ) -> Iterator[Result]:
        """Maps `work` over the tasks in threads, for work that is done inside Polars and Arrow."""
        with ThreadPoolExecutor(threads) as pool:
            yield from self._in_order(pool, work, tasks, ahead=2)

    def _result(self, future: Future[Result]) -> Result:
        return future.result()

    def _in_order(
        self, pool: Executor, work: Callable[[Task], Result], tasks: Iterable[Task], ahead: int
    ) -> Iterator[Result]:
        """`Executor.map`, but with few results waiting, so that memory stays flat."""
        running: deque[Future[Any]] = deque()
        try:
            for task in tasks:
                running.append(pool.submit(work, task))
                if len(running) >= ahead:
                    yield self._result(running.popleft())
            while running:
                yield self._result(running.popleft())
        finally:
            for future in running:
                future.cancel()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _process_pool(count: int) -> Executor:
    """A pool of `count` processes: forked where that is safe, and else started by loky.

    Forking saves a tenth of a first report, but is safe only before any thread has started.
    """
    if sys.platform == "linux" and len(os.listdir("/proc/self/task")) == 1:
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
    os.environ["POLARS_MAX_THREADS"] = "1"  # there is a process for each core already
    os.environ["_RJEM_MALLOC_CONF"] = "dirty_decay_ms:5000"  # Polars keeps pages for the next task
    gc.disable()  # parsing makes no cycles
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def die_with_parent() -> None:
        """Exits this worker once its parent has gone.

        A worker that outlived a killed parent would wait for ever, holding the store's lock.
        """
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        threading.Thread(target=die_with_parent, daemon=True).start()
