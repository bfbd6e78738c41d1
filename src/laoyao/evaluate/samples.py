"""Greedy continuations of a few prompts, which the report shows next to the scores."""

from collections.abc import Sequence

from laoyao.data.heldout import Item, sample_items
from laoyao.evaluate.records import GeneratedSample
from laoyao.inference.generate import generate_text
from laoyao.inference.loading import LoadedModel

MAX_NEW_TOKENS = 32
FALLBACK_PROMPT_CHARACTERS = 80  # an item without a prompt uses this many characters of its completion


def generate_samples(loaded_model: LoadedModel, items: Sequence[Item], sample_count: int) -> list[GeneratedSample]:
    """Continue `sample_count` prompts, the same ones for every checkpoint. Skip those that fill the context."""
    samples: list[GeneratedSample] = []
    for item in sample_items(items, sample_count):
        prompt = item.prompt.rstrip(" ") or item.completion[:FALLBACK_PROMPT_CHARACTERS]
        (prompt_ids,) = loaded_model.prompt_tokenizer.encode_prompts([prompt])
        if len(prompt_ids) < loaded_model.context_length:
            samples.append({"prompt": prompt, "text": generate_text(loaded_model, prompt, MAX_NEW_TOKENS)})
    return samples
