"""The state of one requested sequence: its sampling parameters, its random generator and its KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from laoyao.inference.packed import compute_attention

MIN_SAMPLING_TEMPERATURE = 1e-4  # below this, decoding is greedy


class FinishReason(StrEnum):
    """Why a sequence ended. The first two values are OpenAI's `finish_reason`."""

    STOP = "stop"  # at the EOS token or a stop string
    LENGTH = "length"
    ERROR = "error"


@dataclass(frozen=True)
class SamplingParams:
    """How to generate a sequence, and which log-probabilities to report."""

    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0  # 0 disables it
    top_p: float = 1.0
    seed: int | None = None
    stop_strings: Sequence[str] = ()
    top_logprob_count: int = 0  # how many of the most likely tokens to report at each position
    score_prompt: bool = False  # whether to compute the log-probabilities of the prompt's tokens


@dataclass(frozen=True)
class Token:
    """A token of a prompt or a completion."""

    id: int
    logprob: float | None = None  # before temperature scaling; None if the token was not scored
    top_logprobs: Sequence[tuple[int, float]] = ()  # the id and log-probability of the most likely tokens


@dataclass(frozen=True)
class SequenceUpdate:
    """What one scheduler step adds to a sequence."""

    sequence_index: int
    text: str = ""
    tokens: Sequence[Token] = ()
    prompt_tokens: Sequence[Token] = ()  # only in the sequence's first update
    finish_reason: FinishReason | None = None


def create_scored_tokens(logprobs: Tensor, token_ids: Sequence[int], top_logprob_count: int) -> list[Token]:
    """Look up each of `token_ids`, and the most likely tokens, in its row of `logprobs` [token_count, vocab_size]."""
    token_logprobs = logprobs[range(len(token_ids)), token_ids].tolist()
    top_values, top_ids = logprobs.topk(top_logprob_count, dim=1)
    rows = zip(token_ids, token_logprobs, top_ids.tolist(), top_values.tolist(), strict=True)
    return [
        Token(token_id, logprob, list(zip(row_ids, row_values, strict=True)))
        for token_id, logprob, row_ids, row_values in rows
    ]


@dataclass(eq=False)
class SequenceState:
    """A sequence in the scheduler. Instances compare and hash by identity."""

    index: int  # among the sequences of its request
    prompt_ids: list[int]
    sampling_params: SamplingParams
    on_update: Callable[[SequenceUpdate], None]  # called on the scheduler's thread
    is_cancelled: bool = False
    generated_ids: list[int] = field(default_factory=list)
    cached_length: int = 0  # tokens in the KV cache
    # For each layer index, the keys and values: [2, 1, query_group_count, max_length, head_dim].
    kv_cache: dict[int, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._rng = torch.Generator()
        if self.sampling_params.seed is None:
            self._rng.seed()
        else:
            self._rng.manual_seed(self.sampling_params.seed % 2**63)

    @property
    def uncached_ids(self) -> list[int]:
        """The input of the next step: the prompt for the prefill, and then the last generated token."""
        return self.generated_ids[-1:] if self.generated_ids else self.prompt_ids

    def compute_attention(self, layer_index: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Append `key` and `value` to the KV cache, and attend to the cache. This is an `AttentionFunction`."""
        _, group_count, token_count, head_dim = key.shape
        is_prefill = self.cached_length == 0
        if is_prefill:
            max_length = len(self.prompt_ids) + self.sampling_params.max_tokens
            self.kv_cache[layer_index] = key.new_empty(2, 1, group_count, max_length, head_dim)
        cached_keys, cached_values = self.kv_cache[layer_index][:, :, :, : self.cached_length + token_count]
        cached_keys[:, :, self.cached_length :] = key
        cached_values[:, :, self.cached_length :] = value
        if is_prefill:
            return compute_attention(query, key, value)

        # The single new token attends to every key, so a group's query heads can be the rows of one unmasked query.
        grouped_query = query.reshape(1, group_count, -1, head_dim)
        return F.scaled_dot_product_attention(grouped_query, cached_keys, cached_values).reshape(query.shape)

    def sample_token(self, logprobs: Tensor) -> int:
        """Sample a token id from `logprobs` [vocab_size].

        Each sequence has a generator of its own, so the result does not depend on the rest of the batch.
        """
        params = self.sampling_params
        if params.temperature < MIN_SAMPLING_TEMPERATURE or params.top_k == 1:
            return int(logprobs.argmax())

        probabilities = (logprobs / params.temperature).softmax(dim=0)
        sorted_ids = None
        if params.top_k or params.top_p < 1:
            vocab_size = len(probabilities)
            candidate_count = min(params.top_k, vocab_size) if params.top_k else vocab_size
            probabilities, sorted_ids = probabilities.topk(candidate_count)

        # Inverse transform sampling, restricted to the shortest prefix that has `top_p` of the probability mass.
        cumulative = probabilities.double().cumsum(dim=0)
        cutoff_index = int(torch.searchsorted(cumulative, cumulative[-1] * params.top_p))
        uniform_sample = float(torch.rand((), generator=self._rng))
        sampled_index = int(torch.searchsorted(cumulative, cumulative[cutoff_index] * uniform_sample))
        return sampled_index if sorted_ids is None else int(sorted_ids[sampled_index])
