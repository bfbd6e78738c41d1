"""OpenAI's completions and chat completions APIs."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypedDict, cast

import jinja2
from fastapi import Request
from fastapi.responses import JSONResponse, Response, StreamingResponse

from laoyao.serve.generation import Generation, SequenceOutput
from laoyao.serve.protocols.base import ProtocolHandler, validate_sequence_count
from laoyao.serve.schemas import (
    MAX_SEQUENCES_PER_REQUEST,
    ApiError,
    ChatBody,
    CompletionBody,
    InvalidRequestError,
    Message,
    OpenAIBody,
)
from laoyao.serve.sequence import SamplingParams, SequenceUpdate, Token

# Returns the endpoint-specific fields of a choice, given its index and its complete output or one streamed update.
ChoiceFormatter = Callable[[int, SequenceOutput | SequenceUpdate], dict[str, object]]


class Usage(TypedDict):
    """The `usage` of a response."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Logprobs(TypedDict):
    """The `logprobs` of a completion choice. Each list has one entry for each token."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


def _create_sampling_params(body: OpenAIBody, max_tokens: int) -> SamplingParams:
    return SamplingParams(
        max_tokens=max_tokens,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        seed=body.seed,
        stop_strings=[body.stop] if isinstance(body.stop, str) else body.stop,
    )


def _list_prompts(body: CompletionBody) -> list[str] | list[list[int]]:
    """Return `body.prompt` as a non-empty list of prompts, whether it is one prompt or several."""
    if isinstance(body.prompt, str):
        return [body.prompt]
    if not body.prompt or isinstance(body.prompt[0], int):
        return [cast(list[int], body.prompt)]
    return cast(list[str] | list[list[int]], body.prompt)


def _get_message_text(message: Message) -> str:
    if isinstance(message.content, str):
        return message.content
    return "".join(part.text for part in message.content)


def _compute_usage(generation: Generation) -> Usage:
    completion_token_count = sum(len(output.tokens) for output in generation.outputs)
    return {
        "prompt_tokens": generation.prompt_token_count,
        "completion_tokens": completion_token_count,
        "total_tokens": generation.prompt_token_count + completion_token_count,
    }


def _format_event(payload: Mapping[str, object]) -> str:
    """Return a server-sent event."""
    return f"data: {json.dumps(payload)}\n\n"


class OpenAIHandler(ProtocolHandler):
    """Handles `POST /v1/completions` and `POST /v1/chat/completions`."""

    async def create_completion(self, body: CompletionBody, request: Request) -> Response:
        """Generate `body.n` choices for each prompt, which is a text or a list of token ids."""
        raw_prompts = _list_prompts(body)
        validate_sequence_count(len(raw_prompts), MAX_SEQUENCES_PER_REQUEST, "prompt")  # before encoding them
        if isinstance(raw_prompts[0], str):
            prompts = await self._encode_prompts(cast(list[str], raw_prompts), "prompt")
        else:
            prompts = cast(list[list[int]], raw_prompts)
        self._validate_prompts(
            prompts,
            body.max_tokens,
            prompt_field_name="prompt",
            max_tokens_field_name="max_tokens",
            samples_per_prompt=body.n,
        )

        sampling_params = _create_sampling_params(body, body.max_tokens)
        if body.logprobs is not None:
            sampling_params = replace(sampling_params, top_logprob_count=body.logprobs, score_prompt=body.echo)
        generation = Generation(self._scheduler, request, prompts, sampling_params, body.n)
        prompt_texts = [prompt if isinstance(prompt, str) else self._decode_ids(prompt) for prompt in raw_prompts]

        def format_choice(index: int, output: SequenceOutput | SequenceUpdate) -> dict[str, object]:
            prompt_text = prompt_texts[index // body.n]
            tokens: Sequence[Token]
            if body.echo and output.prompt_tokens:
                text = prompt_text + output.text
                tokens = [*output.prompt_tokens, *output.tokens]
                text_offset = 0
            else:
                text = output.text
                tokens = output.tokens
                # The accumulated output already ends with `text`.
                text_offset = len(prompt_text) + len(generation.outputs[index].text) - len(text)
            logprobs = None if body.logprobs is None else self._format_logprobs(tokens, text_offset)
            return {"text": text, "logprobs": logprobs}

        return await self._create_response(generation, body, "text_completion", format_choice)

    async def create_chat_completion(self, body: ChatBody, request: Request) -> Response:
        """Generate `body.n` assistant messages. Without a token limit, they may fill the context."""
        prompt_ids = await self._encode_messages(body.messages)
        max_tokens = body.max_completion_tokens or body.max_tokens
        if not max_tokens:
            max_tokens = max(1, self._served_model.context_length - len(prompt_ids))
        self._validate_prompts(
            [prompt_ids],
            max_tokens,
            prompt_field_name="messages",
            max_tokens_field_name="max_tokens",
            samples_per_prompt=body.n,
        )

        sampling_params = _create_sampling_params(body, max_tokens)
        generation = Generation(self._scheduler, request, [prompt_ids], sampling_params, body.n)
        object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        message_key = "delta" if body.stream else "message"

        def format_choice(_index: int, output: SequenceOutput | SequenceUpdate) -> dict[str, object]:
            if output.prompt_tokens:  # a complete output, or the first update of a stream
                return {message_key: {"role": "assistant", "content": output.text}}
            return {message_key: {"content": output.text}}

        return await self._create_response(generation, body, object_type, format_choice)

    async def _encode_messages(self, messages: list[Message]) -> list[int]:
        if not self._tokenizer.chat_template:
            raise InvalidRequestError("messages", "this model's tokenizer has no chat template; use /v1/completions")
        conversation = [{"role": message.role, "content": _get_message_text(message)} for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        except jinja2.TemplateError as error:
            raise InvalidRequestError("messages", str(error)) from None
        self._validate_text_lengths([text], "messages")
        (prompt_ids,) = await asyncio.to_thread(self._prompt_tokenizer.encode_texts, [text], parse_special_tokens=True)
        return prompt_ids

    def _format_logprobs(self, tokens: Sequence[Token], text_offset: int) -> Logprobs:
        """`text_offset` is the character index of the first token, counted from the start of the prompt."""
        logprobs: Logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token in tokens:
            token_text = self._decode_ids([token.id])
            logprobs["tokens"].append(token_text)
            logprobs["token_logprobs"].append(token.logprob)
            logprobs["top_logprobs"].append(self._format_top_logprobs(token))
            logprobs["text_offset"].append(text_offset)
            text_offset += len(token_text)
        return logprobs

    def _format_top_logprobs(self, token: Token) -> dict[str, float] | None:
        """Return the log-probabilities of `token` and of the most likely tokens, by text."""
        if token.logprob is None:
            return None
        # All partial UTF-8 sequences decode to U+FFFD. In ascending order, the most likely overwrites the others.
        candidates = sorted([*token.top_logprobs, (token.id, token.logprob)], key=lambda candidate: candidate[1])
        return {self._decode_ids([token_id]): logprob for token_id, logprob in candidates}

    async def _create_response(
        self, generation: Generation, body: OpenAIBody, object_type: str, format_choice: ChoiceFormatter
    ) -> Response:
        """Return a stream of server-sent events if `body.stream` is set, and otherwise one JSON object."""
        metadata = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": object_type,
            "created": int(time.time()),
            "model": self._served_model.name,
        }

        def create_choice(index: int, output: SequenceOutput | SequenceUpdate) -> dict[str, object]:
            return {"index": index, "finish_reason": output.finish_reason, **format_choice(index, output)}

        async def stream_events() -> AsyncIterator[str]:
            try:
                async for update in generation.stream_updates():
                    yield _format_event({**metadata, "choices": [create_choice(update.sequence_index, update)]})
                if body.stream_options.include_usage:
                    yield _format_event({**metadata, "choices": [], "usage": _compute_usage(generation)})
            except ApiError as error:  # the response's status has already been sent
                yield _format_event(error.body)
            yield "data: [DONE]\n\n"

        if body.stream:
            return StreamingResponse(stream_events(), media_type="text/event-stream")
        outputs = await generation.wait_for_outputs()
        choices = [create_choice(index, output) for index, output in enumerate(outputs)]
        return JSONResponse({**metadata, "choices": choices, "usage": _compute_usage(generation)})
