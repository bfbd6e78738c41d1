"""The one collective that Laoyao adds to a step. It carries the metrics, and the flags that all ranks must agree on.

All of those values are known when the backward pass ends. The all-reduce and the copy to the host are therefore queued
before the optimizer's kernels. Megatron then waits for the gradient norm, so when the step ends the copy is complete,
and reading it does not delay the next step.
"""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback, CallbackContext
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from laoyao.bridge.callbacks.state import LoopState, StepTotals
from laoyao.bridge.forward_step import ForwardStep
from laoyao.run.record import RunRecord
from laoyao.utils.device import get_device


class ReductionCallback(Callback):
    """Sums each step's values over all ranks, and stores the result in the `LoopState`.

    `is_stop_requested` returns whether this rank has a reason to stop after the given step.
    """

    def __init__(
        self,
        record: RunRecord,
        loop_state: LoopState,
        forward_step: ForwardStep,
        is_stop_requested: Callable[[int], bool],
    ) -> None:
        model = record.recipe.model
        self.loop_state = loop_state
        self.forward_step = forward_step
        self.is_stop_requested = is_stop_requested
        self.moe_layers = sorted(model.moe_layers)
        self.device = get_device()
        self.tokens_per_expert = torch.zeros(
            len(self.moe_layers), model.experts, dtype=torch.float64, device=self.device
        )
        self.copy_event = torch.cuda.Event() if self.device.type == "cuda" else None

    def on_train_start(self, context: CallbackContext) -> None:
        """Count each router's tokens with a hook, and start the reduction before each optimizer step."""
        self.loop_state.step = context.state.train_state.step
        for model_chunk in context.model:
            for module in model_chunk.modules():
                if isinstance(module, TopKRouter):
                    moe_layer_index = self.moe_layers.index(module.layer_number - 1)  # layer_number starts at 1
                    module.register_forward_hook(partial(self._count_routed_tokens, moe_layer_index))
        # Bridge has no callback between the backward pass and the optimizer.
        context.optimizer.step = partial(self._reduce_and_step, context.optimizer.step)

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Read the sums, and advance the step."""
        if self.copy_event is not None:
            self.copy_event.synchronize()
        values = self.host_buffer.tolist()
        scalar_count = len(values) - self.tokens_per_expert.numel()
        loss_sum, loss_token_count, balancing_loss, z_loss, pair_count, stop_count, overdue_count = values[
            :scalar_count
        ]
        expert_count = self.tokens_per_expert.shape[1]
        layer_starts = range(scalar_count, len(values), expert_count)

        loop_state = self.loop_state
        loop_state.step = context.state.train_state.step + 1
        loop_state.totals = StepTotals(
            loss=loss_sum / max(loss_token_count, 1),
            load_balancing_loss=balancing_loss,
            z_loss=z_loss,
            attention_pair_count=pair_count,
            tokens_per_expert=[values[start : start + expert_count] for start in layer_starts],
        )
        loop_state.should_stop = stop_count > 0
        loop_state.is_save_overdue = overdue_count > 0

    def _count_routed_tokens(
        self, moe_layer_index: int, _router: TopKRouter, _inputs: object, output: tuple[Tensor, Tensor]
    ) -> None:
        if torch.is_grad_enabled():  # excludes validation, and the first pass of a recomputed layer
            _, routing_map = output  # bool [token_count, expert_count]
            self.tokens_per_expert[moe_layer_index] += routing_map.sum(dim=0)

    def _reduce_and_step(self, run_optimizer_step: Callable[[], object]) -> object:
        buffer = torch.cat([self._collect_scalars(), self.tokens_per_expert.flatten()])
        self.tokens_per_expert.zero_()
        dist.all_reduce(buffer)  # NCCL only queues it
        self.host_buffer = buffer.to("cpu", non_blocking=True)
        if self.copy_event is not None:
            self.copy_event.record()
        return run_optimizer_step()

    def _collect_scalars(self) -> Tensor:
        """Return this rank's scalars in the order that `on_train_step_end` reads them."""
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        router_losses = get_moe_metrics_tracker().metrics
        balancing_losses = [entry.values.sum() for name, entry in router_losses.items() if "balancing" in name]
        z_loss = router_losses["z_loss"].values.sum() if "z_loss" in router_losses else zero
        counters = self.forward_step.reset_counters()
        scalars = [
            sum(counters.loss_sums, zero),  # only the last pipeline stage has any
            sum(counters.loss_token_counts, zero),
            sum(balancing_losses, zero),
            z_loss,
            counters.attention_pair_count,
            self.is_stop_requested(self.loop_state.step + 1),
            time.monotonic() > self.loop_state.save_deadline,  # the ranks' clocks differ
        ]
        # Adding a number to `zero` passes it as a kernel argument. `torch.tensor` would wait for the GPU to copy it.
        return torch.stack([zero + scalar for scalar in scalars])
