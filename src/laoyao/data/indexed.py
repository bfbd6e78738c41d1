"""Megatron's indexed dataset format: token ids in PREFIX.bin, and the location of each document in PREFIX.idx.

After its header, the index has three arrays: each document's length in tokens (int32), each document's byte offset
in PREFIX.bin (int64), and the document boundaries (int64). Megatron calls the entries of the first two "sequences",
and its boundaries may group several of them. Here every entry counts as one document.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from laoyao.errors import UserError

HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, document count, boundary count
MAGIC = b"MMIDIDX\0\0"
INDEX_VERSION = 1
DTYPES_BY_CODE = {1: "u1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
LENGTH_BYTES = 4
OFFSET_BYTES = 8
BOUNDARY_BYTES = 8
SHARD_FILE_SUFFIXES = (".bin", ".idx")
BLOCK_TOKENS = 2**20


def get_token_dtype(vocab_size: int) -> np.dtype:
    """Return the dtype in which Megatron stores the token ids of a vocabulary of `vocab_size`."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")  # the same threshold as Megatron's


def serialize_index(lengths: np.ndarray, dtype: np.dtype) -> bytes:
    """Return the index of consecutive documents with `lengths` [document_count], in tokens of `dtype`."""
    dtype_code = next(code for code, name in DTYPES_BY_CODE.items() if np.dtype(name) == dtype)
    document_count = len(lengths)
    byte_offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * dtype.itemsize
    boundaries = np.arange(document_count + 1, dtype="<i8")
    header = HEADER.pack(MAGIC, INDEX_VERSION, dtype_code, document_count, len(boundaries))
    return header + lengths.astype("<i4").tobytes() + byte_offsets.astype("<i8").tobytes() + boundaries.tobytes()


def write_index(path: Path, lengths: np.ndarray, dtype: np.dtype) -> None:
    """Write the index of consecutive documents with `lengths` [document_count], in tokens of `dtype`."""
    path.write_bytes(serialize_index(lengths, dtype))


@dataclass(frozen=True)
class IndexedShard:
    """One .bin/.idx pair. No file stays open, so the shard count may exceed the file descriptor limit."""

    prefix: Path
    dtype: np.dtype
    document_count: int
    token_count: int

    @staticmethod
    def from_prefix(prefix: Path) -> "IndexedShard":
        """Read the index's header and last entry. Raise `UserError` if either file is missing or truncated."""
        index_path = Path(f"{prefix}.idx")
        data_path = Path(f"{prefix}.bin")
        for path in (index_path, data_path):
            if not path.is_file():
                raise UserError(f"{path} is missing")
        with index_path.open("rb") as index_file:
            header = index_file.read(HEADER.size).ljust(HEADER.size)
            magic, _, dtype_code, document_count, boundary_count = HEADER.unpack(header)
            if magic != MAGIC or dtype_code not in DTYPES_BY_CODE:
                raise UserError(f"{index_path} is not a Megatron index of token ids")
            array_bytes = (LENGTH_BYTES + OFFSET_BYTES) * document_count + BOUNDARY_BYTES * boundary_count
            if index_path.stat().st_size < HEADER.size + array_bytes:
                raise UserError(f"{index_path} is truncated; restore it or tokenize again")
            dtype = np.dtype(DTYPES_BY_CODE[dtype_code])
            expected_bytes = _read_data_size(index_file, document_count, dtype)
        actual_bytes = data_path.stat().st_size
        if actual_bytes != expected_bytes:
            raise UserError(
                f"{data_path} has {actual_bytes:,} bytes, but its index specifies {expected_bytes:,}; "
                "restore it or tokenize again"
            )
        return IndexedShard(prefix, dtype, document_count, expected_bytes // dtype.itemsize)

    def read_lengths(self) -> np.ndarray:
        """Return each document's length in tokens, [document_count]."""
        return np.fromfile(f"{self.prefix}.idx", "<i4", self.document_count, offset=HEADER.size)

    def read_document_lengths(self, eos_token_id: int) -> np.ndarray:
        """Return the lengths after joining the entries of each document that was split, if documents end with EOS."""
        lengths = self.read_lengths()
        lengths = lengths[lengths > 0]
        last_tokens = [token_ids[block.cumsum() - 1] for token_ids, block in self.read_blocks(lengths)]
        is_document_end = np.concatenate(last_tokens) == eos_token_id
        if not is_document_end[-1]:
            return lengths
        return np.diff(lengths.cumsum(dtype=np.int64)[is_document_end], prepend=0)

    def read_blocks(self, lengths: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the token ids and the lengths of consecutive documents, about `BLOCK_TOKENS` tokens at a time."""
        end_offsets = lengths.cumsum(dtype=np.int64)
        start_index = 0
        while start_index < len(lengths):
            start_offset = int(end_offsets[start_index] - lengths[start_index])
            end_index = min(len(lengths), int(end_offsets.searchsorted(start_offset + BLOCK_TOKENS)) + 1)
            token_count = int(end_offsets[end_index - 1]) - start_offset
            yield self.read_tokens(start_offset, token_count), lengths[start_index:end_index]
            start_index = end_index

    def has_consistent_index(self) -> bool:
        """Return whether no length is negative and every document starts where the previous one ends."""
        byte_sizes = self.read_lengths().astype("<i8") * self.dtype.itemsize
        offsets_position = HEADER.size + LENGTH_BYTES * self.document_count
        byte_offsets = np.fromfile(f"{self.prefix}.idx", "<i8", self.document_count, offset=offsets_position)
        expected_offsets = byte_sizes.cumsum() - byte_sizes
        return bool((byte_sizes >= 0).all() and (byte_offsets == expected_offsets).all())

    def read_tokens(self, start: int, count: int) -> np.ndarray:
        """Return the token ids [count] from token offset `start`, across document boundaries."""
        token_ids = np.fromfile(f"{self.prefix}.bin", self.dtype, count, offset=start * self.dtype.itemsize)
        if len(token_ids) < count:
            raise UserError(f"{self.prefix}.bin was truncated while in use; restore it or tokenize again")
        return token_ids


def _read_data_size(index_file: BinaryIO, document_count: int, dtype: np.dtype) -> int:
    """Return the byte offset at which the last document ends, which is the expected size of the .bin file."""
    if document_count == 0:
        return 0
    last_index = document_count - 1
    index_file.seek(HEADER.size + LENGTH_BYTES * last_index)
    (last_length,) = struct.unpack("<i", index_file.read(LENGTH_BYTES))
    index_file.seek(HEADER.size + LENGTH_BYTES * document_count + OFFSET_BYTES * last_index)
    (last_offset,) = struct.unpack("<q", index_file.read(OFFSET_BYTES))
    return last_offset + last_length * dtype.itemsize
