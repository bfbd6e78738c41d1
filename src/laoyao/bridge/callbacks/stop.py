"""Decides after each step whether the run stops."""

import math
import time
from collections.abc import Callable

import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback, CallbackContext

from laoyao.bridge.callbacks.state import LoopState
from laoyao.run.directory import RunDirectory
from laoyao.run.record import RunRecord


class StopCallback(Callback):
    """Makes Bridge save and exit after a signal, `laoyao stop`, `--stop-at` or the time limit."""

    def __init__(
        self, run: RunDirectory, record: RunRecord, loop_state: LoopState, has_stop_signal: Callable[[], bool]
    ) -> None:
        self.run = run
        self.attempt = record.attempts[-1]
        self.loop_state = loop_state
        self.has_stop_signal = has_stop_signal

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Stop all ranks if any rank has a stop request."""
        loop_state = self.loop_state
        train_config = context.state.cfg.train
        if loop_state.should_stop and loop_state.step != train_config.train_iters:
            # Bridge saves and exits at multiples of exit_interval, and this step is a multiple of itself.
            train_config.exit_interval = loop_state.step

    def is_stop_requested(self, step: int) -> bool:
        """Return whether this rank has a reason to stop after `step`."""
        if self.has_stop_signal() or step == self.attempt.stop_at:
            return True
        if dist.get_rank() != 0:
            return False
        deadline = self.attempt.deadline or math.inf
        return self.run.stop_file.exists() or time.time() > deadline
