"""The encoding and validation of prompts, which all protocols share."""

import asyncio

from laoyao.serve.scheduler import Scheduler
from laoyao.serve.schemas import MAX_SEQUENCES_PER_REQUEST, InvalidRequestError

MAX_CHARACTERS_PER_TOKEN = 256  # bounds the length of a text, which is checked before time is spent on encoding it


class ProtocolHandler:
    """The base class of request handlers. A `field_name` is the request field that an error response names."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._served_model = scheduler.served_model
        self._prompt_tokenizer = scheduler.served_model.prompt_tokenizer
        self._tokenizer = self._prompt_tokenizer.tokenizer

    def _decode_ids(self, token_ids: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=False)

    def _validate_text_lengths(self, texts: list[str], field_name: str) -> None:
        context_length = self._served_model.context_length
        character_count = max(map(len, texts))
        if character_count > MAX_CHARACTERS_PER_TOKEN * context_length:
            raise InvalidRequestError(
                field_name, f"{character_count} characters exceed the context of {context_length} tokens"
            )

    async def _encode_prompts(self, texts: list[str], field_name: str) -> list[list[int]]:
        """Encode on a worker thread, so that the event loop is not blocked."""
        self._validate_text_lengths(texts, field_name)
        return await asyncio.to_thread(self._prompt_tokenizer.encode_prompts, texts)

    def _validate_prompts(
        self,
        prompts: list[list[int]],
        max_tokens: int,
        *,
        prompt_field_name: str,
        max_tokens_field_name: str,
        samples_per_prompt: int = 1,
    ) -> None:
        """Check the number of sequences, the range of the token ids, and that every sequence fits in the context."""
        max_sequence_count = min(MAX_SEQUENCES_PER_REQUEST, self._scheduler.capacity)
        validate_sequence_count(len(prompts) * samples_per_prompt, max_sequence_count, prompt_field_name)

        context_length = self._served_model.context_length
        vocab_size = len(self._served_model.model.lm_head_weight)
        for prompt_ids in prompts:
            if not prompt_ids or min(prompt_ids) < 0 or max(prompt_ids) >= vocab_size:
                raise InvalidRequestError(
                    prompt_field_name, f"expected one or more token ids from 0 to {vocab_size - 1}"
                )
            prompt_length = len(prompt_ids)
            if prompt_length + max_tokens > context_length:
                field_name = prompt_field_name if prompt_length > context_length else max_tokens_field_name
                raise InvalidRequestError(
                    field_name,
                    f"{prompt_length} prompt tokens and {max_tokens} new tokens exceed the context of {context_length}",
                )


def validate_sequence_count(sequence_count: int, max_sequence_count: int, field_name: str) -> None:
    """Raise `InvalidRequestError` if a request has more than `max_sequence_count` sequences."""
    if sequence_count > max_sequence_count:
        raise InvalidRequestError(
            field_name, f"a request may have at most {max_sequence_count} sequences, and this has {sequence_count}"
        )
