"""Log-likelihoods of continuations.

In a packed batch, a prompt runs once for all its continuations, and logits are computed only for scored tokens.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from laoyao.inference.loading import LoadedModel
from laoyao.inference.packed import PackedModel, compute_attention, compute_log_likelihoods
from laoyao.inference.packed_transformer import PackedTransformer, supports_packing

CPU_MAX_BATCH_TOKENS = 2048
GPU_MAX_BATCH_TOKENS = 16384


@dataclass(frozen=True)
class ScoringRequest:
    """The token ids of a prompt and of its alternative continuations."""

    prompt: list[int]
    continuations: list[list[int]]

    @property
    def input_length(self) -> int:
        """The number of packed input tokens. The last token of a continuation is a target but not an input."""
        return len(self.prompt) + sum(len(continuation) - 1 for continuation in self.continuations)


def truncate_request(request: ScoringRequest, max_length: int) -> ScoringRequest:
    """Limit the prompt plus any one continuation to `max_length` input tokens.

    The prompt loses its start, equally for all continuations. A continuation that is still too long loses its end.
    """
    max_continuation_length = max(map(len, request.continuations))
    max_prompt_length = max(1, max_length + 1 - max_continuation_length)
    continuations = [continuation[:max_length] for continuation in request.continuations]
    return ScoringRequest(request.prompt[-max_prompt_length:], continuations)


def _create_continuation_mask(request: ScoringRequest, device: torch.device) -> Tensor | None:
    """Return a mask [continuation input tokens, input_length], or None if causal attention is equivalent.

    A continuation's tokens attend to the prompt and causally to that continuation, but not to other continuations.
    """
    input_lengths = [len(continuation) - 1 for continuation in request.continuations if len(continuation) > 1]
    if len(input_lengths) < 2:
        return None
    causal_blocks = [torch.ones(length, length, dtype=torch.bool).tril() for length in input_lengths]
    continuation_mask = torch.block_diag(*causal_blocks)
    prompt_mask = continuation_mask.new_ones(len(continuation_mask), len(request.prompt))
    return torch.cat([prompt_mask, continuation_mask], dim=1).to(device)


def _compute_packed_attention(
    requests: Sequence[ScoringRequest],
    masks: Sequence[Tensor | None],
    _layer_index: int,
    packed_query: Tensor,
    packed_key: Tensor,
    packed_value: Tensor,
) -> Tensor:
    """Compute attention within each request. With `requests` and `masks` bound, this is an `AttentionFunction`."""
    input_lengths = [request.input_length for request in requests]
    queries = packed_query.split(input_lengths, dim=2)
    keys = packed_key.split(input_lengths, dim=2)
    values = packed_value.split(input_lengths, dim=2)

    outputs = []
    for request, mask, query, key, value in zip(requests, masks, queries, keys, values, strict=True):
        if mask is None:
            outputs.append(compute_attention(query, key, value))
            continue
        prompt_end = len(request.prompt)
        outputs.append(compute_attention(query[:, :, :prompt_end], key[:, :, :prompt_end], value[:, :, :prompt_end]))
        outputs.append(compute_attention(query[:, :, prompt_end:], key, value, mask))
    # Concatenate in the token-major layout of the output projection, which then needs no further copy.
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


def _score_packed(model: PackedModel, requests: Sequence[ScoringRequest]) -> Tensor:
    """Return the log-likelihood of every continuation token, from one forward pass over all `requests`."""
    input_ids: list[int] = []
    position_ids: list[int] = []
    target_ids: list[int] = []
    state_indices: list[int] = []  # for each target, the index of the hidden state that predicts it
    for request in requests:
        prompt_length = len(request.prompt)
        input_ids += request.prompt
        position_ids += range(prompt_length)
        last_prompt_index = len(input_ids) - 1
        for continuation in request.continuations:
            continuation_inputs = continuation[:-1]
            state_indices.append(last_prompt_index)
            state_indices += range(len(input_ids), len(input_ids) + len(continuation_inputs))
            position_ids += range(prompt_length, prompt_length + len(continuation_inputs))
            input_ids += continuation_inputs
            target_ids += continuation

    device = model.lm_head_weight.device
    masks = [_create_continuation_mask(request, device) for request in requests]
    hidden_states = model(
        torch.tensor(input_ids, device=device),
        torch.tensor(position_ids, device=device),
        partial(_compute_packed_attention, requests, masks),
    )
    scored_states = hidden_states[torch.tensor(state_indices, device=device)]
    return compute_log_likelihoods(scored_states, model.lm_head_weight, torch.tensor(target_ids, device=device))


def _score_padded(model: PreTrainedModel, requests: Sequence[ScoringRequest]) -> Tensor:
    """Return the same as `_score_packed` for any causal model, with one forward pass for each request.

    Each continuation has a row of the batch. Right padding cannot affect earlier tokens, so no mask is needed.
    """
    log_likelihoods = []
    for request in requests:
        rows = [torch.tensor(request.prompt + continuation[:-1]) for continuation in request.continuations]
        input_ids = pad_sequence(rows, batch_first=True).to(model.device)
        scored_length = max(map(len, request.continuations))
        outputs = model(input_ids, use_cache=False, logits_to_keep=scored_length)
        batch_logits = outputs.logits[:, -scored_length:]  # some models ignore `logits_to_keep`
        for logits, continuation in zip(batch_logits, request.continuations, strict=True):
            logprobs = logits[: len(continuation)].float().log_softmax(dim=1)
            log_likelihoods.append(logprobs[range(len(continuation)), continuation])
    return torch.cat(log_likelihoods)


def _batch_requests(requests: Iterable[ScoringRequest], max_batch_tokens: int) -> Iterator[list[ScoringRequest]]:
    """Group consecutive requests. A request that exceeds `max_batch_tokens` forms a batch by itself."""
    batch: list[ScoringRequest] = []
    token_count = 0
    for request in requests:
        if batch and token_count + request.input_length > max_batch_tokens:
            yield batch
            batch = []
            token_count = 0
        batch.append(request)
        token_count += request.input_length
    if batch:
        yield batch


class Scorer:
    """Scores requests in batches. A packable model is modified in place, and cannot generate afterwards."""

    def __init__(self, loaded_model: LoadedModel) -> None:
        model = loaded_model.model
        self._max_batch_tokens = CPU_MAX_BATCH_TOKENS if model.device.type == "cpu" else GPU_MAX_BATCH_TOKENS
        if supports_packing(model.config):
            self._score_batch = partial(_score_packed, PackedTransformer(model))
        else:
            self._score_batch = partial(_score_padded, model)

    def __call__(self, requests: Iterable[ScoringRequest]) -> Iterator[list[float]]:
        """For each request, yield the summed log-likelihood of each continuation, in nats."""
        for batch in _batch_requests(requests, self._max_batch_tokens):
            with torch.inference_mode():
                token_scores = self._score_batch(batch).cpu().double()
            lengths = [len(continuation) for request in batch for continuation in request.continuations]
            continuation_scores = (float(scores.sum()) for scores in token_scores.split(lengths))
            for request in batch:
                yield [next(continuation_scores) for _ in request.continuations]
