"""Configures Bridge's validation, and collects its losses."""

import math
from collections.abc import Mapping, Sequence

import torch.distributed as dist
from megatron.bridge.training.callbacks import Callback, CallbackContext

from laoyao.bridge.callbacks.state import LoopState, ValidationScore
from laoyao.bridge.forward_step import LM_LOSS_KEY, SPLIT_LOSS_KEY
from laoyao.data.validation_set import SPLIT_CATEGORY_PREFIX

MAX_LOG_PERPLEXITY = 80  # prevents an overflow in exp()


class ValidationCallback(Callback):
    """Validates without token dropping, and adds the losses of `categories` to the latest step's metrics."""

    def __init__(self, loop_state: LoopState, categories: Sequence[str]) -> None:
        self.categories = categories
        self.loop_state = loop_state
        self.training_capacity_factor: float | None = None

    def on_eval_start(self, context: CallbackContext) -> None:
        """Disable token dropping: an item's loss would depend on its batch, and an exported model drops no tokens."""
        model_config = context.state.cfg.model
        self.training_capacity_factor = model_config.moe_expert_capacity_factor
        model_config.moe_expert_capacity_factor = None

    def on_eval_end(self, context: CallbackContext) -> None:
        """Restore the capacity factor, and store each set's overall score and its categories'."""
        context.state.cfg.model.moe_expert_capacity_factor = self.training_capacity_factor
        losses = _broadcast_losses(context)
        row = self.loop_state.metrics
        heldout_losses = {"overall": losses[LM_LOSS_KEY]}
        split_losses = {"overall": losses.get(SPLIT_LOSS_KEY, math.nan)}
        for name in self.categories:
            set_losses = split_losses if name.startswith(SPLIT_CATEGORY_PREFIX) else heldout_losses
            category = name.removeprefix(SPLIT_CATEGORY_PREFIX)
            set_losses[f"category {category}" if category == "overall" else category] = losses[f"{LM_LOSS_KEY}/{name}"]
        if len(heldout_losses) > 1:
            row["val_loss"] = heldout_losses["overall"]
            row["validation"] = _create_scores(heldout_losses)
        if len(split_losses) > 1:
            row["split_loss"] = split_losses["overall"]
            row["split_validation"] = _create_scores(split_losses)

    def on_train_end(self, context: CallbackContext) -> None:
        """Skip Bridge's final validation if the last step has been validated, or if no step was trained."""
        row = self.loop_state.metrics
        if "validation" in row or "split_validation" in row or not row:
            context.state.train_state.do_valid = False


def _create_scores(losses: Mapping[str, float]) -> dict[str, ValidationScore]:
    return {name: {"loss": loss, "ppl": math.exp(min(loss, MAX_LOG_PERPLEXITY))} for name, loss in losses.items()}


def _broadcast_losses(context: CallbackContext) -> dict[str, float]:
    """Return the validation losses of the last rank, since only the last pipeline stage has them."""
    local_losses = context.total_loss_dict or {}
    objects = [{key: float(loss) for key, loss in local_losses.items()}]
    dist.broadcast_object_list(objects, src=dist.get_world_size() - 1)
    return objects[0]
