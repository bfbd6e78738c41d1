"""Derive, from each held-out item, the sets of n-grams whose presence identifies it in a document.

Stored shards record only the method's name, so a change that alters which documents match needs a new `Method`.
"""

import math
import re
import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from laoyao.data.heldout import Item
from laoyao.data.sorted_arrays import find_members, find_run_starts, sort_distinct
from laoyao.data.text_normalization import NGRAM_BYTES, hash_ngrams, normalize_text
from laoyao.errors import UserError

MIN_NGRAMS = 17  # 32 letters; a shorter text may be a common phrase
STRONG_NGRAMS = 64  # a text with this many is identified without the rest of its item
LONG_TEXT_COVERAGE = 0.5
SHORT_TEXT_COVERAGE = 0.8
BOILERPLATE_ITEM_COUNT = 3  # an n-gram of this many items is part of a template or of a stock phrase
MAX_INDEXED_BYTES = 6_000_000  # bounds the memory of a worker
JOINED_VARIANT_COUNT = 4  # the verbatim item, and the item with each kind of label

_CUE_PATTERN = re.compile(r"(?m)^[ #*]{0,4}[^\W\d]{1,12}[:：]")  # such as "Question:" or "助手："
_LABEL_PATTERN = re.compile(r"(?m)^[ \t]{0,8}[(（]?[A-Ha-h][.)．、）]|\([A-H]\)")


class _IndexLimits(NamedTuple):
    max_part_bytes: int
    has_joined_variants: bool


# From the most thorough to the smallest index.
_INDEX_LIMITS = [
    *(_IndexLimits(max_part_bytes, True) for max_part_bytes in (3072, 1536, 768, 384, 192)),
    *(_IndexLimits(max_part_bytes, False) for max_part_bytes in (192, 96)),
]


class Signature(NamedTuple):
    """A document that matches `required_count` of `ngrams`, which are in the text's order, contains the item."""

    item_index: int
    ngrams: np.ndarray
    required_count: int

    def matches_document(self, sorted_document_ngrams: np.ndarray) -> bool:
        """Return whether enough n-grams match, counting those that only an insertion, such as a line number, breaks."""
        positions = np.flatnonzero(find_members(self.ngrams, sorted_document_ngrams))
        gaps = np.diff(positions) - 1
        insertion_gaps = gaps[gaps == NGRAM_BYTES - 1]  # a changed letter breaks one n-gram more
        return bool(len(positions) + insertion_gaps.sum() >= self.required_count)


@dataclass(frozen=True)
class _ItemParts:
    """The normalized text of an item, split at its cues and choice labels, which other layouts spell differently."""

    question: tuple[bytes, ...]
    choices: tuple[bytes, ...]
    answer: tuple[bytes, ...]
    verbatim: bytes
    """The entire item, with its cues and labels."""

    def list_parts(self) -> tuple[tuple[bytes, ...], ...]:
        return self.question, self.choices, self.answer

    def truncate_parts(self, max_bytes: int) -> "_ItemParts":
        question, choices, answer = (_truncate_segments(part, max_bytes) for part in self.list_parts())
        return _ItemParts(question, choices, answer, self.verbatim[:max_bytes])


def _split_at_cues(text: str) -> tuple[bytes, ...]:
    return tuple(filter(None, map(normalize_text, _CUE_PATTERN.split(text))))


def _split_item(item: Item) -> _ItemParts:
    question, *choices = _LABEL_PATTERN.split(item.prompt or item.completion)
    verbatim = normalize_text(item.text)
    if len(choices) < 2:
        return _ItemParts(_split_at_cues(item.prompt), (), _split_at_cues(item.completion), verbatim)
    choice_segments = [segment for choice in choices for segment in _split_at_cues(choice)]
    answer = _split_at_cues(_LABEL_PATTERN.sub("", item.completion)) if item.prompt else ()
    own_answer = tuple(segment for segment in answer if segment not in choice_segments)
    return _ItemParts(_split_at_cues(question), tuple(choice_segments), own_answer, verbatim)


def _truncate_segments(segments: tuple[bytes, ...], max_bytes: int) -> tuple[bytes, ...]:
    truncated = []
    for segment in segments:
        if max_bytes > 0:
            truncated.append(segment[:max_bytes])
        max_bytes -= len(segment)
    return tuple(truncated)


def _select_limits(items: Sequence[_ItemParts]) -> _IndexLimits:
    """Return the first limits for which the estimated index stays within `MAX_INDEXED_BYTES`."""
    part_lengths = np.array([[sum(map(len, part)) for part in item.list_parts()] for item in items])
    has_short_question = part_lengths[:, 0] < STRONG_NGRAMS + NGRAM_BYTES
    for limits in _INDEX_LIMITS:
        lengths = np.minimum(part_lengths, limits.max_part_bytes)
        variant_count = JOINED_VARIANT_COUNT if limits.has_joined_variants else 0
        if lengths.sum() + variant_count * lengths[has_short_question].sum() <= MAX_INDEXED_BYTES:
            return limits
    raise UserError(
        f"--heldout has {len(items):,} items, too many for n-gram matching; "
        "use a subset, or pass --decontamination exact"
    )


def _collect_ngrams(hash_arrays: Sequence[np.ndarray]) -> np.ndarray:
    return sort_distinct(np.concatenate([np.empty(0, np.uint64), *hash_arrays]))


def _list_first_occurrences(hash_arrays: Sequence[np.ndarray]) -> np.ndarray:
    hashes = np.concatenate([np.empty(0, np.uint64), *hash_arrays])
    order = hashes.argsort(kind="stable")
    return hashes[np.sort(order[find_run_starts(hashes[order])])]


class ItemSignatures:
    """The signatures of a held-out set. An item that has none is too short or too generic to identify."""

    def __init__(self, items: Sequence[Item]) -> None:
        all_parts = [_split_item(item) for item in items]
        max_bytes, self._has_joined_variants = _select_limits(all_parts)
        indices_by_parts: dict[_ItemParts, list[int]] = {}  # identical items share the first one's signatures
        for index, parts in enumerate(all_parts):
            indices_by_parts.setdefault(parts.truncate_parts(max_bytes), []).append(index)
        item_ngrams = [
            _collect_ngrams([hash_ngrams(segment) for part in parts.list_parts() for segment in part])
            for parts in indices_by_parts
        ]
        ngrams, item_counts = np.unique(np.concatenate(item_ngrams), return_counts=True)
        self.boilerplate = ngrams[item_counts >= min(BOILERPLATE_ITEM_COUNT, max(2, len(item_ngrams)))]

        self.signatures: list[Signature] = []
        self.unidentifiable_indices: list[int] = []
        for parts, indices in indices_by_parts.items():
            signatures = [Signature(indices[0], *candidate) for candidate in self._list_candidates(parts)]
            self.signatures += signatures
            if not signatures:
                self.unidentifiable_indices += indices

    def _list_candidates(self, parts: _ItemParts) -> Iterator[tuple[np.ndarray, int]]:
        """Yield the n-grams and the required count of each text that identifies the item."""
        question = list(self._match_segments(parts.question))
        yield from question
        has_strong_question = any(len(ngrams) >= STRONG_NGRAMS for ngrams, _ in question)
        if parts.answer:
            for ngrams, required_count in self._match_segments(parts.answer):
                if len(ngrams) >= STRONG_NGRAMS or not parts.question:
                    yield ngrams, required_count
        if has_strong_question:
            return
        has_remainder = bool(parts.choices or (parts.question and parts.answer))
        if has_remainder:
            yield from self._match_segments(parts.question + (parts.choices or parts.answer))
        if not self._has_joined_variants:
            return
        # Cues are a template that the boilerplate does not include, so only a complete copy may match with them.
        verbatim_ngrams = _list_first_occurrences([hash_ngrams(parts.verbatim)])
        if len(verbatim_ngrams) >= MIN_NGRAMS and not find_members(verbatim_ngrams, self.boilerplate).all():
            yield verbatim_ngrams, len(verbatim_ngrams)
        if not has_remainder:
            return
        # Short segments have few n-grams or none, so they are also matched across each common kind of label.
        for labels in ("", string.ascii_lowercase, string.digits[1:]) if parts.choices else ("",):
            labelled = [labels[index : index + 1].encode() + text for index, text in enumerate(parts.choices)]
            yield from self._match_segments([b"".join([*parts.question, *(labelled or parts.answer)])])

    def _match_segments(self, segments: Sequence[bytes]) -> Iterator[tuple[np.ndarray, int]]:
        """Yield at most one candidate: part of the text that is not boilerplate, or else all of the text."""
        hash_arrays = [hash_ngrams(segment) for segment in segments if len(segment) >= NGRAM_BYTES]
        own_arrays = []
        has_own_ngram = False
        for hashes in hash_arrays:
            is_boilerplate = find_members(hashes, self.boilerplate)
            has_own_ngram = has_own_ngram or not is_boilerplate.all()
            own_arrays.append(hashes[~_find_overlapping(is_boilerplate)])
        own_ngrams = _list_first_occurrences(own_arrays)
        ngram_count = len(own_ngrams)
        if ngram_count >= MIN_NGRAMS:
            short_text_count = SHORT_TEXT_COVERAGE * min(ngram_count, STRONG_NGRAMS)
            yield own_ngrams, math.ceil(max(short_text_count, LONG_TEXT_COVERAGE * ngram_count))
        elif has_own_ngram:
            all_ngrams = _list_first_occurrences(hash_arrays)
            if len(all_ngrams) >= MIN_NGRAMS:
                yield all_ngrams, len(all_ngrams)


def _find_overlapping(is_marked: np.ndarray) -> np.ndarray:
    """Return which n-grams of a text share a byte with a marked one."""
    if not is_marked.any():
        return is_marked
    overlap_counts = np.convolve(is_marked, np.ones(2 * NGRAM_BYTES - 1, int))
    return overlap_counts[NGRAM_BYTES - 1 : NGRAM_BYTES - 1 + len(is_marked)] > 0
