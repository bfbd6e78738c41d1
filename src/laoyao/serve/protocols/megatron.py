"""The API of Megatron's text generation server."""

from fastapi import Request
from fastapi.responses import JSONResponse, Response

from laoyao.serve.generation import Generation
from laoyao.serve.protocols.base import ProtocolHandler
from laoyao.serve.schemas import InvalidRequestError, MegatronBody
from laoyao.serve.sequence import SamplingParams


def _create_sampling_params(body: MegatronBody) -> SamplingParams:
    stop_strings = []
    if body.stop_on_eol:
        stop_strings = ["\n"]
    elif body.stop_on_double_eol:
        stop_strings = ["\n\n"]
    return SamplingParams(
        max_tokens=body.tokens_to_generate,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p or 1.0,  # Megatron disables it with 0
        seed=body.random_seed if body.random_seed >= 0 else None,
        stop_strings=stop_strings,
        score_prompt=body.logprobs,
    )


class MegatronHandler(ProtocolHandler):
    """Handles `PUT /api`."""

    async def generate_text(self, body: MegatronBody, request: Request) -> Response:
        """Continue each prompt. Every field of the response covers the prompt and its continuation."""
        if body.tokens_to_generate == 0 and not body.logprobs:
            raise InvalidRequestError("tokens_to_generate", "0 requires logprobs=true")
        prompts = await self._encode_prompts(body.prompts, "prompts")
        if body.add_BOS:
            prompts = [self._prepend_eos_token(prompt_ids) for prompt_ids in prompts]
        self._validate_prompts(
            prompts, body.tokens_to_generate, prompt_field_name="prompts", max_tokens_field_name="tokens_to_generate"
        )

        generation = Generation(self._scheduler, request, prompts, _create_sampling_params(body))
        outputs = await generation.wait_for_outputs()
        sequences = [output.prompt_tokens + output.tokens for output in outputs]
        response: dict[str, object] = {
            "text": [prompt + output.text for prompt, output in zip(body.prompts, outputs, strict=True)],
            "tokens": [[token.id for token in tokens] for tokens in sequences],
            "segments": [[self._decode_ids([token.id]) for token in tokens] for tokens in sequences],
        }
        if body.logprobs:
            response["logprobs"] = [[token.logprob for token in tokens[1:]] for tokens in sequences]
        return JSONResponse(response)

    def _prepend_eos_token(self, prompt_ids: list[int]) -> list[int]:
        """Megatron's `add_BOS` uses the EOS token, which precedes a document in training."""
        eos_token_id = self._tokenizer.eos_token_id
        if prompt_ids[:1] == [eos_token_id]:
            return prompt_ids
        return [eos_token_id, *prompt_ids]
