"""Random access to a weighted interleaving of shuffled token streams, without a precomputed index.

A *window* is `seq_length` consecutive tokens of a stream, and is the content of one training sample.
"""

import bisect
import hashlib
import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from laoyao.data.indexed import IndexedShard

WEIGHT_SCALE = 2**48
FEISTEL_ROUNDS = 4


def _divide_rounding_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class StrideSchedule:
    """Interleaves streams in proportion to their weights, by stride scheduling.

    Sample k of a stream has the virtual time (k + 1/2) / weight, where the weights sum to 1. Samples are ordered by
    virtual time, and then by stream name. Weights are scaled to integers, so the order is exact at any position.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        scaled_weights = {stream: round(weight * WEIGHT_SCALE) for stream, weight in weights.items()}
        self._weights = {stream: weight for stream, weight in scaled_weights.items() if weight}
        self._total_weight = sum(self._weights.values())

    def _compute_virtual_time(self, stream: str, sample_index: int) -> int:
        return (2 * sample_index + 1) * self._total_weight // (2 * self._weights[stream])

    def locate_sample(self, position: int) -> tuple[str, dict[str, int]]:
        """Return the stream that supplies the sample at `position`, and each stream's sample count before it."""
        # Count in closed form up to a virtual time that at most `position` samples precede, and simulate the rest.
        start_time = max(0, position - len(self._weights))
        sample_counts = {
            stream: _divide_rounding_up(2 * weight * start_time - self._total_weight, 2 * self._total_weight)
            for stream, weight in self._weights.items()
        }
        heap = sorted((self._compute_virtual_time(stream, count), stream) for stream, count in sample_counts.items())
        for _ in range(position - sum(sample_counts.values())):
            _, stream = heap[0]
            sample_counts[stream] += 1
            heapq.heapreplace(heap, (self._compute_virtual_time(stream, sample_counts[stream]), stream))
        _, next_stream = heap[0]
        return next_stream, sample_counts


def permute_index(index: int, size: int, key: str) -> int:
    """Map `index` through the pseudorandom permutation of `range(size)` that `key` selects.

    A Feistel network permutes a range of an even number of bits. It is reapplied until the result is below `size`,
    which is known as cycle walking.
    """
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & half_mask
        for round_index in range(FEISTEL_ROUNDS):
            digest = hashlib.blake2b(f"{key}/{round_index}/{right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) & half_mask)
        index = (left << half_bits) | right
        if index < size:
            return index


class ShardGroup:
    """Shards that were added to a stream together, concatenated into one circular buffer of tokens.

    Windows cross shard boundaries and wrap around at the end, so a shard may be shorter than `seq_length`.
    """

    def __init__(self, shards: Sequence[IndexedShard], seq_length: int) -> None:
        self._shards = shards
        self._seq_length = seq_length
        self._shard_offsets = [0, *itertools.accumulate(shard.token_count for shard in shards)]
        self._token_count = self._shard_offsets[-1]
        self.window_count = _divide_rounding_up(self._token_count, seq_length)

    def read_window(self, window_index: int) -> np.ndarray:
        """Return a window's token ids as int64 [seq_length + 1]. The extra token is the last label."""
        chunks = []
        offset = window_index * self._seq_length
        remaining_tokens = self._seq_length + 1
        while remaining_tokens:
            shard_index = bisect.bisect_right(self._shard_offsets, offset) - 1
            offset_in_shard = offset - self._shard_offsets[shard_index]
            chunk_length = min(remaining_tokens, self._shard_offsets[shard_index + 1] - offset)
            chunks.append(self._shards[shard_index].read_tokens(offset_in_shard, chunk_length))
            offset = (offset + chunk_length) % self._token_count
            remaining_tokens -= chunk_length
        return np.concatenate(chunks, dtype=np.int64)


class _EpochPosition(NamedTuple):
    epoch: int
    offset: int
    """The number of windows that precede this position in the epoch."""
    initial_group_count: int
    """The number of shard groups that the stream had when the epoch started."""


class SampleStream:
    """An infinite sequence of samples that visits each window once per epoch, in a new order each epoch.

    An epoch shuffles together the windows of all shard groups that exist at its start. A group that is added during
    an epoch is shuffled separately and appended to that epoch, so no window is repeated or skipped.
    """

    def __init__(self, shuffle_key: str) -> None:
        self._shuffle_key = shuffle_key
        self._groups: list[ShardGroup] = []
        # The windows of group i are numbered from _window_offsets[i] to _window_offsets[i + 1], exclusive.
        self._window_offsets = [0]
        # For each group, the sample index and the epoch position at which it was added.
        self._start_indices: list[int] = []
        self._start_positions: list[_EpochPosition] = []

    def add_group(self, group: ShardGroup, sample_index: int) -> None:
        """Add `group` to the stream from `sample_index` onward. Earlier samples do not change."""
        position = _EpochPosition(epoch=0, offset=0, initial_group_count=0)
        if self._groups:
            position = self._get_epoch_position(sample_index)
        self._groups.append(group)
        if position.offset == 0:  # the epoch has not started, so its shuffle includes the new group
            position = position._replace(initial_group_count=len(self._groups))
        self._window_offsets.append(self._window_offsets[-1] + group.window_count)
        self._start_indices.append(sample_index)
        self._start_positions.append(position)

    def _get_epoch_position(self, sample_index: int) -> _EpochPosition:
        group_count = bisect.bisect_right(self._start_indices, sample_index)  # the groups added up to this sample
        start_position = self._start_positions[group_count - 1]
        elapsed_samples = sample_index - self._start_indices[group_count - 1]
        epoch_length = self._window_offsets[group_count]
        elapsed_epochs, offset = divmod(start_position.offset + elapsed_samples, epoch_length)
        initial_group_count = group_count if elapsed_epochs else start_position.initial_group_count
        return _EpochPosition(start_position.epoch + elapsed_epochs, offset, initial_group_count)

    def _find_group_index(self, window_index: int) -> int:
        return bisect.bisect_right(self._window_offsets, window_index) - 1

    def read_sample(self, sample_index: int) -> np.ndarray:
        """Return the token ids of the stream's sample number `sample_index`, as int64 [seq_length + 1]."""
        epoch, offset, initial_group_count = self._get_epoch_position(sample_index)
        shuffle_start = 0
        shuffle_end = self._window_offsets[initial_group_count]
        if offset >= shuffle_end:  # within a group that was added during this epoch
            appended_group_index = self._find_group_index(offset)
            shuffle_start = self._window_offsets[appended_group_index]
            shuffle_end = self._window_offsets[appended_group_index + 1]
        key = f"{self._shuffle_key}/{epoch}/{shuffle_start}"
        window_index = shuffle_start + permute_index(offset - shuffle_start, shuffle_end - shuffle_start, key)
        group_index = self._find_group_index(window_index)
        return self._groups[group_index].read_window(window_index - self._window_offsets[group_index])
