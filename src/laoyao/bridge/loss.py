"""The language-model loss, as `output_processor`s of Megatron's GPTModel.

GPTModel calls the processor with keyword arguments, which include:
- `hidden_states`: [seq, batch, hidden_size].
- `output_weight`: [padded_vocab_size, hidden_size], the output projection.
- `labels` and `loss_mask`: [batch, seq].
- `context`: the caller's `output_processor_context`, which here is the vocabulary size without padding.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor

from laoyao.config.backend import LossBackend, get_loss_chunk_size
from laoyao.utils.autograd import AutogradContext

# Maps logits [tokens, padded_vocab_size] and labels [tokens, 1] to losses [tokens, 1] and the gradient of the logits.
CrossEntropyFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class LossOutput(NamedTuple):
    """The loss of one micro-batch."""

    loss_sum: Tensor  # a differentiable scalar, masked by `loss_mask`
    token_losses: Tensor  # [batch, seq], detached and not masked


def get_loss_function(backend: LossBackend) -> Callable[..., LossOutput]:
    """Return the output processor that implements `backend`."""
    if backend is LossBackend.MEGATRON:
        return compute_megatron_loss
    if backend is LossBackend.TRITON:
        from laoyao.kernels.cross_entropy import compute_cross_entropy_in_place  # imports Triton

        return partial(compute_chunked_loss, cross_entropy=compute_cross_entropy_in_place)
    return partial(compute_chunked_loss, cross_entropy=_compute_cross_entropy)


@torch.compile
def _compute_losses_and_probs(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(dim=1, dtype=torch.float32)
    losses = -log_probs.gather(1, labels)
    return losses, log_probs.exp_().to(logits.dtype)


def _compute_cross_entropy(logits: Tensor, labels: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """Return each token's loss, and the gradient of its logits: softmax(logits) - one_hot(label)."""
    logits[:, vocab_size:] = -torch.inf
    losses, grad_logits = _compute_losses_and_probs(logits, labels)
    token_indices = torch.arange(len(losses), device=losses.device)[:, None]
    grad_logits[token_indices, labels] = losses.neg().expm1().to(grad_logits)  # p - 1, from the fp32 loss
    return losses, grad_logits


def _accumulate_matmul(accumulator: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `accumulator`, which may have a wider dtype."""
    if left.dtype == accumulator.dtype:
        accumulator.addmm_(left, right)
    elif accumulator.is_cuda:
        torch.addmm(accumulator, left, right, out_dtype=accumulator.dtype, out=accumulator)
    else:
        accumulator += left @ right


class _ChunkedLossContext(AutogradContext, Protocol):
    grad_hidden: Tensor
    grad_weight: Tensor


class _ChunkedLoss(torch.autograd.Function):
    """The output projection and cross-entropy, for one chunk of `hidden` [token_count, hidden_size] at a time.

    The forward pass computes both gradients while a chunk's logits exist, so the logits are neither saved nor
    recomputed. Megatron scales the loss after the forward pass, so `backward` applies that scale to the gradients.
    """

    @staticmethod
    def forward(
        ctx: _ChunkedLossContext,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        loss_mask: Tensor,
        cross_entropy: CrossEntropyFunction,
        needs_gradients: bool,
    ) -> tuple[Tensor, Tensor]:
        losses = torch.empty_like(loss_mask)
        if needs_gradients:
            ctx.grad_hidden = torch.empty_like(hidden)
            ctx.grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        chunk_size = get_loss_chunk_size(on_gpu=hidden.is_cuda)
        for start in range(0, len(hidden), chunk_size):
            chunk = slice(start, start + chunk_size)
            losses[chunk], grad_logits = cross_entropy(hidden[chunk] @ weight.T, labels[chunk])
            if needs_gradients:
                # The mask multiplies the [chunk, hidden_size] tensors, which are far smaller than `grad_logits`.
                chunk_mask = loss_mask[chunk].to(hidden.dtype)
                ctx.grad_hidden[chunk] = (grad_logits @ weight) * chunk_mask
                _accumulate_matmul(ctx.grad_weight, grad_logits.T, hidden[chunk] * chunk_mask)
            del grad_logits  # before the next chunk allocates its logits
        ctx.mark_non_differentiable(losses)
        return (losses * loss_mask).sum(), losses

    @staticmethod
    def backward(
        ctx: _ChunkedLossContext, grad_loss_sum: Tensor, _grad_losses: Tensor
    ) -> tuple[Tensor, Tensor, None, None, None, None]:
        grad_hidden = ctx.grad_hidden.mul_(grad_loss_sum)
        grad_weight = ctx.grad_weight.mul_(grad_loss_sum).to(grad_hidden.dtype)
        del ctx.grad_hidden, ctx.grad_weight  # `ctx` lives until the end of the model's backward pass
        return grad_hidden, grad_weight, None, None, None, None


def compute_chunked_loss(
    hidden_states: Tensor,
    output_weight: Tensor,
    labels: Tensor,
    loss_mask: Tensor,
    context: int,
    cross_entropy: Callable[..., tuple[Tensor, Tensor]],
    **_: object,
) -> LossOutput:
    """Compute the loss without materializing all logits. `cross_entropy` also takes the keyword `vocab_size`."""
    batch_size, seq_length = labels.shape
    # Both become [seq * batch, 1], in the token order of `hidden_states`.
    flat_labels = labels.T.reshape(-1, 1).contiguous()
    flat_mask = loss_mask.T.reshape(-1, 1)
    loss_sum, losses = _ChunkedLoss.apply(
        hidden_states.flatten(0, 1),
        output_weight,
        flat_labels,
        flat_mask,
        partial(cross_entropy, vocab_size=context),
        torch.is_grad_enabled(),
    )
    return LossOutput(loss_sum, losses.view(seq_length, batch_size).T)


def compute_megatron_loss(
    hidden_states: Tensor,
    output_layer: ColumnParallelLinear,
    output_weight: Tensor,
    labels: Tensor,
    loss_mask: Tensor,
    context: int,
    compute_language_model_loss: Callable[[Tensor, Tensor], Tensor],
    **_: object,
) -> LossOutput:
    """Compute Megatron's loss from all logits, with the vocabulary's padding excluded from the softmax."""
    logits, _bias = output_layer(hidden_states, weight=output_weight)
    first_token_id = output_layer.tp_group.rank() * logits.shape[-1]  # tensor parallelism shards the vocabulary
    padding_start = max(0, context - first_token_id)
    logits.data[..., padding_start:] = -torch.inf  # bypasses autograd: the gradient of these logits is 0 anyway
    losses = compute_language_model_loss(labels, logits)
    return LossOutput((losses * loss_mask).sum(), losses.detach())
