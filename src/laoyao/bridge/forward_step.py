"""The forward step that Bridge's training loop calls for each micro-batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from laoyao.bridge.loss import get_loss_function
from laoyao.config import Recipe
from laoyao.config.backend import AttentionBackend, select_backends
from laoyao.data.validation_set import SPLIT_CATEGORY_PREFIX

LM_LOSS_KEY = "lm loss"  # in validation, the held-out set's if there is one
SPLIT_LOSS_KEY = "split loss"

# What Megatron's schedule expects of a loss function: the loss sum, the token count, and the metrics to reduce.
LossReport = tuple[Tensor, Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class _MicroBatch:
    """The output of `dataset.collate_batch`."""

    tokens: Tensor  # [batch, seq], as are the next three
    labels: Tensor
    loss_mask: Tensor
    categories: Tensor | None  # each token's category index, in validation only
    cu_seqlens: Tensor | None  # the document bounds in the flattened tokens; None without document masking
    max_seqlen: int | None  # the length of the longest document

    @classmethod
    def from_collated(cls, batch: Mapping[str, Any]) -> Self:
        """Convert the dictionary that the data loader yields."""
        return cls(
            tokens=batch["tokens"],
            labels=batch["labels"],
            loss_mask=batch["loss_mask"],
            categories=batch.get("categories"),
            cu_seqlens=batch.get("cu_seqlens"),
            max_seqlen=batch.get("max_seqlen"),
        )

    def map_token_tensors(self, transform: Callable[[Tensor], Tensor]) -> Self:
        """Return a copy with `transform` applied to each [batch, seq] tensor."""
        return replace(
            self,
            tokens=transform(self.tokens),
            labels=transform(self.labels),
            loss_mask=transform(self.loss_mask),
            categories=None if self.categories is None else transform(self.categories),
        )

    def copy_to_gpu(self) -> Self:
        """Return a copy on the current GPU, without waiting for the transfer."""
        batch = self.map_token_tensors(lambda tensor: tensor.cuda(non_blocking=True))
        if self.cu_seqlens is None:
            return batch
        return replace(batch, cu_seqlens=self.cu_seqlens.cuda(non_blocking=True))

    def count_attention_pairs(self) -> float:
        """Return the number of query-key pairs that causal attention computes for one head."""
        if self.cu_seqlens is None:
            batch_size, seq_length = self.tokens.shape
            lengths = torch.full([batch_size], float(seq_length))
        else:
            lengths = self.cu_seqlens.diff().double()
        return float((lengths * (lengths + 1) / 2).sum())


class _ModelInputs(NamedTuple):
    """A micro-batch in the layout of an attention backend, with the arguments that restrict its attention."""

    batch: _MicroBatch
    attention_mask: Tensor | None = None
    packed_seq_params: PackedSeqParams | None = None


def _select_context_parallel_shard(tensor: Tensor, world_size: int) -> Tensor:
    """Return this rank's part of each sequence: one early and one late chunk, which balances causal attention."""
    rank = parallel_state.get_context_parallel_rank()
    chunks = tensor.chunk(2 * world_size, dim=1)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim=1)


def _build_attention_mask(batch: _MicroBatch) -> Tensor:
    """Return a mask [batch or 1, 1, query, key] that is true where attention is not allowed."""
    batch_size, seq_length = batch.tokens.shape
    positions = torch.arange(batch_size * seq_length, device=batch.tokens.device).view(batch_size, 1, seq_length)
    is_future = positions[:1, :, None, :] > positions[:1, :, :, None]
    if batch.cu_seqlens is None:
        return is_future
    document_indices = torch.bucketize(positions, batch.cu_seqlens, right=True)
    return is_future | (document_indices[..., None, :] != document_indices[..., :, None])


def _create_packed_seq_params(qkv_format: str, cu_seqlens: Tensor, max_seqlen: int | None) -> PackedSeqParams:
    return PackedSeqParams(
        qkv_format=qkv_format,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_kv=cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_kv=max_seqlen,
    )


@dataclass
class TrainingCounters:
    """What one rank has computed in training, by micro-batch. The tensors are scalars on the device."""

    loss_sums: list[Tensor] = field(default_factory=list)
    loss_token_counts: list[Tensor] = field(default_factory=list)
    attention_pair_count: float = 0.0  # query-key pairs, for the FLOP count


class ForwardStep:
    """Bridge's `forward_step_func`. `categories` names the category indices of the validation data."""

    def __init__(self, recipe: Recipe, categories: Sequence[str] = ()) -> None:
        self.recipe = recipe
        self.categories = categories
        self.backends = select_backends(recipe)
        self.loss_function = get_loss_function(self.backends.loss)
        self._counters = TrainingCounters()

    def reset_counters(self) -> TrainingCounters:
        """Start new counters, and return the previous ones."""
        counters = self._counters
        self._counters = TrainingCounters()
        return counters

    def __call__(
        self, data_iterator: Iterator[Mapping[str, Any]], model: torch.nn.Module
    ) -> tuple[Tensor, Callable[[Tensor], LossReport]]:
        """Run `model` on the next micro-batch. Return its output, and the function that reports that output's loss.

        The output is the loss sum on the last pipeline stage, and the hidden states on the others.
        """
        batch = _MicroBatch.from_collated(next(data_iterator))
        if model.training:
            self._counters.attention_pair_count += batch.count_attention_pairs()
        if torch.cuda.is_available():
            batch = batch.copy_to_gpu()
        batch, attention_mask, packed_seq_params = self._prepare_inputs(batch)
        # The model can return only one tensor, so the per-token losses reach `_report_loss` through this list.
        captured_token_losses: list[Tensor] = []

        def compute_loss(**arguments: object) -> Tensor:
            loss_sum, token_losses = self.loss_function(**arguments)
            captured_token_losses.append(token_losses)
            if model.training:
                self._counters.loss_sums.append(loss_sum.detach())
                self._counters.loss_token_counts.append(batch.loss_mask.sum())
            return loss_sum

        output = model(
            batch.tokens,
            position_ids=None,
            attention_mask=attention_mask,
            packed_seq_params=packed_seq_params,
            labels=batch.labels,
            loss_mask=batch.loss_mask,
            output_processor=compute_loss,
            output_processor_context=self.recipe.model.vocab_size,
        )
        return output, partial(self._report_loss, batch, captured_token_losses)

    def _prepare_inputs(self, batch: _MicroBatch) -> _ModelInputs:
        """Describe the document bounds in the form that the attention backend accepts."""
        if self.recipe.context_parallel > 1:
            select_shard = partial(_select_context_parallel_shard, world_size=self.recipe.context_parallel)
            return _ModelInputs(batch.map_token_tensors(select_shard))
        if self.backends.attention is AttentionBackend.LOCAL:
            return _ModelInputs(batch, attention_mask=_build_attention_mask(batch))
        if batch.cu_seqlens is None:
            return _ModelInputs(batch)
        if self.backends.attention.uses_transformer_engine:
            # TE's packed format, "thd", has all tokens in a single sequence.
            packed_seq_params = _create_packed_seq_params("thd", batch.cu_seqlens, batch.max_seqlen)
            flat_batch = batch.map_token_tensors(lambda tensor: tensor.view(1, -1))
            return _ModelInputs(flat_batch, packed_seq_params=packed_seq_params)
        packed_seq_params = _create_packed_seq_params("sbhd", batch.cu_seqlens, max_seqlen=batch.tokens.shape[1])
        return _ModelInputs(batch, packed_seq_params=packed_seq_params)

    def _report_loss(self, batch: _MicroBatch, captured_token_losses: list[Tensor], loss_sum: Tensor) -> LossReport:
        """Each metric is a pair [loss sum, token count]. Bridge sums it over micro-batches and ranks, then divides."""
        loss_mask = batch.loss_mask
        metrics = {LM_LOSS_KEY: torch.stack([loss_sum.detach(), loss_mask.sum()])}
        if batch.categories is not None:
            masks = {f"{LM_LOSS_KEY}/{name}": batch.categories == index for index, name in enumerate(self.categories)}
            heldout_count = sum(not name.startswith(SPLIT_CATEGORY_PREFIX) for name in self.categories)
            if heldout_count < len(self.categories):
                masks[SPLIT_LOSS_KEY] = batch.categories >= heldout_count
                if heldout_count:
                    masks[LM_LOSS_KEY] = batch.categories < heldout_count
            for key, mask in masks.items():
                token_weights = loss_mask * mask
                metrics[key] = torch.stack([(captured_token_losses[0] * token_weights).sum(), token_weights.sum()])
        return loss_sum.clone(), loss_mask.sum().int(), metrics
