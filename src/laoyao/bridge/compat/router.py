"""A workaround for the scale of the routers' auxiliary losses."""

from collections.abc import Callable

import torch

from laoyao.utils.dependencies import is_core_older_than


def scale_router_losses() -> None:
    """Correct the scale of the load-balancing loss and the z-loss on Core 0.18.

    With a per-token loss, that release weights both by one rank's token count. Tensor and context parallelism split
    the tokens, so both losses are too small by a factor of tensor_parallel * context_parallel.
    """
    if not is_core_older_than(0, 19):
        return
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler

    original_calculate_loss = schedules.forward_step_calc_loss

    def calculate_loss_and_rescale(
        model: torch.nn.Module,
        output: torch.Tensor,
        loss_function: Callable[..., object],
        config: TransformerConfig,
        *args: object,
        **kwargs: object,
    ) -> object:
        # This call resets the scale, so the factor does not accumulate over micro-batches.
        result = original_calculate_loss(model, output, loss_function, config, *args, **kwargs)
        split_count = config.tensor_model_parallel_size * config.context_parallel_size
        if config.calculate_per_token_loss and config.num_moe_experts and split_count > 1:
            MoEAuxLossAutoScaler.main_loss_backward_scale.mul_(split_count)
        return result

    schedules.forward_step_calc_loss = calculate_loss_and_rescale
