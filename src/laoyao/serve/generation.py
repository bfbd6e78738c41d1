"""The link between one HTTP request, on the event loop, and its sequences, on the scheduler's thread."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from fastapi import Request

from laoyao.serve.scheduler import QueueFullError, Scheduler
from laoyao.serve.schemas import ApiError, ClientDisconnectedError
from laoyao.serve.sequence import FinishReason, SamplingParams, SequenceState, SequenceUpdate, Token

DISCONNECT_POLL_SECONDS = 0.1


@dataclass
class SequenceOutput:
    """The accumulated updates of one sequence."""

    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    prompt_tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def apply_update(self, update: SequenceUpdate) -> None:
        """Append the text and the tokens of `update`."""
        self.text += update.text
        self.tokens += update.tokens
        self.prompt_tokens += update.prompt_tokens
        self.finish_reason = update.finish_reason


class Generation:
    """Submits `samples_per_prompt` sequences for each prompt, and collects their outputs in prompt-major order."""

    def __init__(
        self,
        scheduler: Scheduler,
        request: Request,
        prompts: list[list[int]],
        sampling_params: SamplingParams,
        samples_per_prompt: int = 1,
    ) -> None:
        self._request = request
        self._event_loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[SequenceUpdate] = asyncio.Queue()

        sequences: list[SequenceState] = []
        for prompt_ids in prompts:
            for sample_index in range(samples_per_prompt):
                sample_params = _offset_seed(sampling_params, sample_index)
                sequences.append(SequenceState(len(sequences), prompt_ids, sample_params, self._enqueue_update))
        self.outputs = [SequenceOutput() for _ in sequences]
        self.prompt_token_count = sum(map(len, prompts))

        request.state.sequences.extend(sequences)  # for CancellationMiddleware
        try:
            scheduler.submit_sequences(sequences)
        except QueueFullError:
            raise ApiError(HTTPStatus.TOO_MANY_REQUESTS, "the queue is full; try again shortly") from None

    def _enqueue_update(self, update: SequenceUpdate) -> None:
        """Called on the scheduler's thread."""
        with suppress(RuntimeError):  # the event loop has closed
            self._event_loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def stream_updates(self) -> AsyncIterator[SequenceUpdate]:
        """Apply each update to `outputs` and yield it, until all sequences finish. Raise `ApiError` on a failure."""
        unfinished_count = len(self.outputs)
        while unfinished_count:
            if await self._request.is_disconnected():
                raise ClientDisconnectedError
            try:
                update = await asyncio.wait_for(self._updates.get(), DISCONNECT_POLL_SECONDS)
            except TimeoutError:
                continue
            if update.finish_reason is FinishReason.ERROR:
                raise ApiError(HTTPStatus.INTERNAL_SERVER_ERROR, "the model failed; see the server's output")
            self.outputs[update.sequence_index].apply_update(update)
            if update.finish_reason is not None:
                unfinished_count -= 1
            yield update

    async def wait_for_outputs(self) -> list[SequenceOutput]:
        """Return the outputs once all sequences have finished."""
        async for _ in self.stream_updates():
            pass
        return self.outputs


def _offset_seed(sampling_params: SamplingParams, offset: int) -> SamplingParams:
    if sampling_params.seed is None:
        return sampling_params
    return replace(sampling_params, seed=sampling_params.seed + offset)
