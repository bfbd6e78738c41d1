"""The interface for running a model on many sequences that are packed into one row, without padding.

The caller supplies the attention function, so that evaluation can share a prompt between its continuations and the
server can use a KV cache.
"""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from laoyao.cpu.onednn import apply_linear

# Takes the layer index and the query, key and value [1, head_count, token_count, head_dim], where key and value have
# one head for each query group. Returns the attention output in the shape of the query.
AttentionFunction = Callable[[int, Tensor, Tensor, Tensor], Tensor]

# The tokens and vocabulary entries in one block of logits. The CPU's block fits in its cache.
CPU_LOGITS_BLOCK_SHAPE = (256, 2048)
GPU_LOGITS_BLOCK_SHAPE = (2048, 2**20)


class PackedModel(Protocol):
    """A decoder whose attention the caller supplies, and its output projection."""

    lm_head_weight: Tensor  # [vocab_size, hidden_size]

    def __call__(self, input_ids: Tensor, position_ids: Tensor, attention_function: AttentionFunction) -> Tensor:
        """Return the final hidden states [token_count, hidden_size] for the ids [token_count]."""


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute grouped-query attention on tensors of [1, head_count, token_count, head_dim].

    `mask` [query_count, key_count] is True where a query attends to a key. Without it, the attention is causal.
    """
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)


def compute_log_likelihoods(hidden_states: Tensor, lm_head_weight: Tensor, target_ids: Tensor) -> Tensor:
    """Return the fp32 log-probabilities of `target_ids` [token_count] given `hidden_states` [token_count, hidden_size].

    Only one block of logits is in memory at a time.
    """
    token_block_size, vocab_block_size = GPU_LOGITS_BLOCK_SHAPE if hidden_states.is_cuda else CPU_LOGITS_BLOCK_SHAPE
    token_blocks = zip(hidden_states.split(token_block_size), target_ids.split(token_block_size), strict=True)
    log_likelihoods = [
        _compute_block_log_likelihoods(block_states, lm_head_weight, block_target_ids, vocab_block_size)
        for block_states, block_target_ids in token_blocks
    ]
    return torch.cat(log_likelihoods)


def _compute_block_log_likelihoods(
    hidden_states: Tensor, lm_head_weight: Tensor, target_ids: Tensor, vocab_block_size: int
) -> Tensor:
    target_block_indices = target_ids[:, None] // vocab_block_size
    target_offsets = target_ids[:, None] % vocab_block_size
    # Every vocabulary block contributes the logit at the target's offset. The target's block is selected afterwards.
    candidate_logits = []
    block_logsumexps = []
    for weight_block in lm_head_weight.split(vocab_block_size):
        logits = apply_linear(hidden_states, weight_block).float()
        candidate_logits.append(logits.gather(1, target_offsets.clamp(max=len(weight_block) - 1)))
        row_max = logits.amax(dim=1, keepdim=True)
        exp_sum = logits.sub_(row_max).exp_().sum(dim=1, keepdim=True)
        block_logsumexps.append(exp_sum.log_().add_(row_max))
    target_logits = torch.cat(candidate_logits, dim=1).gather(1, target_block_indices)[:, 0]
    return target_logits - torch.cat(block_logsumexps, dim=1).logsumexp(dim=1)
