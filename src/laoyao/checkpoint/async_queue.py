"""The asynchronous save queue of nvidia-resiliency-ext (NVRx), with a timeout on every wait.

A rank keeps its staged tensors until they are written. If its writer process dies or times out, the rank writes them
itself, so no checkpoint is lost and the other ranks are unaffected.
"""

import os
import pickle
import queue
import signal
import sys
import time
from multiprocessing.process import BaseProcess
from types import ModuleType
from unittest import mock

from nvidia_resiliency_ext.checkpointing.async_ckpt import filesystem_async
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue, AsyncRequest, PersistentAsyncCaller

from laoyao.checkpoint.staging import StagedWrite, StagingBuffer
from laoyao.utils.logging import NO_TERMINAL_PREFIX, logger
from laoyao.utils.processes import set_parent_death_signal

POLL_SECONDS = 0.05
DEFAULT_TIMEOUT_SECONDS = 600.0
EXIT_TIMEOUT_SECONDS = 10.0


def _initialize_writer(parent_pid: int) -> None:
    """Make the writer process die with its rank, and exit on a signal without a traceback in the rank's log."""
    set_parent_death_signal(parent_pid)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_DFL)


class SupervisedCaller(PersistentAsyncCaller):
    """One writer process. It is not used again after it has failed, since its queues may be corrupt."""

    process: BaseProcess | None

    def __init__(self, buffer: StagingBuffer, timeout_seconds: float) -> None:
        super().__init__(cpu_shm_mode=True)  # the writer then creates no CUDA context
        self.buffer = buffer
        self.timeout_seconds = timeout_seconds
        self._pending_write: StagedWrite | None = None

    def start_writer(self) -> None:
        """Start the writer process."""
        # A spawned process imports the main script, and a user's may have no `__main__` guard.
        with mock.patch.dict(sys.modules, __main__=ModuleType("__main__")):
            self._start_worker(int(os.environ.get("RANK", 0)))
        self.queue.put(AsyncRequest(_initialize_writer, (os.getpid(),), [], call_idx=-1))

    def schedule_async_call(self, request: AsyncRequest) -> None:
        """Stage the request's tensors, and pass them to the writer process if there is one."""
        if request.async_fn is None:  # this rank has nothing to write
            return
        rank, _, self._result_queue = request.async_fn_args
        self._pending_write = self.buffer.stage_tensors(rank, request.preload_fn, request.async_fn)
        self._call_index = request.call_idx
        self._deadline = time.monotonic() + self.timeout_seconds
        if self.process is not None:
            self.queue.put(AsyncRequest(self._pending_write.write_in_worker, (), [], call_idx=request.call_idx))
        self._poll_pending_write()

    def is_current_async_call_done(self, blocking: bool = False, no_dist: bool = False) -> bool:
        """Return whether every rank has written its files. With `blocking`, wait for this rank's."""
        self._poll_pending_write()
        while blocking and self._pending_write is not None:
            time.sleep(POLL_SECONDS)
            self._poll_pending_write()
        is_writing = self._pending_write is not None
        if no_dist:
            return not is_writing
        return bool(self.sync_all_async_calls(int(is_writing)))

    def _poll_pending_write(self) -> None:
        """Collect the writer's result if it is ready. Without a working writer, write in this process."""
        if self._pending_write is None:
            return
        if self.process is None:
            result = self._pending_write.write_files(self.buffer.memory)
        elif self._has_completed():
            result = pickle.loads(self._pending_write.result_path.read_bytes())
        else:
            failure = self._describe_failure(self.process)
            if failure is None:  # the writer is still writing
                return
            message = f"The checkpoint writer of rank {self._pending_write.rank} {failure}; saving synchronously"
            logger.warning(message, extra=NO_TERMINAL_PREFIX)
            self.close()
            result = self._pending_write.write_files(self.buffer.memory)
        self._result_queue.put(result)
        self._pending_write = None

    def _has_completed(self) -> bool:
        """Drain NVRx's completion queue, and return whether it contained the pending call."""
        try:
            while self.comp_q.get_nowait() != self._call_index:
                pass
        except queue.Empty:
            return False
        return True

    def _describe_failure(self, writer: BaseProcess) -> str | None:
        if not writer.is_alive():
            return f"exited with status {writer.exitcode}"
        if time.monotonic() > self._deadline:
            return f"did not finish within {self.timeout_seconds:.0f} s"
        return None

    def close(self, abort: bool = False) -> None:
        """Kill the writer process. It has no state that needs an orderly exit."""
        if self.process is not None:
            self.queue.cancel_join_thread()
            self.process.kill()
            self.process.join(EXIT_TIMEOUT_SECONDS)
            self.process = None


class SupervisedQueue(AsyncCallsQueue):
    """Bridge's queue of saves. At most one is pending, so host memory contains one copy of the checkpoint."""

    def __init__(self) -> None:
        super().__init__(persistent=True)
        self.timeout_seconds = DEFAULT_TIMEOUT_SECONDS
        self.synchronous = False
        """Whether to save without the writer process. It is set for the last save before the run exits."""
        self._buffer = StagingBuffer()
        # NVRx's own results queue lives in a manager process, which a signal to the job would kill too.
        filesystem_async._results_queue = queue.Queue()
        self._get_async_caller()  # the writer imports torch while the model is built

    def _get_async_caller(self) -> SupervisedCaller:
        caller: SupervisedCaller | None = self.persistent_caller
        if caller is None or caller.process is None:
            caller = SupervisedCaller(self._buffer, self.timeout_seconds)
            if not self.synchronous:
                caller.start_writer()
        elif self.synchronous:
            caller.close()
        caller.timeout_seconds = self.timeout_seconds
        self.persistent_caller: SupervisedCaller | None = caller
        return caller

    def schedule_async_request(self, async_request: AsyncRequest) -> int:
        """Finish the previous save, and begin this one."""
        self.maybe_finalize_async_calls(blocking=True)
        return super().schedule_async_request(async_request)

    def close(self, abort: bool = False) -> None:
        """Finish the pending save unless `abort` is set, and end the writer process."""
        super().close(abort)
        filesystem_async._results_queue = None

    def __del__(self) -> None:
        """Override NVRx's finalizer, which starts a collective although the other ranks may have exited."""
