"""`laoyao generate`: text generation with transformers' `generate` and its KV cache."""

import torch
import transformers

from laoyao.errors import UserError
from laoyao.inference.loading import LoadedModel


def generate_text(
    loaded_model: LoadedModel,
    prompt: str,
    max_new_tokens: int,
    *,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stream: bool = False,
) -> str:
    """Return the continuation of `prompt`. `temperature=0` decodes greedily, and `stream` also prints each token."""
    model = loaded_model.model
    tokenizer = loaded_model.prompt_tokenizer.tokenizer
    (prompt_ids,) = loaded_model.prompt_tokenizer.encode_prompts([prompt])
    remaining_length = loaded_model.context_length - len(prompt_ids)
    if remaining_length <= 0:
        raise UserError(
            f"--prompt has {len(prompt_ids):,} tokens, which fills the model's context of "
            f"{loaded_model.context_length:,}; use a shorter prompt"
        )

    if seed is None:
        torch.seed()
    else:
        torch.manual_seed(seed)
    do_sample = temperature != 0
    sampling_options = {"temperature": temperature, "top_k": top_k, "top_p": top_p} if do_sample else {}
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None
    input_ids = torch.tensor([prompt_ids], device=model.device)
    output_ids = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=min(max_new_tokens, remaining_length),
        do_sample=do_sample,
        repetition_penalty=repetition_penalty,
        streamer=streamer,
        **sampling_options,
    )
    return tokenizer.decode(output_ids[0, len(prompt_ids) :], skip_special_tokens=True)
