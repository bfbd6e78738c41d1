"""Write a shard under a name that includes a hash of its contents.

Writing a shard again is therefore harmless, and a run never reads different tokens under a name that it has used.
"""

import os
import re
import uuid
from collections.abc import Buffer
from pathlib import Path

import numpy as np
import xxhash

from laoyao.data.indexed import IndexedShard, serialize_index
from laoyao.data.shard_metadata import ShardMetadata
from laoyao.errors import UserError
from laoyao.utils.files import fsync_path
from laoyao.utils.ownership import is_replaceable, quarantine_file

SHARD_PREFIX_SUFFIX = "_text_document"  # Megatron's naming convention
MAX_STEM_CHARACTERS = 60
MAX_STEM_BYTES = 200
HASH_CHARACTERS = 10
WRITEBACK_BYTES = 2**23


def create_shard_stem(file_name: str, split_index: int) -> str:
    """Return the start of a shard's file name: split 3 of `en/part.1.jsonl.gz` gives `en-part-1-0003`."""
    name_without_suffix = re.sub(r"(?i)\.(parquet|n?d?jsonl?)(\.\w+)?$", "", file_name)
    safe_name = re.sub(r"[^\w-]+", "-", name_without_suffix)[-MAX_STEM_CHARACTERS:]
    return f"{safe_name.encode()[-MAX_STEM_BYTES:].decode(errors='ignore')}-{split_index:04d}"


def parse_shard_stem(prefix: str) -> str:
    """Return the stem in a shard's prefix."""
    return Path(prefix).name.rpartition("-")[0]


def open_valid_shard(prefix: Path, token_count: int) -> IndexedShard | None:
    """Return the shard at `prefix`, or None if it is missing, truncated or has another size."""
    try:
        shard = IndexedShard.from_prefix(prefix)
    except (UserError, FileNotFoundError):
        return None
    return shard if shard.token_count == token_count else None


def move_shard(source_prefix: Path, target_prefix: Path, shard: ShardMetadata) -> None:
    """Rename both files of `shard`. A file at the target that has other contents is quarantined."""
    target_prefix.parent.mkdir(parents=True, exist_ok=True)
    for suffix, checksum in ((".bin", shard["xxh3"]), (".idx", shard["index_xxh3"])):
        target_path = Path(f"{target_prefix}{suffix}")
        if not is_replaceable(target_path, [checksum]):
            quarantine_file(target_path)
        Path(f"{source_prefix}{suffix}").replace(target_path)


class ShardWriter:
    """Appends token ids to a temporary file, and then completes it with an index."""

    def __init__(self, temporary_directory: Path, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._prefix = temporary_directory / uuid.uuid4().hex
        self._file = self._prefix.with_suffix(".bin").open("wb")
        self._hasher = xxhash.xxh3_64()
        self._writeback_offset = 0

    def close(self) -> None:
        """Close the temporary file."""
        self._file.close()

    def append_tokens(self, token_ids: Buffer) -> None:
        """Append token ids of the shard's dtype."""
        self._file.write(token_ids)
        self._hasher.update(token_ids)
        offset = self._file.tell()
        if offset - self._writeback_offset >= WRITEBACK_BYTES:
            # Linux starts writing dirty pages without evicting them, so the final fsync has little left to wait for.
            length = offset - self._writeback_offset
            os.posix_fadvise(self._file.fileno(), self._writeback_offset, length, os.POSIX_FADV_DONTNEED)
            self._writeback_offset = offset

    def finish_shard(
        self, data_directory: Path, category: str, stem: str, lengths: np.ndarray, max_length: int | None
    ) -> ShardMetadata:
        """Write the index of documents with `lengths`, sync both files, and return the shard's name and metadata."""
        self.close()
        entry_lengths = _split_long_documents(lengths, max_length)
        index_bytes = serialize_index(entry_lengths, self._dtype)
        self._prefix.with_suffix(".idx").write_bytes(index_bytes)
        fsync_path(self._prefix.with_suffix(".bin"))
        fsync_path(self._prefix.with_suffix(".idx"))

        checksum = self._hasher.hexdigest()
        index_checksum = xxhash.xxh3_64_hexdigest(index_bytes)
        prefix = f"{category}/{stem}-{checksum[:HASH_CHARACTERS]}{SHARD_PREFIX_SUFFIX}"
        # The tokens determine the index unless documents are split. Format version 1 ignored that in its names.
        existing_shard = open_valid_shard(data_directory / prefix, int(lengths.sum()))
        if len(entry_lengths) != len(lengths) or (existing_shard and existing_shard.document_count != len(lengths)):
            combined_checksum = xxhash.xxh3_64_hexdigest((checksum + index_checksum).encode())
            prefix = f"{category}/{stem}-{combined_checksum[:HASH_CHARACTERS]}{SHARD_PREFIX_SUFFIX}"
        return {
            "prefix": prefix,
            "category": category,
            "tokens": int(lengths.sum()),
            "documents": len(lengths),
            "xxh3": checksum,
            "index_xxh3": index_checksum,
        }

    def move_to(self, prefix: Path, shard: ShardMetadata) -> None:
        """Rename the finished files to `prefix`."""
        move_shard(self._prefix, prefix, shard)


def _split_long_documents(lengths: np.ndarray, max_length: int | None) -> np.ndarray:
    """Replace each length over `max_length` with chunks of `max_length` and a remainder: 25 -> 10, 10, 5."""
    if max_length is None:
        return lengths
    lengths = lengths.astype(np.int64)
    chunk_counts = (lengths + max_length - 1) // max_length
    chunk_lengths = np.full(chunk_counts.sum(), max_length)
    last_chunk_indices = np.cumsum(chunk_counts) - 1
    chunk_lengths[last_chunk_indices] = lengths - (chunk_counts - 1) * max_length
    return chunk_lengths
