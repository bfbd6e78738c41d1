"""Decide which documents are trained on, which form the validation split, and which are duplicates.

A document's role depends only on the documents of its own and of earlier `tokenize` calls. Adding an input therefore
changes no existing shard.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from laoyao.data.deduplication import FirstOccurrences
from laoyao.data.encoded_shard import EncodedShard, Role
from laoyao.data.sorted_arrays import find_members

MIN_VALIDATION_CATEGORY_DOCUMENTS = 1000


def compute_validation_size(document_count: int) -> int:
    """Return the size of a category's validation split: 15 of 1,000 distinct documents, and 5,000 of 100 million."""
    return math.isqrt(document_count) // 2 if document_count >= MIN_VALIDATION_CATEGORY_DOCUMENTS else 0


class DocumentRoles:
    """The roles of the documents of `shards`, which are in order of precedence. `calls` has each shard's call."""

    def __init__(
        self, shards: Sequence[EncodedShard], calls: Sequence[int], *, deduplicate: bool, validation_split: bool
    ) -> None:
        self._shards = shards
        self._deduplicate = deduplicate
        self._first_occurrences = FirstOccurrences(shards) if deduplicate or validation_split else None
        self._validation_hashes = np.empty(0, np.uint64)
        if validation_split:
            self._validation_hashes = self._select_validation_hashes(calls)

    def _select_validation_hashes(self, calls: Sequence[int]) -> np.ndarray:
        """Each call adds its distinct documents with the smallest hashes, up to the category's validation size."""
        assert self._first_occurrences is not None
        indices_by_group: dict[tuple[int, str], list[int]] = {}
        for index, shard in enumerate(self._shards):
            indices_by_group.setdefault((calls[index], shard.metadata["category"]), []).append(index)
        document_counts = Counter[str]()
        selections = [self._validation_hashes]
        for (_, category), indices in indices_by_group.items():
            previous_size = compute_validation_size(document_counts[category])
            document_counts[category] += sum(int(self._first_occurrences.get_mask(index).sum()) for index in indices)
            quota = compute_validation_size(document_counts[category]) - previous_size
            smallest_hashes = np.empty(0, np.uint64)
            for index in indices if quota else ():
                table = self._shards[index].load_document_table()
                hashes = table["hash"][self._first_occurrences.get_mask(index)[table["index"]]]
                smallest_hashes = np.sort(np.concatenate([smallest_hashes, hashes[:quota]]))[:quota]
            selections.append(smallest_hashes)
        return np.sort(np.concatenate(selections))

    def compute_roles(self, shard_index: int) -> np.ndarray | None:
        """Return each document's role as uint8 [document_count], or None if all documents are trained on."""
        if self._first_occurrences is None:
            return None
        is_first = self._first_occurrences.get_mask(shard_index)
        roles = np.full(len(is_first), Role.TRAINING, np.uint8)
        if self._deduplicate:
            roles[~is_first] = Role.DUPLICATE
        if len(self._validation_hashes):
            table = self._shards[shard_index].load_document_table()
            indices = table["index"][find_members(table["hash"], self._validation_hashes)]
            # A copy of a validation document is never trained on, even without deduplication.
            roles[indices] = np.where(is_first[indices], Role.VALIDATION, Role.DUPLICATE)
        return roles if roles.any() else None

    def count_training_tokens(self, shard_index: int) -> int:
        """Return the number of tokens that one shard keeps for training."""
        shard = self._shards[shard_index]
        roles = self.compute_roles(shard_index)
        if roles is None:
            return shard.metadata["tokens"]
        table = shard.load_document_table()
        return int(table["length"][roles[table["index"]] == Role.TRAINING].sum())
