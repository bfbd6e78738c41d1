"""Cross-entropy that overwrites the logits with their gradient, so that it needs no second buffer of their size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laoyao.config.tiles import TileConfig, TiledKernel
from laoyao.kernels.launcher import launch_kernel


@triton.jit
def _cross_entropy_kernel(
    logits_ptr,
    labels_ptr,
    losses_ptr,
    VOCAB_SIZE: tl.constexpr,
    PADDED_VOCAB_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """Write one token's loss, and replace its logits with softmax(logits) - one_hot(label).

    Grid: (token_count,). A program reads its row of `logits_ptr` [token_count, PADDED_VOCAB_SIZE] twice, in blocks of
    BLOCK_SIZE columns. Columns from VOCAB_SIZE are padding: the softmax excludes them, and their gradient is 0.
    """
    row = tl.program_id(0)
    logits_ptr += row.to(tl.int64) * PADDED_VOCAB_SIZE
    label = tl.load(labels_ptr + row)
    label_logit = tl.load(logits_ptr + label).to(tl.float32)

    # First pass: the logsumexp, by an online softmax.
    row_max = -1e30
    row_sum = 0.0
    for block_index in range(tl.cdiv(PADDED_VOCAB_SIZE, BLOCK_SIZE)):
        columns = block_index * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(logits_ptr + columns, columns < PADDED_VOCAB_SIZE, eviction_policy="evict_last").to(tl.float32)
        logits = tl.where(columns < VOCAB_SIZE, logits, -float("inf"))
        new_row_max = tl.maximum(row_max, tl.max(logits))
        row_sum = row_sum * tl.exp(row_max - new_row_max) + tl.sum(tl.exp(logits - new_row_max))
        row_max = new_row_max
    logsumexp = row_max + tl.log(row_sum)
    tl.store(losses_ptr + row, logsumexp - label_logit)

    # Second pass: the gradient. The blocks are in reverse order, because the end of the row is still in the cache.
    for block_index in range(tl.cdiv(PADDED_VOCAB_SIZE, BLOCK_SIZE)):
        columns = (tl.cdiv(PADDED_VOCAB_SIZE, BLOCK_SIZE) - 1 - block_index) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        logits = tl.load(logits_ptr + columns, columns < PADDED_VOCAB_SIZE, eviction_policy="evict_first")
        logits = logits.to(tl.float32)
        probs = tl.where(columns < VOCAB_SIZE, tl.exp(logits - logsumexp), 0.0)
        grad_logits = probs - (columns == label).to(tl.float32)
        tl.store(logits_ptr + columns, grad_logits, columns < PADDED_VOCAB_SIZE, eviction_policy="evict_first")


def compute_cross_entropy_in_place(logits: Tensor, labels: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return the fp32 losses [token_count, 1], and `logits`, overwritten with the gradient of each row's loss.

    `logits` is [token_count, padded_vocab_size] and `labels` is [token_count, 1]. Both must be contiguous.
    """
    token_count, padded_vocab_size = logits.shape
    losses = torch.empty_like(labels, dtype=torch.float32)

    def launch_with_config(config: TileConfig) -> None:
        _cross_entropy_kernel[(token_count,)](
            logits,
            labels,
            losses,
            VOCAB_SIZE=vocab_size,
            PADDED_VOCAB_SIZE=padded_vocab_size,
            BLOCK_SIZE=config.block_n,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    launch_kernel(TiledKernel.CROSS_ENTROPY, launch_with_config)
    return losses, logits
