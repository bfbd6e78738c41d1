"""Causal attention within documents on a CPU, one block of queries at a time.

PyTorch's CPU flash kernel uses tiles that are too small for the cores. Here all query heads that share a key-value
head share one large GEMM, which is over twice as fast. The scores are rounded as in Megatron's unfused attention. They
are not saved: the backward pass recomputes them.
"""

import bisect
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from laoyao.utils.autograd import AutogradContext

QUERY_BLOCK_SIZE = 128  # tokens
KEY_ALIGNMENT = 32  # limits the number of distinct GEMM shapes, because a CPU generates a kernel for each


def _iterate_query_blocks(query: Tensor, key: Tensor, cu_seqlens: list[int]) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each block's rows of `query`, its rows of `key`, and its attention probabilities [query rows, key rows]."""
    token_count = len(key)
    head_count = len(query) // token_count
    causal_bias = torch.full((QUERY_BLOCK_SIZE, QUERY_BLOCK_SIZE), -torch.inf, dtype=query.dtype).triu(1)
    causal_bias = causal_bias.repeat_interleave(head_count, dim=0)
    for block_start in range(0, token_count, QUERY_BLOCK_SIZE):
        block_end = min(block_start + QUERY_BLOCK_SIZE, token_count)
        block_size = block_end - block_start
        first_document = bisect.bisect_right(cu_seqlens, block_start) - 1
        document_starts = cu_seqlens[first_document : bisect.bisect_left(cu_seqlens, block_end)]
        key_start = document_starts[0] // KEY_ALIGNMENT * KEY_ALIGNMENT
        query_rows = slice(block_start * head_count, block_end * head_count)
        key_rows = slice(key_start, block_end)

        scores = query[query_rows] @ key[key_rows].T
        scores[:, -block_size:] += causal_bias[: len(scores), :block_size]
        for document_start in document_starts:  # no query from a document's start onwards attends to an earlier key
            first_row = max(0, document_start - block_start) * head_count
            scores[first_row:, : document_start - key_start] = -torch.inf
        yield query_rows, key_rows, scores.softmax(dim=-1)


class _BlockedAttentionContext(AutogradContext, Protocol):
    cu_seqlens: list[int]


class _BlockedAttention(torch.autograd.Function):
    """Attention for one key-value head.

    `query` is [token_count * head_count, head_dim] and already scaled. `key` and `value` are [token_count, head_dim].
    """

    @staticmethod
    def forward(
        ctx: _BlockedAttentionContext, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: list[int]
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.cu_seqlens = cu_seqlens
        output = torch.empty_like(query)
        for query_rows, key_rows, probs in _iterate_query_blocks(query, key, cu_seqlens):
            torch.mm(probs, value[key_rows], out=output[query_rows])
        return output

    @staticmethod
    def backward(ctx: _BlockedAttentionContext, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_query = torch.empty_like(query)
        grad_key, grad_value = torch.zeros(2, *key.shape)  # accumulated over the blocks in fp32
        for query_rows, key_rows, probs in _iterate_query_blocks(query, key, ctx.cu_seqlens):
            grad_probs = grad_output[query_rows] @ value[key_rows].T
            grad_scores = torch._softmax_backward_data(grad_probs, probs, -1, probs.dtype)
            del grad_probs
            torch.mm(grad_scores, key[key_rows], out=grad_query[query_rows])
            grad_key[key_rows] += grad_scores.T @ query[query_rows]
            grad_value[key_rows] += probs.T @ grad_output[query_rows]
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None


def compute_blocked_attention(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: list[int]) -> Tensor:
    """Compute causal attention within each of the documents that are packed along the first dimension.

    Args:
        query: [token_count, query_heads, head_dim].
        key, value: [token_count, kv_heads, head_dim].
        cu_seqlens: The cumulative document lengths, from 0 to token_count.

    Returns:
        [token_count, query_heads, head_dim].
    """
    token_count, kv_heads, head_dim = key.shape
    query_groups = (query * head_dim**-0.5).chunk(kv_heads, dim=1)
    outputs = [
        _BlockedAttention.apply(
            query_group.reshape(-1, head_dim), key_head.contiguous(), value_head.contiguous(), cu_seqlens
        )
        for query_group, key_head, value_head in zip(query_groups, key.unbind(1), value.unbind(1), strict=True)
    ]
    return torch.cat([output.view(token_count, -1, head_dim) for output in outputs], dim=1)
