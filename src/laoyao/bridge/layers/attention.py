"""Causal attention on PyTorch's flash kernels, over full sequences or within packed documents."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.enums import AttnBackend
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from laoyao.cpu.attention import compute_blocked_attention

CAUSAL_WINDOW = (-1, 0)  # every earlier key, and no later one

_run_varlen_attention = partial(varlen_attn, window_size=CAUSAL_WINDOW)
# torch 2.11 has no such parameter, and accepts grouped queries without it.
if "enable_gqa" in inspect.signature(varlen_attn).parameters:
    _run_varlen_attention = partial(_run_varlen_attention, enable_gqa=True)


def _compute_causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend over full sequences. Inputs and output are [batch, seq, heads, head_dim]."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).transpose(1, 2)


def _compute_packed_attention(query: Tensor, key: Tensor, value: Tensor, packed_seq_params: PackedSeqParams) -> Tensor:
    """Attend within documents. Inputs and output are [token_count, heads, head_dim]."""
    cu_seqlens = packed_seq_params.cu_seqlens_q
    if query.is_cuda and query.dtype != torch.float32:
        max_seqlen = packed_seq_params.max_seqlen_q
        return cast(Tensor, _run_varlen_attention(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen))

    # The variable-length kernel supports neither a CPU nor fp32, so each document is a separate call.
    document_lengths = cu_seqlens.diff().tolist()
    queries, keys, values = (tensor[None].split(document_lengths, dim=1) for tensor in (query, key, value))
    outputs = [_compute_causal_attention(*document) for document in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs, dim=1).squeeze(0)


def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, packed_seq_params: PackedSeqParams | None, blocked: bool = False
) -> Tensor:
    """Compute causal attention, within documents if `packed_seq_params` is given.

    RoPE depends only on relative positions, so positions need not restart at each document.

    Args:
        query: [batch, seq, query_heads, head_dim].
        key, value: [batch, seq, kv_heads, head_dim].
        packed_seq_params: The document bounds in the flattened [batch * seq] tokens.
        blocked: Use `cpu.attention` instead of PyTorch's kernels.

    Returns:
        [seq, batch, hidden_size], which is Megatron's layout.
    """
    batch_size, seq_length = query.shape[:2]
    if blocked:
        if packed_seq_params is None:
            cu_seqlens = list(range(0, batch_size * seq_length + 1, seq_length))
        else:
            cu_seqlens = packed_seq_params.cu_seqlens_q.tolist()
        output = compute_blocked_attention(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), cu_seqlens)
    elif packed_seq_params is None:
        output = _compute_causal_attention(query, key, value)
    else:
        query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
        output = _compute_packed_attention(query, key, value, packed_seq_params)
    return output.reshape(batch_size, seq_length, -1).transpose(0, 1).contiguous()


class FlashAttention(torch.nn.Module):
    """Replaces Megatron's core attention, which materializes the score matrix."""

    def __init__(self, config: TransformerConfig, **_: object) -> None:
        super().__init__()
        self.requires_flash_kernel = config.attention_backend == AttnBackend.flash and config.bf16

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _attention_mask: None,
        packed_seq_params: PackedSeqParams | None = None,
        **_: object,
    ) -> Tensor:
        """Map `query`, `key` and `value` [seq, batch, heads, head_dim] to [seq, batch, hidden_size]."""
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if self.requires_flash_kernel else nullcontext():
            return compute_attention(
                query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), packed_seq_params
            )


@torch.compile
def _split_qkv_and_apply_rope(qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return query, key and value as [batch, seq, heads, head_dim], with RoPE applied to the first two.

    `qkv` is [seq, batch, kv_heads, query_heads_per_kv_head + 2, head_dim]: each group has its query heads, then its key
    and its value. `cos` and `sin` are [seq, 1, head_dim / 2].
    """

    def apply_rope(heads: Tensor) -> Tensor:
        first_half, second_half = heads.float().chunk(2, dim=-1)
        rotated = torch.cat([first_half * cos - second_half * sin, second_half * cos + first_half * sin], dim=-1)
        return rotated.to(qkv.dtype)

    query, key, value = qkv.transpose(0, 1).split([qkv.shape[3] - 2, 1, 1], dim=3)
    return apply_rope(query.flatten(2, 3)), apply_rope(key.squeeze(3)), value.squeeze(3).contiguous()


@dataclass
class CustomAttentionParams(PackedSeqParams):
    """Passes the caller's attention function, such as the server's with its KV cache, to `FusedSelfAttention`."""

    attention_function: Callable[[int, Tensor, Tensor, Tensor], Tensor] | None = None
    """Maps (layer_index, query, key, value) to the output. The tensors are [batch, heads, seq, head_dim]."""


class FusedSelfAttention(SelfAttention):
    """Self-attention in which one compiled kernel splits the QKV projection, applies RoPE and transposes the batch."""

    def forward(
        self,
        hidden_states: Tensor,
        rotary_pos_emb: Tensor,
        packed_seq_params: PackedSeqParams | None = None,
        **_: object,
    ) -> tuple[Tensor, Tensor | None]:
        """Map `hidden_states` [seq, batch, hidden_size] to an output of that shape, and the output projection's bias.

        `rotary_pos_emb` [seq, 1, 1, head_dim] has the RoPE angles, and its two halves are equal.
        """
        qkv, _bias = self.linear_qkv(hidden_states)
        head_dim = self.hidden_size_per_attention_head
        angles = rotary_pos_emb[:, 0, :, : head_dim // 2]
        qkv = qkv.view(*qkv.shape[:2], self.num_query_groups_per_partition, -1, head_dim)
        query, key, value = _split_qkv_and_apply_rope(qkv, angles.cos(), angles.sin())
        if isinstance(packed_seq_params, CustomAttentionParams):
            assert packed_seq_params.attention_function is not None
            layer_index = self.layer_number - 1
            query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
            output = packed_seq_params.attention_function(layer_index, query, key, value)
            return self.linear_proj(output.permute(2, 0, 1, 3).flatten(2))
        return self.linear_proj(self.compute_core_attention(query, key, value, packed_seq_params))

    def compute_core_attention(
        self, query: Tensor, key: Tensor, value: Tensor, packed_seq_params: PackedSeqParams | None
    ) -> Tensor:
        """Map `query`, `key` and `value` [batch, seq, heads, head_dim] to [seq, batch, hidden_size]."""
        return compute_attention(query, key, value, packed_seq_params, blocked=not query.is_cuda)
