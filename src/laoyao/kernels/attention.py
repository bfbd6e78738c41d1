"""Causal FlashAttention over packed documents, with grouped-query attention (GQA).

The algorithm is FlashAttention-2's. With S = scale * Q K^T, P = softmax(S) and O = P V, the backward pass is

    delta = rowsum(O * dO)    dP = dO V^T    dS = P * (dP - delta)
    dQ = scale * dS K         dK = scale * dS^T Q         dV = P^T dO

It recomputes P from each query's logsumexp, which the forward pass saves. Exponentials and logarithms are in base 2,
which the hardware computes directly, so scores are multiplied by log2(e).

One kernel computes dQ and another computes dK and dV, so each element has one writer and the gradients are bitwise
reproducible. Those of PyTorch's FlashAttention kernel are not, because it accumulates with atomic adds.

Operands of all three kernels:
- Descriptors view a [token_count, heads, HEAD_DIM] tensor as [token_count, heads * HEAD_DIM]. A tile is a block of
  tokens of one head: BLOCK_M queries or BLOCK_N keys.
- `logsumexp_ptr` and `delta_ptr`: [query_heads, token_count], fp32.
- `document_starts_ptr` and `document_ends_ptr`: [token_count], the bounds of each token's document (end exclusive).
  Query q attends to key k if document_starts[q] <= k <= q.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from laoyao.config.tiles import TileConfig, TiledKernel
from laoyao.kernels.launcher import launch_kernel
from laoyao.utils.autograd import AutogradContext

LOG2_E = tl.constexpr(1.4426950408889634)

# Each kernel's inner loop is unrolled into three consecutive ranges of tiles. In the middle one every query attends
# to every key, so it needs no mask. The other two contain a document boundary or the causal diagonal.
RANGE_COUNT = tl.constexpr(3)
UNMASKED_RANGE = tl.constexpr(1)


@triton.jit
def _get_key_range(
    document_starts_ptr, start_m, token_count, RANGE_INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    """Return the start and end of one range of keys for the BLOCK_M queries from `start_m`.

    Each range starts at a multiple of BLOCK_N, and may be empty. RANGE_INDEX selects it:
    - 0 (masked): from the tile in which the first query's document starts, up to range 1.
    - 1 (unmasked): the tiles before `start_m` that are entirely within the last query's document.
    - 2 (masked): the tiles on the causal diagonal.
    """
    last_document_start = tl.load(document_starts_ptr + tl.minimum(start_m + BLOCK_M, token_count) - 1)
    unmasked_start = tl.minimum(tl.cdiv(last_document_start, BLOCK_N) * BLOCK_N, start_m // BLOCK_N * BLOCK_N)
    if RANGE_INDEX == 0:
        return tl.load(document_starts_ptr + start_m) // BLOCK_N * BLOCK_N, unmasked_start
    elif RANGE_INDEX == 1:
        return unmasked_start, start_m // BLOCK_N * BLOCK_N
    else:
        return start_m // BLOCK_N * BLOCK_N, start_m + BLOCK_M


@triton.jit
def _forward_kernel(
    query_desc,
    key_desc,
    value_desc,
    output_desc,
    logsumexp_ptr,
    document_starts_ptr,
    token_count,
    QUERY_HEADS_PER_KV_HEAD: tl.constexpr,
    SOFTMAX_SCALE: tl.constexpr,
):
    """Write O and the logsumexp of BLOCK_M queries of one head, with an online softmax over blocks of keys.

    Grid: (query_heads, ceil(token_count / BLOCK_M)).
    """
    BLOCK_M: tl.constexpr = query_desc.block_shape[0]
    BLOCK_N: tl.constexpr = key_desc.block_shape[0]
    HEAD_DIM: tl.constexpr = query_desc.block_shape[1]
    head = tl.program_id(0)
    # Later queries tend to have more keys, so their blocks are scheduled first.
    start_m = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    query_indices = start_m + tl.arange(0, BLOCK_M)
    document_starts = tl.load(document_starts_ptr + query_indices, query_indices < token_count, other=0)
    query = query_desc.load([start_m, head * HEAD_DIM])

    row_max = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, so that a fully masked tile gives no NaN
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for range_index in tl.static_range(RANGE_COUNT):
        key_start, key_end = _get_key_range(document_starts_ptr, start_m, token_count, range_index, BLOCK_M, BLOCK_N)
        for start_n in tl.range(key_start, key_end, BLOCK_N):
            kv_column = head // QUERY_HEADS_PER_KV_HEAD * HEAD_DIM
            key = key_desc.load([start_n, kv_column])
            scores = tl.dot(query, key.T)  # [BLOCK_M, BLOCK_N]
            if range_index != UNMASKED_RANGE:
                key_indices = start_n + tl.arange(0, BLOCK_N)[None, :]
                mask = (key_indices >= document_starts[:, None]) & (key_indices <= query_indices[:, None])
                scores = tl.where(mask, scores, -float("inf"))
            new_row_max = tl.maximum(row_max, tl.max(scores, 1) * (SOFTMAX_SCALE * LOG2_E))
            exp_scores = tl.exp2(scores * (SOFTMAX_SCALE * LOG2_E) - new_row_max[:, None])
            rescale_factor = tl.exp2(row_max - new_row_max)  # converts the running sums to the new maximum
            row_max = new_row_max
            row_sum = row_sum * rescale_factor + tl.sum(exp_scores, 1)
            exp_scores = exp_scores.to(query_desc.dtype)
            value = value_desc.load([start_n, kv_column])
            accumulator = tl.dot(exp_scores, value, accumulator * rescale_factor[:, None])

    output_desc.store([start_m, head * HEAD_DIM], (accumulator / row_sum[:, None]).to(query_desc.dtype))
    tl.store(
        logsumexp_ptr + head * token_count + query_indices, row_max + tl.log2(row_sum), query_indices < token_count
    )


@triton.jit
def _grad_query_kernel(
    query_desc,
    key_desc,
    value_desc,
    output_desc,
    grad_output_desc,
    grad_query_desc,
    logsumexp_ptr,
    delta_ptr,
    document_starts_ptr,
    token_count,
    QUERY_HEADS_PER_KV_HEAD: tl.constexpr,
    SOFTMAX_SCALE: tl.constexpr,
):
    """Write dQ of BLOCK_M queries of one head, and their delta, which `_grad_key_value_kernel` reads.

    Grid: (query_heads, ceil(token_count / BLOCK_M)). The loop over keys is the same as in the forward pass.
    """
    BLOCK_M: tl.constexpr = query_desc.block_shape[0]
    BLOCK_N: tl.constexpr = key_desc.block_shape[0]
    HEAD_DIM: tl.constexpr = query_desc.block_shape[1]
    head = tl.program_id(0)
    start_m = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    query_indices = start_m + tl.arange(0, BLOCK_M)
    document_starts = tl.load(document_starts_ptr + query_indices, query_indices < token_count, other=0)
    logsumexp = tl.load(logsumexp_ptr + head * token_count + query_indices, query_indices < token_count, other=0.0)
    query = query_desc.load([start_m, head * HEAD_DIM])
    grad_output = grad_output_desc.load([start_m, head * HEAD_DIM])
    output = output_desc.load([start_m, head * HEAD_DIM])
    delta = tl.sum(output.to(tl.float32) * grad_output.to(tl.float32), 1)
    tl.store(delta_ptr + head * token_count + query_indices, delta, query_indices < token_count)

    grad_query = tl.zeros([BLOCK_M, HEAD_DIM], tl.float32)
    for range_index in tl.static_range(RANGE_COUNT):
        key_start, key_end = _get_key_range(document_starts_ptr, start_m, token_count, range_index, BLOCK_M, BLOCK_N)
        for start_n in tl.range(key_start, key_end, BLOCK_N):
            kv_column = head // QUERY_HEADS_PER_KV_HEAD * HEAD_DIM
            key = key_desc.load([start_n, kv_column])
            value = value_desc.load([start_n, kv_column])
            scores = tl.dot(query, key.T)  # [BLOCK_M, BLOCK_N]
            grad_probs = tl.dot(grad_output, value.T)
            probs = tl.exp2(scores * (SOFTMAX_SCALE * LOG2_E) - logsumexp[:, None])
            if range_index != UNMASKED_RANGE:
                key_indices = start_n + tl.arange(0, BLOCK_N)[None, :]
                mask = (key_indices >= document_starts[:, None]) & (key_indices <= query_indices[:, None])
                probs = tl.where(mask, probs, 0.0)
            grad_scores = probs * (grad_probs - delta[:, None])
            grad_query = tl.dot(grad_scores.to(query_desc.dtype), key, grad_query)

    grad_query_desc.store([start_m, head * HEAD_DIM], (grad_query * SOFTMAX_SCALE).to(query_desc.dtype))


@triton.jit
def _grad_key_value_kernel(
    query_desc,
    key_desc,
    value_desc,
    grad_output_desc,
    grad_key_desc,
    grad_value_desc,
    logsumexp_ptr,
    delta_ptr,
    document_ends_ptr,
    token_count,
    QUERY_HEADS_PER_KV_HEAD: tl.constexpr,
    SOFTMAX_SCALE: tl.constexpr,
):
    """Write one query head's contribution to dK and dV of BLOCK_N keys, with a loop over blocks of queries.

    Grid: (query_heads, ceil(token_count / BLOCK_N)). `grad_key_desc` and `grad_value_desc` have the shape of the
    queries, and the caller sums the query heads that share a key-value head. Score tiles are transposed here.
    """
    BLOCK_N: tl.constexpr = key_desc.block_shape[0]
    BLOCK_M: tl.constexpr = query_desc.block_shape[0]
    HEAD_DIM: tl.constexpr = query_desc.block_shape[1]
    head = tl.program_id(0)
    start_n = tl.program_id(1) * BLOCK_N
    key_indices = start_n + tl.arange(0, BLOCK_N)
    document_ends = tl.load(document_ends_ptr + key_indices, key_indices < token_count, other=0)
    kv_column = head // QUERY_HEADS_PER_KV_HEAD * HEAD_DIM
    key = key_desc.load([start_n, kv_column])
    value = value_desc.load([start_n, kv_column])

    grad_key = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    grad_value = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    # The three ranges of query tiles: the causal diagonal (masked), the later tiles that are entirely within the first
    # key's document (unmasked), and the remaining tiles up to the end of the last key's document (masked).
    diagonal_end = tl.cdiv(start_n + BLOCK_N, BLOCK_M) * BLOCK_M
    unmasked_end = tl.maximum(tl.load(document_ends_ptr + start_n) // BLOCK_M * BLOCK_M, diagonal_end)
    range_bounds = (start_n // BLOCK_M * BLOCK_M, diagonal_end, unmasked_end, tl.max(document_ends))
    for range_index in tl.static_range(RANGE_COUNT):
        for start_m in tl.range(range_bounds[range_index], range_bounds[range_index + 1], BLOCK_M):
            query_indices = tl.multiple_of(start_m, BLOCK_M) + tl.arange(0, BLOCK_M)
            query = query_desc.load([start_m, head * HEAD_DIM])
            grad_output = grad_output_desc.load([start_m, head * HEAD_DIM])
            logsumexp = tl.load(
                logsumexp_ptr + head * token_count + query_indices, query_indices < token_count, other=0.0
            )
            delta = tl.load(delta_ptr + head * token_count + query_indices, query_indices < token_count, other=0.0)
            scores = tl.dot(key, query.T)  # [BLOCK_N, BLOCK_M]
            grad_probs = tl.dot(value, grad_output.T)
            probs = tl.exp2(scores * (SOFTMAX_SCALE * LOG2_E) - logsumexp[None, :])
            if range_index != UNMASKED_RANGE:
                is_causal = query_indices[None, :] >= key_indices[:, None]
                is_in_document = query_indices[None, :] < document_ends[:, None]
                probs = tl.where(is_causal & is_in_document, probs, 0.0)
            grad_value = tl.dot(probs.to(query_desc.dtype), grad_output, grad_value)
            grad_scores = probs * (grad_probs - delta[None, :])
            grad_key = tl.dot(grad_scores.to(query_desc.dtype), query, grad_key)

    grad_key_desc.store([start_n, head * HEAD_DIM], (grad_key * SOFTMAX_SCALE).to(query_desc.dtype))
    grad_value_desc.store([start_n, head * HEAD_DIM], grad_value.to(query_desc.dtype))


def _create_descriptor(tensor: Tensor, block_size: int) -> TensorDescriptor:
    """Describe `tensor` [token_count, heads, head_dim] in tiles of `block_size` tokens of one head."""
    return TensorDescriptor.from_tensor(tensor.flatten(1), [block_size, tensor.shape[2]])


def _get_shared_arguments(query: Tensor, key: Tensor, config: TileConfig) -> dict[str, float]:
    """Return the scalar arguments and launch options that all three kernels take."""
    token_count, query_heads, head_dim = query.shape
    return {
        "token_count": token_count,
        "QUERY_HEADS_PER_KV_HEAD": query_heads // key.shape[1],
        "SOFTMAX_SCALE": head_dim**-0.5,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
    }


def _get_document_bounds(cu_seqlens: Tensor, token_count: int) -> tuple[Tensor, Tensor]:
    """Return the start and the exclusive end of each token's document, both [token_count]."""
    token_indices = torch.arange(token_count, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    next_document_indices = torch.bucketize(token_indices, cu_seqlens, right=True)
    return cu_seqlens[next_document_indices - 1], cu_seqlens[next_document_indices]


class _DocumentAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
        token_count, query_heads, _ = query.shape
        document_starts, document_ends = _get_document_bounds(cu_seqlens, token_count)
        output = torch.empty_like(query)
        logsumexp = query.new_empty(query_heads, token_count, dtype=torch.float32)

        def launch_with_config(config: TileConfig) -> None:
            _forward_kernel[query_heads, triton.cdiv(token_count, config.block_m)](
                _create_descriptor(query, config.block_m),
                _create_descriptor(key, config.block_n),
                _create_descriptor(value, config.block_n),
                _create_descriptor(output, config.block_m),
                logsumexp,
                document_starts,
                **_get_shared_arguments(query, key, config),
            )

        launch_kernel(TiledKernel.ATTENTION_FORWARD, launch_with_config)
        ctx.save_for_backward(query, key, value, output, logsumexp, document_starts, document_ends)
        return output

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, output, logsumexp, document_starts, document_ends = ctx.saved_tensors
        token_count, query_heads, _ = query.shape
        grad_output = grad_output.contiguous()
        grad_query = torch.empty_like(query)
        grad_kv_per_query_head = query.new_empty(2, *query.shape)  # dK, then dV
        delta = torch.empty_like(logsumexp)

        def launch_grad_query(config: TileConfig) -> None:
            _grad_query_kernel[query_heads, triton.cdiv(token_count, config.block_m)](
                _create_descriptor(query, config.block_m),
                _create_descriptor(key, config.block_n),
                _create_descriptor(value, config.block_n),
                _create_descriptor(output, config.block_m),
                _create_descriptor(grad_output, config.block_m),
                _create_descriptor(grad_query, config.block_m),
                logsumexp,
                delta,
                document_starts,
                **_get_shared_arguments(query, key, config),
            )

        def launch_grad_key_value(config: TileConfig) -> None:
            _grad_key_value_kernel[query_heads, triton.cdiv(token_count, config.block_n)](
                _create_descriptor(query, config.block_m),
                _create_descriptor(key, config.block_n),
                _create_descriptor(value, config.block_n),
                _create_descriptor(grad_output, config.block_m),
                _create_descriptor(grad_kv_per_query_head[0], config.block_n),
                _create_descriptor(grad_kv_per_query_head[1], config.block_n),
                logsumexp,
                delta,
                document_ends,
                **_get_shared_arguments(query, key, config),
            )

        launch_kernel(TiledKernel.ATTENTION_GRAD_QUERY, launch_grad_query)
        launch_kernel(TiledKernel.ATTENTION_GRAD_KEY_VALUE, launch_grad_key_value)
        kv_heads = key.shape[1]
        grad_key, grad_value = grad_kv_per_query_head.unflatten(2, (kv_heads, -1)).sum(dim=3)
        return grad_query, grad_key, grad_value, None


def compute_document_attention(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Compute causal attention within each of the documents that are packed along the first dimension.

    Args:
        query: [token_count, query_heads, head_dim].
        key, value: [token_count, kv_heads, head_dim].
        cu_seqlens: [document_count + 1], the cumulative document lengths, from 0 to token_count.

    Returns:
        [token_count, query_heads, head_dim].
    """
    return _DocumentAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), cu_seqlens)
