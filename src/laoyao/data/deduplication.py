"""Find the first occurrence of each document in a sequence of shards, with bounded memory.

Documents are compared by a 64-bit hash of their tokens. The hash space is divided into ranges, and one range of all
shards is in memory at a time. Beyond that, the memory is one bit for each document.
"""

import bisect
import math
from collections.abc import Sequence

import numpy as np

from laoyao.data.encoded_shard import EncodedShard
from laoyao.data.sorted_arrays import find_run_starts

DOCUMENTS_PER_RANGE = 2**22
HASH_COUNT = 2**64


class FirstOccurrences:
    """For each document of `shards`, whether no earlier document has the same tokens."""

    def __init__(self, shards: Sequence[EncodedShard]) -> None:
        self._shards = shards
        document_counts = [shard.metadata["documents"] for shard in shards]
        # Each shard's bits start at a byte boundary.
        self._byte_offsets = np.cumsum([0, *(math.ceil(count / 8) for count in document_counts)]).tolist()
        self._bits = np.zeros(self._byte_offsets[-1], np.uint8)
        range_count = math.ceil(sum(document_counts) / DOCUMENTS_PER_RANGE)
        for index in range(range_count):
            self._mark_range(HASH_COUNT * index // range_count, HASH_COUNT * (index + 1) // range_count)

    def _mark_range(self, start_hash: int, end_hash: int) -> None:
        hash_arrays = []
        position_arrays = []
        for shard, byte_offset in zip(self._shards, self._byte_offsets, strict=False):
            table = shard.load_document_table()
            start = bisect.bisect_left(table["hash"], start_hash, key=int)
            end = bisect.bisect_left(table["hash"], end_hash, key=int)
            rows = np.array(table[start:end])
            rows = rows[find_run_starts(rows["hash"])]  # so a frequent document takes one row for each shard
            hash_arrays.append(rows["hash"])
            position_arrays.append(rows["index"].astype(np.int64) + 8 * byte_offset)
        hashes = np.concatenate(hash_arrays)
        if not len(hashes):
            return
        order = hashes.argsort()
        run_starts = np.flatnonzero(find_run_starts(hashes[order]))
        first_positions = np.minimum.reduceat(np.concatenate(position_arrays)[order], run_starts)
        np.add.at(self._bits, first_positions >> 3, (1 << (first_positions & 7)).astype(np.uint8))

    def get_mask(self, shard_index: int) -> np.ndarray:
        """Return the result for the documents of one shard, as bool [document_count]."""
        bits = self._bits[self._byte_offsets[shard_index] : self._byte_offsets[shard_index + 1]]
        document_count = self._shards[shard_index].metadata["documents"]
        return np.unpackbits(bits, count=document_count, bitorder="little").view(bool)
