"""Detect held-out items inside training documents."""

from collections.abc import Iterator, Sequence
from typing import Literal, Protocol

import numpy as np

from laoyao.data.heldout import Item
from laoyao.data.item_signatures import ItemSignatures
from laoyao.data.sorted_arrays import sort_distinct
from laoyao.data.text_normalization import hash_ngrams, normalize_text

Method = Literal["ngram", "exact"]

SAMPLING_STRIDE = 8
NGRAMS_PER_REQUIRED_SAMPLE = 14  # more than the stride, because a match may be divided into several runs
MAX_SIGNATURES_PER_NGRAM = 64
FILTER_BITS = 24
WINDOW_CHARACTERS = 2**20  # a longer document is searched in overlapping windows, which bounds the memory
WINDOW_OVERLAP = 2**15

MIN_EXACT_PROMPT_CHARACTERS = 48  # a shorter prompt may be a common phrase
EXACT_PREFIX_CHARACTERS = 48  # an automaton over the full patterns would be ten times as large


class Detector(Protocol):
    """Searches documents for the items of one held-out set."""

    unidentifiable_indices: list[int]
    """The items that are too short or too generic to match any document."""
    boilerplate_ngram_count: int

    def find_items(self, documents: Sequence[str]) -> dict[int, list[int]]:
        """Return the indices of the items in each document that has any, by document index."""


def create_detector(items: Sequence[Item], method: Method) -> Detector:
    """Index `items` for `method`."""
    return NgramDetector(items) if method == "ngram" else ExactDetector(items)


class NgramDetector:
    """Finds candidates from a sample of each document's n-grams, and then verifies them on all of its n-grams."""

    def __init__(self, items: Sequence[Item]) -> None:
        item_signatures = ItemSignatures(items)
        self.unidentifiable_indices = sorted(item_signatures.unidentifiable_indices)
        self.boilerplate_ngram_count = len(item_signatures.boilerplate)
        self._signatures = item_signatures.signatures

        # An inverted index: the signatures of n-gram i are _postings[_posting_starts[i]:][:_posting_counts[i]].
        ngrams = np.concatenate([np.empty(0, np.uint64), *(signature.ngrams for signature in self._signatures)])
        sizes = [len(signature.ngrams) for signature in self._signatures]
        order = ngrams.argsort()
        self._postings = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[order]
        ngrams = ngrams[order]
        self._ngrams = sort_distinct(ngrams)
        self._posting_starts = ngrams.searchsorted(self._ngrams).astype(np.int32)
        counts = np.diff(self._posting_starts, append=len(ngrams)).astype(np.int32)
        is_frequent = counts > MAX_SIGNATURES_PER_NGRAM
        self._posting_counts = np.where(is_frequent, 0, counts)

        omitted_counts = np.bincount(self._postings[np.repeat(is_frequent, counts)], minlength=len(sizes))
        required_counts = np.array([signature.required_count for signature in self._signatures], int)
        self._required_samples = (required_counts - omitted_counts) // NGRAMS_PER_REQUIRED_SAMPLE
        self._filter = np.zeros(2**FILTER_BITS, bool)  # a Bloom filter with one hash function
        self._filter[_get_filter_slots(self._ngrams)] = True

    def find_items(self, documents: Sequence[str]) -> dict[int, list[int]]:
        """Return the indices of the items in each document that has any, by document index."""
        items_by_document: dict[int, set[int]] = {}
        for document_indices, windows in _batch_windows(documents):
            verified_index = None
            for window_index, signature_index in self._find_candidates(windows):
                if window_index != verified_index:
                    window_ngrams = np.sort(hash_ngrams(windows[window_index]))
                    verified_index = window_index
                signature = self._signatures[signature_index]
                if signature.matches_document(window_ngrams):
                    items_by_document.setdefault(document_indices[window_index], set()).add(signature.item_index)
        return {index: sorted(item_indices) for index, item_indices in items_by_document.items()}

    def _find_candidates(self, windows: Sequence[bytes]) -> Iterator[tuple[int, int]]:
        """Yield `(window index, signature index)` for each pair that shares enough sampled n-grams, by window."""
        # With this padding, a window's samples do not depend on the windows before it.
        padded_windows = [window + bytes(SAMPLING_STRIDE - len(window) % SAMPLING_STRIDE) for window in windows]
        hashes = hash_ngrams(b"".join(padded_windows), SAMPLING_STRIDE)
        positions = np.flatnonzero(self._filter.take(_get_filter_slots(hashes)))
        positions = positions[hashes[positions].argsort()]  # a binary search is faster for sorted keys
        ngram_indices = self._ngrams.searchsorted(hashes[positions])
        is_indexed = self._ngrams.take(ngram_indices, mode="clip") == hashes[positions]
        ngram_indices = ngram_indices[is_indexed]
        window_ends = np.cumsum([len(window) for window in padded_windows])
        window_indices = window_ends.searchsorted(positions[is_indexed] * SAMPLING_STRIDE, side="right")

        counts = self._posting_counts[ngram_indices]
        posting_offsets = np.repeat(self._posting_starts[ngram_indices] - (counts.cumsum() - counts), counts)
        signature_indices = self._postings[posting_offsets + np.arange(counts.sum())]
        pair_keys = np.repeat(window_indices, counts) * len(self._signatures) + signature_indices
        pair_keys, sample_counts = np.unique(pair_keys, return_counts=True)
        window_indices, signature_indices = np.divmod(pair_keys, len(self._signatures))
        is_candidate = sample_counts >= self._required_samples[signature_indices]
        return zip(window_indices[is_candidate].tolist(), signature_indices[is_candidate].tolist(), strict=True)


def _get_filter_slots(hashes: np.ndarray) -> np.ndarray:
    return (hashes >> np.uint64(64 - FILTER_BITS)).view(np.int64)


def _batch_windows(documents: Sequence[str]) -> Iterator[tuple[list[int], list[bytes]]]:
    """Yield batches of normalized windows, with the index of each window's document."""
    document_indices: list[int] = []
    windows: list[bytes] = []
    batch_bytes = 0
    for document_index, document in enumerate(documents):
        for start in range(0, len(document), WINDOW_CHARACTERS):
            window = normalize_text(document[start : start + WINDOW_CHARACTERS + WINDOW_OVERLAP])
            document_indices.append(document_index)
            windows.append(window)
            batch_bytes += len(window)
            if batch_bytes >= WINDOW_CHARACTERS:
                yield document_indices, windows
                document_indices = []
                windows = []
                batch_bytes = 0
    if windows:
        yield document_indices, windows


class ExactDetector:
    """Searches for each item's exact prompt, or for its full text if the prompt is short."""

    boilerplate_ngram_count = 0

    def __init__(self, items: Sequence[Item]) -> None:
        from ahocorasick_rs import AhoCorasick

        self.unidentifiable_indices: list[int] = []
        patterns_by_prefix: dict[str, list[tuple[int, str]]] = {}
        for item_index, item in enumerate(items):
            pattern = item.prompt.strip()
            if len(pattern) < MIN_EXACT_PROMPT_CHARACTERS:
                pattern = item.text.strip()
            if pattern:
                patterns_by_prefix.setdefault(pattern[:EXACT_PREFIX_CHARACTERS], []).append((item_index, pattern))
            else:
                self.unidentifiable_indices.append(item_index)
        self._prefix_automaton = AhoCorasick(list(patterns_by_prefix))
        self._patterns_by_prefix_index = list(patterns_by_prefix.values())

    def find_items(self, documents: Sequence[str]) -> dict[int, list[int]]:
        """Return the indices of the items in each document that has any, by document index."""
        item_indices = map(self._search_document, documents)
        return {document_index: indices for document_index, indices in enumerate(item_indices) if indices}

    def _search_document(self, document: str) -> list[int]:
        item_indices = set()
        for prefix_index, start, _ in self._prefix_automaton.find_matches_as_indexes(document, overlapping=True):
            for item_index, pattern in self._patterns_by_prefix_index[prefix_index]:
                if document.startswith(pattern, start):
                    item_indices.add(item_index)
        return sorted(item_indices)
