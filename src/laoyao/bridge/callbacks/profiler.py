"""Profiles training steps on request, for `laoyao profile` and the benchmark."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback, CallbackContext
from torch.autograd.profiler_util import FunctionEventAvg

from laoyao.bridge.callbacks.state import LoopState
from laoyao.errors import UserError
from laoyao.run.directory import RunDirectory
from laoyao.run.profile import (
    SUMMARY_FILE,
    TABLE_FILE,
    TRACE_FILE,
    KernelTiming,
    Profile,
    get_profile_directory,
    read_profile_request,
)
from laoyao.utils.files import write_atomically, write_record, write_text
from laoyao.utils.logging import logger

WARMUP_STEPS = 2  # the first steps after a start compile their kernels
MAX_NAME_LENGTH = 160
COLLECTIVE_PREFIX = "c10d::"
SYNCHRONIZING_CALLS = ("cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize")


class ProfilerCallback(Callback):
    """Runs PyTorch's profiler on rank 0 when the run directory contains a request."""

    def __init__(self, run: RunDirectory, loop_state: LoopState) -> None:
        self.run = run
        self.loop_state = loop_state
        self.profiler: torch.profiler.profile | None = None
        self.warmup_end_step = 0
        self.first_step = 0
        self.last_step = 0
        self.start_time = 0.0

    def on_train_start(self, context: CallbackContext) -> None:
        """Exclude the warm-up steps from profiling."""
        self.warmup_end_step = self.loop_state.step + WARMUP_STEPS

    def on_train_step_start(self, context: CallbackContext) -> None:
        """Start the profiler if a request is due."""
        completed_steps = self.loop_state.step
        if self.profiler is not None or dist.get_rank() != 0 or completed_steps < self.warmup_end_step:
            return
        with self._log_failure():
            request = read_profile_request(self.run)
            if request is None or completed_steps < request.after_step:
                return
            self.first_step = completed_steps + 1
            self.last_step = min(completed_steps + request.step_count, context.state.cfg.train.train_iters)
            self.profiler = torch.profiler.profile()
            self.profiler.start()
            self.start_time = time.perf_counter()

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Write the profile after its last step, or earlier if the run is stopping."""
        if self.profiler is None or not (self.loop_state.should_stop or self.loop_state.step == self.last_step):
            return
        elapsed_seconds = time.perf_counter() - self.start_time
        with self._log_failure():
            self.profiler.stop()
            self._write_profile(self.profiler, elapsed_seconds)
            self._finish_request()

    @contextmanager
    def _log_failure(self) -> Iterator[None]:
        """A full disk or an unavailable CUPTI must not end the run."""
        try:
            yield
        except (OSError, RuntimeError, UserError) as error:
            logger.warning(f"the profile failed: {error}")
            self._finish_request()

    def _finish_request(self) -> None:
        self.profiler = None
        with suppress(OSError):
            self.run.profile_request.unlink(missing_ok=True)

    def _write_profile(self, profiler: torch.profiler.profile, elapsed_seconds: float) -> None:
        step_count = self.loop_state.step - self.first_step + 1
        events = profiler.key_averages()
        calls_per_step = {event.key: round(event.count / step_count, 2) for event in events}
        profile = Profile(
            first_step=self.first_step,
            step_count=step_count,
            step_milliseconds=1000 * elapsed_seconds / step_count,
            kernels=_list_kernel_timings(events, step_count),
            collectives={
                name.removeprefix(COLLECTIVE_PREFIX).strip("_"): count
                for name, count in calls_per_step.items()
                if name.startswith(COLLECTIVE_PREFIX)
            },
            host_synchronizations={
                name: calls_per_step[name] for name in SYNCHRONIZING_CALLS if name in calls_per_step
            },
        )
        directory = get_profile_directory(self.run, self.first_step)
        with write_atomically(directory, replace_directory=True) as temporary_directory:
            write_record(temporary_directory / SUMMARY_FILE, profile.to_dict())
            write_text(temporary_directory / TABLE_FILE, profile.format_report() + "\n")
            profiler.export_chrome_trace(str(temporary_directory / TRACE_FILE))
        logger.info(f"Wrote a profile to {directory}")


def _list_kernel_timings(events: list[FunctionEventAvg], step_count: int) -> tuple[KernelTiming, ...]:
    """Return the CUDA kernels, or without a GPU the CPU operators, with the largest total time first."""
    if torch.cuda.is_available():
        # An annotation spans kernels that are also listed individually.
        microseconds = {
            event: event.self_device_time_total
            for event in events
            if event.device_type == torch.profiler.DeviceType.CUDA and not event.is_user_annotation
        }
    else:
        microseconds = {event: event.self_cpu_time_total for event in events}
    return tuple(
        KernelTiming(
            name=str(event.key)[:MAX_NAME_LENGTH],
            calls=round(event.count / step_count, 2),
            milliseconds=round(microseconds[event] / 1000 / step_count, 3),
        )
        for event in sorted(microseconds, key=microseconds.__getitem__, reverse=True)
    )
