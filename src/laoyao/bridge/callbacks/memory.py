"""Records the peak memory of training, which the planner uses to correct its estimates."""

import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback, CallbackContext

from laoyao.bridge.callbacks.state import LoopState
from laoyao.plan.memory import estimate_peak_memory
from laoyao.run.directory import RunDirectory
from laoyao.run.record import MemorySample, RunRecord
from laoyao.utils.device import get_device, get_peak_memory

STEPS_BEFORE_MEASUREMENT = 2


def record_memory_sample(run: RunDirectory, record: RunRecord, measured_bytes: int | None) -> None:
    """Append the estimated and the measured peak to memory.jsonl. `measured_bytes=None` means out of memory."""
    attempt = record.attempts[-1]
    breakdown = estimate_peak_memory(record.recipe, attempt.rank_count, on_gpu=get_device().type == "cuda")
    estimated_bytes = round(sum(breakdown.values()))
    run.append_memory_sample(
        MemorySample(hardware=attempt.hardware, estimated_bytes=estimated_bytes, measured_bytes=measured_bytes)
    )


class MemoryCallback(Callback):
    """Records rank 0's peak memory once in each attempt."""

    def __init__(self, run: RunDirectory, record: RunRecord, loop_state: LoopState) -> None:
        self.run = run
        self.record = record
        self.loop_state = loop_state
        self.measurement_step: int | None = None

    def on_train_start(self, context: CallbackContext) -> None:
        """Choose the step after which to measure."""
        self.measurement_step = self.loop_state.step + STEPS_BEFORE_MEASUREMENT

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Record the peak if this is the chosen step."""
        if self.loop_state.step == self.measurement_step and dist.get_rank() == 0:
            record_memory_sample(self.run, self.record, get_peak_memory())
