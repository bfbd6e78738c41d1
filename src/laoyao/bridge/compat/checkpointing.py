"""Workarounds for saving checkpoints."""

from torch import Tensor

from laoyao.utils.dependencies import is_core_older_than


def supervise_checkpoint_writer() -> None:
    """Replace Bridge's queue of asynchronous saves with `SupervisedQueue`.

    Bridge's writer process needs a system call that Docker denies, and a rank waits for a dead writer with no timeout.
    """
    from megatron.bridge.training.state import GlobalState

    original_initialize = GlobalState.initialize_async_checkpoint_worker

    def initialize_async_checkpoint_worker(state: GlobalState) -> None:
        config = state.cfg.checkpoint
        if config.async_save and config.async_strategy == "nvrx" and state.async_calls_queue is None:
            from laoyao.checkpoint.async_queue import SupervisedQueue  # imports nvidia-resiliency-ext

            state._async_calls_queue = SupervisedQueue()
        original_initialize(state)

    GlobalState.initialize_async_checkpoint_worker = initialize_async_checkpoint_worker


def accept_empty_fp8_state() -> None:
    """Let Megatron-Core before 0.21 save Transformer Engine's grouped experts in FP8.

    Current scaling has no state, so TE 2.16.1 returns an empty `_extra_state`. Core fails to split that by expert.
    """
    from megatron.core.extensions.transformer_engine import TEGroupedLinear

    if TEGroupedLinear is None or not is_core_older_than(0, 21):
        return
    original_split = TEGroupedLinear._split_extra_state

    def split_extra_state(self: TEGroupedLinear, state: object) -> list[object]:
        if isinstance(state, Tensor) and state.numel() == 0:
            return [state] * self.num_gemms
        return original_split(self, state)

    TEGroupedLinear._split_extra_state = split_extra_state
