"""Run tokenization tasks on threads or processes, and retry those that another process has leased."""

import math
import multiprocessing
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool

from laoyao.data.corpus_reader import READ_ERRORS
from laoyao.errors import UserError
from laoyao.utils.formatting import format_count
from laoyao.utils.processes import get_core_count, set_parent_death_signal
from laoyao.utils.progress import ProgressBar

MIN_BYTES_PER_PROCESS = 2**28  # each process loads the tokenizer again, which a smaller input does not amortize
THREAD_COUNT = 2  # one thread does I/O while the other encodes; more would contend for the GIL
MIN_SPLITS_FOR_SERIAL_ENGINE = 8  # with fewer, a core would be idle for much of the last split
LEASE_RETRY_SECONDS = 0.2


def _initialize_worker(parent_pid: int, thread_count: int) -> None:
    set_parent_death_signal(parent_pid)
    os.environ["RAYON_NUM_THREADS"] = str(thread_count)
    os.environ["FASTOKENS_BPE_THREADS"] = str(thread_count)


def _create_executor(requested_workers: int | None, split_count: int, total_bytes: int) -> tuple[Executor, int]:
    """Return an executor and its worker count. Threads suffice for few workers, as the engine uses all cores."""
    core_count = get_core_count()
    if requested_workers:
        process_count = min(requested_workers, split_count)
        thread_count = 1
    else:
        process_count = min(core_count, total_bytes // MIN_BYTES_PER_PROCESS, split_count)
        thread_count = THREAD_COUNT
    if not requested_workers and core_count <= THREAD_COUNT and split_count >= MIN_SPLITS_FOR_SERIAL_ENGINE:
        # One split per thread avoids the synchronization of the engine's pool. The extra thread overlaps fsync.
        os.environ["FASTOKENS_BPE_THREADS"] = "1"
        return ThreadPoolExecutor(core_count + 1), core_count + 1
    if process_count <= thread_count:
        return ThreadPoolExecutor(thread_count), thread_count
    executor = ProcessPoolExecutor(
        process_count,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_initialize_worker,
        initargs=(os.getpid(), math.ceil(core_count / process_count)),
    )
    return executor, process_count


class WorkerPool:
    """Workers that suffice for input splits of `split_sizes`, in bytes."""

    def __init__(self, requested_workers: int | None, split_sizes: Sequence[int]) -> None:
        self._executor, self._worker_count = _create_executor(requested_workers, len(split_sizes), sum(split_sizes))

    def close(self) -> None:
        """Wait for the running tasks, and end the workers."""
        self._executor.shutdown()

    def run_tasks[T](
        self, title: str, sizes: Sequence[int], create_task: Callable[[int], Callable[[], T | None]]
    ) -> list[T | Exception]:
        """Run a task for each of `sizes`, in bytes, and return each one's result or read error.

        `create_task` is called with an index only when a worker is idle. A task that returns None is retried.
        """
        if not sizes:
            return []
        results: dict[int, T | Exception] = {}
        queue = deque(range(len(sizes)))
        running: dict[Future[T | None], int] = {}
        retry_indices: list[int] = []
        total_bytes = sum(sizes)
        completed_bytes = 0
        start_time = time.monotonic()
        with ProgressBar(title, total_bytes) as progress_bar:
            while len(results) < len(sizes):
                if not queue and not running:
                    time.sleep(LEASE_RETRY_SECONDS)
                    queue.extend(retry_indices)
                    retry_indices.clear()
                while queue and len(running) < self._worker_count:
                    index = queue.popleft()
                    running[self._executor.submit(create_task(index))] = index
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index = running.pop(future)
                    result = _get_result(future)
                    if result is None:
                        retry_indices.append(index)
                        continue
                    results[index] = result
                    completed_bytes += sizes[index]
                    throughput = completed_bytes / (time.monotonic() - start_time) / 1e6
                    detail = f"{format_count(completed_bytes)} of {format_count(total_bytes)} bytes"
                    progress_bar.update(completed_bytes, f"{detail}, {throughput:.0f} MB/s")
        return [results[index] for index in range(len(sizes))]


def _get_result[T](future: Future[T]) -> T | Exception:
    try:
        return future.result()
    except BrokenProcessPool:
        raise UserError(
            "a worker process was killed, possibly because it ran out of memory; run again with fewer --workers"
        ) from None
    except READ_ERRORS as error:
        return error


def raise_first_error[T](results: Sequence[T | Exception]) -> list[T]:
    """Return the results of tasks that must all succeed."""
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [result for result in results if not isinstance(result, Exception)]
