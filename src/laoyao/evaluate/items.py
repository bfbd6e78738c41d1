"""Encoding held-out items as scoring requests, and converting their scores to rows of items.jsonl."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from laoyao.data.heldout import Item
from laoyao.errors import UserError
from laoyao.evaluate.choices import Choices, find_choices
from laoyao.evaluate.records import ChoiceScore, ScoredRow
from laoyao.evaluate.scoring import ScoringRequest, truncate_request
from laoyao.inference.tokenizer import PromptTokenizer


@dataclass(frozen=True)
class EncodedItem:
    """An item with its token ids."""

    item: Item
    choices: Choices | None
    request: ScoringRequest  # its continuations are the choices, then the completion unless that equals a choice
    completion_index: int  # in `request.continuations`
    completion_byte_count: int  # in UTF-8, after truncation
    is_truncated: bool

    def create_row(self, log_likelihoods: Sequence[float]) -> ScoredRow:
        """Return the item's row, given the summed log-likelihood of each continuation of `request`."""
        if not all(map(math.isfinite, log_likelihoods)):
            raise UserError(f"the model's output for the item '{self.item.id}' is not finite; try --dtype float32")
        scores = [
            ChoiceScore(nll=-log_likelihood, tokens=len(continuation))
            for log_likelihood, continuation in zip(log_likelihoods, self.request.continuations, strict=True)
        ]
        completion_score = scores[self.completion_index]
        row: ScoredRow = {
            "id": self.item.id,
            "category": self.item.category,
            "nll": completion_score["nll"],
            "tokens": completion_score["tokens"],
            "bytes": self.completion_byte_count,
            "truncated": self.is_truncated,
            "is_mcq": self.choices is not None,
        }
        if self.choices is None:
            return row

        labels = self.choices.labels
        choice_scores = {label: scores[index] for index, label in enumerate(labels)}
        row["gold"] = labels[self.choices.gold]
        row["pick_avg_norm"] = min(labels, key=lambda label: _compute_mean_nll(choice_scores[label]))
        row["pick_sum"] = min(labels, key=lambda label: choice_scores[label]["nll"])
        row["choices"] = choice_scores
        return row


def _compute_mean_nll(score: ChoiceScore) -> float:
    return score["nll"] / score["tokens"]


@dataclass(frozen=True)
class _ParsedItem:
    """The texts to encode for an item."""

    item: Item
    prompt: str
    completion: str
    choices: Choices | None
    continuations: list[str]


def _parse_item(item: Item) -> _ParsedItem:
    # Tokenizers attach a space to the next word, so the prompt's trailing spaces move to the completion.
    prompt = item.prompt.rstrip(" ")
    completion = item.text[len(prompt) :]
    choices = find_choices(prompt, completion)
    continuations = list(choices.continuations) if choices else []
    if completion not in continuations:
        continuations.append(completion)
    return _ParsedItem(item, prompt, completion, choices, continuations)


def _create_encoded_item(
    parsed_item: _ParsedItem, full_request: ScoringRequest, prompt_tokenizer: PromptTokenizer, max_length: int
) -> EncodedItem:
    if not all(full_request.continuations):
        raise UserError(
            f"the completion of the item '{parsed_item.item.id}' encodes to no tokens; change or remove it in --data"
        )
    request = truncate_request(full_request, max_length)
    completion_index = parsed_item.continuations.index(parsed_item.completion)
    completion_ids = request.continuations[completion_index]
    scored_text = parsed_item.completion
    if completion_ids != full_request.continuations[completion_index]:
        scored_text = prompt_tokenizer.tokenizer.decode(completion_ids)
    return EncodedItem(
        item=parsed_item.item,
        choices=parsed_item.choices,
        request=request,
        completion_index=completion_index,
        completion_byte_count=len(scored_text.encode()),
        is_truncated=request != full_request,
    )


def encode_items(prompt_tokenizer: PromptTokenizer, items: Sequence[Item], max_length: int) -> list[EncodedItem]:
    """Encode each item's prompt and continuations separately, and truncate them to `max_length` input tokens."""
    parsed_items = [_parse_item(item) for item in items]
    # One call for all continuations and one for all prompts, so that the tokenizer encodes them in parallel.
    continuations = [text for parsed_item in parsed_items for text in parsed_item.continuations]
    encoded_continuations = iter(prompt_tokenizer.encode_texts(continuations))
    encoded_prompts = prompt_tokenizer.encode_prompts([parsed_item.prompt for parsed_item in parsed_items])

    encoded_items = []
    for parsed_item, prompt_ids in zip(parsed_items, encoded_prompts, strict=True):
        continuation_ids = list(islice(encoded_continuations, len(parsed_item.continuations)))
        full_request = ScoringRequest(prompt_ids, continuation_ids)
        encoded_items.append(_create_encoded_item(parsed_item, full_request, prompt_tokenizer, max_length))
    return encoded_items
