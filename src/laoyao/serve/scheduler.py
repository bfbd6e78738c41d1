"""Continuous batching. Each step packs new prompts and the last token of every running sequence into one row.

Megatron's dynamic engine requires CUDA, and transformers' batching has no prompt scoring and no per-request seed.
"""

import threading
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from laoyao.cpu.onednn import apply_linear
from laoyao.serve.detokenizer import Detokenizer
from laoyao.serve.model import ServedModel
from laoyao.serve.sequence import FinishReason, SequenceState, SequenceUpdate, Token, create_scored_tokens
from laoyao.utils.logging import logger

PREFILL_TOKENS_PER_STEP = 2048  # a larger budget would stall the sequences that are streaming
PROMPT_SCORING_CHUNK_SIZE = 128  # prompt tokens whose logits are in memory at once


class QueueFullError(Exception):
    """The submitted sequences do not fit in the free slots and the queue."""


def _compute_batch_attention(
    sequences: Sequence[SequenceState],
    input_lengths: list[int],
    layer_index: int,
    packed_query: Tensor,
    packed_key: Tensor,
    packed_value: Tensor,
) -> Tensor:
    """Compute attention within each sequence. With the first two arguments bound, this is an `AttentionFunction`."""
    queries = packed_query.split(input_lengths, dim=2)
    keys = packed_key.split(input_lengths, dim=2)
    values = packed_value.split(input_lengths, dim=2)
    outputs = [
        sequence.compute_attention(layer_index, query, key, value)
        for sequence, query, key, value in zip(sequences, queries, keys, values, strict=True)
    ]
    return torch.cat(outputs, dim=2)


class Scheduler:
    """Runs the model on a daemon thread, with up to `slot_count` running and `queue_size` waiting sequences."""

    def __init__(self, served_model: ServedModel, slot_count: int, queue_size: int) -> None:
        self.served_model = served_model
        self.capacity = slot_count + queue_size
        self.waiting: deque[SequenceState] = deque()
        self.running: dict[SequenceState, Detokenizer] = {}
        self.generated_token_count = 0
        self._slot_count = slot_count
        self._model = served_model.model
        self._tokenizer = served_model.prompt_tokenizer.tokenizer
        self._queue_condition = threading.Condition()
        threading.Thread(target=self._run_forever, daemon=True).start()

    def submit_sequences(self, sequences: Sequence[SequenceState]) -> None:
        """Enqueue all of `sequences`, or raise `QueueFullError` and enqueue none. This method is thread-safe."""
        with self._queue_condition:
            self.waiting = deque(sequence for sequence in self.waiting if not sequence.is_cancelled)
            if len(self.running) + len(self.waiting) + len(sequences) > self.capacity:
                raise QueueFullError
            self.waiting.extend(sequences)
            self._queue_condition.notify()

    def _run_forever(self) -> None:
        if self._model.lm_head_weight.is_cuda:
            torch.cuda.set_device(self._model.lm_head_weight.device)
        while True:
            self._admit_sequences()
            if not self.running:
                continue
            try:
                self._run_step(list(self.running))
            except Exception as error:  # such as running out of memory: this batch fails, and the server continues
                logger.error(f"{len(self.running)} sequences failed: {error!r}")
                for sequence in list(self.running):
                    self._publish_update(sequence, SequenceUpdate(sequence.index, finish_reason=FinishReason.ERROR))

    def _admit_sequences(self) -> None:
        """Drop cancelled sequences, block until there is work, and move waiting sequences into free slots."""
        with self._queue_condition:
            self.running = {
                sequence: detokenizer for sequence, detokenizer in self.running.items() if not sequence.is_cancelled
            }
            self._queue_condition.wait_for(lambda: self.running or self.waiting)
            prefill_budget = PREFILL_TOKENS_PER_STEP
            while self.waiting and prefill_budget > 0 and len(self.running) < self._slot_count:
                sequence = self.waiting.popleft()
                if sequence.is_cancelled:
                    continue
                stop_strings = sequence.sampling_params.stop_strings
                self.running[sequence] = Detokenizer(self._tokenizer.backend_tokenizer, stop_strings)
                prefill_budget -= len(sequence.prompt_ids)

    @torch.inference_mode()
    def _run_step(self, sequences: list[SequenceState]) -> None:
        """Run one forward pass, and publish one update for each sequence."""
        sequence_states = self._compute_hidden_states(sequences)
        last_states = torch.stack([hidden_states[-1] for hidden_states in sequence_states])
        next_token_logprobs = self._compute_logprobs(last_states)
        if next_token_logprobs.isnan().any():
            raise ArithmeticError("the model's output is not finite")
        for sequence, hidden_states, logprobs in zip(sequences, sequence_states, next_token_logprobs, strict=True):
            update = self._advance_sequence(sequence, hidden_states, logprobs)
            self._publish_update(sequence, update)

    def _compute_hidden_states(self, sequences: list[SequenceState]) -> Sequence[Tensor]:
        """Return the final hidden states [uncached token count, hidden_size] of each sequence."""
        input_ids: list[int] = []
        position_ids: list[int] = []
        input_lengths: list[int] = []
        for sequence in sequences:
            uncached_ids = sequence.uncached_ids
            input_ids += uncached_ids
            position_ids += range(sequence.cached_length, sequence.cached_length + len(uncached_ids))
            input_lengths.append(len(uncached_ids))

        device = self._model.lm_head_weight.device
        packed_states = self._model(
            torch.tensor(input_ids, device=device),
            torch.tensor(position_ids, device=device),
            partial(_compute_batch_attention, sequences, input_lengths),
        )
        return packed_states.split(input_lengths)

    def _compute_logprobs(self, hidden_states: Tensor) -> Tensor:
        """Return fp32 log-probabilities [token_count, vocab_size] for `hidden_states` [token_count, hidden_size]."""
        return apply_linear(hidden_states, self._model.lm_head_weight).float().log_softmax(dim=1)

    def _create_prompt_tokens(self, sequence: SequenceState, hidden_states: Tensor) -> list[Token]:
        """Return the prompt's tokens, scored if the sequence requests it. The first token never has a score."""
        params = sequence.sampling_params
        prompt_ids = sequence.prompt_ids
        if not params.score_prompt:
            return [Token(token_id) for token_id in prompt_ids]
        tokens = [Token(prompt_ids[0])]
        target_ids = prompt_ids[1:]  # hidden state i predicts target i
        for start in range(0, len(target_ids), PROMPT_SCORING_CHUNK_SIZE):
            chunk_ids = target_ids[start : start + PROMPT_SCORING_CHUNK_SIZE]
            logprobs = self._compute_logprobs(hidden_states[start : start + len(chunk_ids)])
            tokens += create_scored_tokens(logprobs, chunk_ids, params.top_logprob_count)
        return tokens

    def _advance_sequence(self, sequence: SequenceState, hidden_states: Tensor, logprobs: Tensor) -> SequenceUpdate:
        """Sample the sequence's next token from `logprobs` [vocab_size], and return the resulting update."""
        params = sequence.sampling_params
        is_prefill = sequence.cached_length == 0
        prompt_tokens = self._create_prompt_tokens(sequence, hidden_states) if is_prefill else []
        sequence.cached_length += len(hidden_states)
        if params.max_tokens == 0:
            return SequenceUpdate(sequence.index, prompt_tokens=prompt_tokens, finish_reason=FinishReason.LENGTH)

        token_id = sequence.sample_token(logprobs)
        sequence.generated_ids.append(token_id)
        self.generated_token_count += 1

        is_eos = token_id == self._tokenizer.eos_token_id
        reached_max_tokens = len(sequence.generated_ids) == params.max_tokens
        detokenizer = self.running[sequence]
        text, found_stop_string = detokenizer.add_token(token_id, is_last=is_eos or reached_max_tokens)
        finish_reason = None
        if is_eos or found_stop_string:
            finish_reason = FinishReason.STOP
        elif reached_max_tokens:
            finish_reason = FinishReason.LENGTH
        tokens = create_scored_tokens(logprobs[None], [token_id], params.top_logprob_count)
        return SequenceUpdate(sequence.index, text, tokens, prompt_tokens, finish_reason)

    def _publish_update(self, sequence: SequenceState, update: SequenceUpdate) -> None:
        if update.finish_reason is not None:
            del self.running[sequence]
            sequence.kv_cache.clear()
        sequence.on_update(update)
