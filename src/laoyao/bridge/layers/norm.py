"""RMSNorm for the `torch` layers."""

import torch
import torch.nn.functional as F
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor


class RMSNorm(torch.nn.RMSNorm):
    """PyTorch's RMSNorm. Unlike Megatron's wrapper of the same module, it supports sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # Megatron all-reduces the gradients of parameters with this attribute over the tensor-parallel ranks.
        vars(self.weight).update(sequence_parallel=config.sequence_parallel)


@torch.compile
def _apply_rms_norm(hidden_states: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    return F.rms_norm(hidden_states, weight.shape, weight, eps)


class FusedRMSNorm(RMSNorm):
    """RMSNorm as a single kernel."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Normalize `hidden_states` [..., hidden_size] over its last dimension."""
        if hidden_states.is_cuda:  # PyTorch's CUDA implementation is already fused
            return super().forward(hidden_states)
        return _apply_rms_norm(hidden_states, self.weight, self.eps)
