"""The documents of one category of one input split, and the files that store them.

Encoding writes them as one shard. Deduplication and the validation split then *partition* that shard, by giving each
document a role. A partition keeps the documents of every role, so another partition can be derived from it without
the input file.
"""

import enum
import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import xxhash

from laoyao.data.indexed import SHARD_FILE_SUFFIXES, IndexedShard
from laoyao.data.leases import Lease
from laoyao.data.shard_metadata import METADATA_DIRECTORY, ShardMetadata
from laoyao.data.shard_writer import ShardWriter, move_shard, open_valid_shard, parse_shard_stem
from laoyao.errors import UserError
from laoyao.utils.files import read_record, write_atomically, write_record

DOCUMENTS_DIRECTORY = f"{METADATA_DIRECTORY}/documents"
# One row for each document, sorted by the hash of its tokens and then by its index in the shard.
DOCUMENT_TABLE_DTYPE = np.dtype([("hash", "<u8"), ("index", "<u4"), ("length", "<u4")])
COPY_BYTES = 2**22


class Role(enum.IntEnum):
    """What a document is used for. Partition files store the values and the lowercase names."""

    TRAINING = 0
    VALIDATION = 1
    DUPLICATE = 2


type Partition = dict[Role, ShardMetadata]
"""The shard of each role that has documents."""


class _Source(NamedTuple):
    """Files that together have all the documents."""

    roles: np.ndarray
    shards: Mapping[Role, IndexedShard]


@dataclass(frozen=True)
class EncodedShard:
    """An entry of a split's metadata. It is pickled for worker processes."""

    data_directory: Path
    metadata: ShardMetadata
    eos_token_id: int
    max_document_length: int | None

    @cached_property
    def key(self) -> str:
        """The name of the shard's directory and lease."""
        return xxhash.xxh3_64_hexdigest(self.metadata["prefix"].encode())

    @cached_property
    def directory(self) -> Path:
        """The directory of the document table, the partitions and the documents that are not trained on."""
        return self.data_directory / DOCUMENTS_DIRECTORY / self.key

    @property
    def staged_prefix(self) -> Path:
        """The shard's prefix until it is partitioned. No manifest lists it, so it can be deleted afterwards."""
        return self.directory / "staged"

    @property
    def table_path(self) -> Path:
        return self.directory / "documents.npy"

    def is_available(self) -> bool:
        """Return whether all the documents are on disk."""
        return self._find_source() is not None

    def _open_shard(self, prefix: str | Path, shard: ShardMetadata) -> IndexedShard | None:
        return open_valid_shard(self.data_directory / prefix, shard["tokens"])

    def _find_source(self) -> _Source | None:
        """Another process may be partitioning, so the locations are tried in the order in which it fills them."""
        for prefix in (self.staged_prefix, self.metadata["prefix"]):
            shard = self._open_shard(prefix, self.metadata)
            if shard is not None:
                return _Source(np.zeros(self.metadata["documents"], np.uint8), {Role.TRAINING: shard})
        for path in sorted(self.directory.glob("*.json")):
            partition = self.read_partition(path.stem)
            if partition and self.table_path.exists():
                shards = {role: self._open_shard(shard["prefix"], shard) for role, shard in partition.items()}
                return _Source(np.load(path.with_suffix(".npy")), cast(dict[Role, IndexedShard], shards))
        return None

    def _require_source(self) -> _Source:
        source = self._find_source()
        if source is None:
            raise UserError(f"{self.metadata['prefix']} was deleted while in use; run the command again")
        return source

    def write_document_table(self) -> bool:
        """Hash the documents, unless that has been done. Return True, as a task of `WorkerPool` must."""
        if self.table_path.exists():
            return True
        shard = self._require_source().shards[Role.TRAINING]
        lengths = shard.read_lengths()
        if len(lengths) != self.metadata["documents"]:
            lengths = shard.read_document_lengths(self.eos_token_id)
        table = np.empty(len(lengths), DOCUMENT_TABLE_DTYPE)
        table["hash"] = np.fromiter(_hash_documents(shard, lengths), np.uint64, len(lengths))
        table["index"] = np.arange(len(lengths))
        table["length"] = lengths
        _save_array(self.table_path, table[table["hash"].argsort(kind="stable")])
        return True

    def load_document_table(self) -> np.ndarray:
        """Map the document table into memory."""
        return np.load(self.table_path, mmap_mode="r")

    def read_partition(self, roles_key: str) -> Partition | None:
        """Return the partition with the roles that `roles_key` identifies, or None if any of its files is missing."""
        with suppress(FileNotFoundError, UserError):
            partition = read_partition_file(self.directory / f"{roles_key}.json")
            has_shards = all(self._open_shard(shard["prefix"], shard) for shard in partition.values())
            if has_shards and (self.directory / f"{roles_key}.npy").exists():
                return partition
        return None

    def find_partition(self, roles: np.ndarray | None) -> Partition | None:
        """Return the partition for `roles`, if it has been written. None means that every document is trained on."""
        if roles is None and self._open_shard(self.metadata["prefix"], self.metadata):
            return {Role.TRAINING: self.metadata}
        return self.read_partition(_compute_roles_key(roles))

    def write_partition(self, roles: np.ndarray | None, lease: Lease) -> Partition:
        """Write the partition for `roles` [document_count] unless it exists, delete the staged shard, and return it."""
        partition = self.find_partition(roles)
        if partition is None and roles is None and self._open_shard(self.staged_prefix, self.metadata):
            move_shard(self.staged_prefix, self.data_directory / self.metadata["prefix"], self.metadata)
            return {Role.TRAINING: self.metadata}
        if partition is None:
            partition = self._copy_documents(roles, lease)
        for suffix in SHARD_FILE_SUFFIXES:
            self.staged_prefix.with_suffix(suffix).unlink(missing_ok=True)
        return partition

    def _copy_documents(self, roles: np.ndarray | None, lease: Lease) -> Partition:
        roles_key = _compute_roles_key(roles)
        if roles is None:
            roles = np.zeros(self.metadata["documents"], np.uint8)
        source = self._require_source()
        table = self.load_document_table()
        lengths = np.empty(len(table), np.int64)
        lengths[table["index"]] = table["length"]
        dtype = next(iter(source.shards.values())).dtype
        stem = parse_shard_stem(self.metadata["prefix"])

        partition: Partition = {}
        with ExitStack() as stack:
            writers = {
                role: stack.enter_context(closing(ShardWriter(lease.temporary_directory, dtype)))
                for role in Role
                if role in roles
            }
            _copy_runs(source, roles, lengths * dtype.itemsize, writers, lease)
            for role, writer in writers.items():
                max_length = self.max_document_length if role is Role.TRAINING else None
                category = self.metadata["category"]
                shard = writer.finish_shard(self.data_directory, category, stem, lengths[roles == role], max_length)
                if role is not Role.TRAINING:
                    shard["prefix"] = f"{DOCUMENTS_DIRECTORY}/{self.key}/{role.name.lower()}-{shard['xxh3']}"
                writer.move_to(self.data_directory / shard["prefix"], shard)
                partition[role] = shard
        _save_array(self.directory / f"{roles_key}.npy", roles)
        shards_by_name = {role.name.lower(): shard for role, shard in partition.items()}
        write_record(self.directory / f"{roles_key}.json", {"shards": shards_by_name})
        return partition


def read_partition_file(path: Path) -> Partition:
    """Return the shards that a partition's JSON file lists."""
    return {Role[name.upper()]: shard for name, shard in read_record(path)["shards"].items()}


def _compute_roles_key(roles: np.ndarray | None) -> str:
    return "all" if roles is None else xxhash.xxh3_64_hexdigest(roles.tobytes())


def _save_array(path: Path, array: np.ndarray) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, array)


def _hash_documents(shard: IndexedShard, lengths: np.ndarray) -> Iterator[int]:
    for token_ids, block_lengths in shard.read_blocks(lengths):
        tokens = token_ids.data
        start = 0
        for end in block_lengths.cumsum().tolist():
            yield xxhash.xxh3_64_intdigest(tokens[start:end])
            start = end


def _copy_runs(
    source: _Source, roles: np.ndarray, byte_sizes: np.ndarray, writers: Mapping[Role, ShardWriter], lease: Lease
) -> None:
    """Copy each run of consecutive documents that have the same previous role and the same new role."""
    is_run_start = np.concatenate([[True], (roles[1:] != roles[:-1]) | (source.roles[1:] != source.roles[:-1])])
    run_starts = np.flatnonzero(is_run_start)
    run_sizes = np.add.reduceat(byte_sizes, run_starts)
    runs = zip(source.roles[run_starts].tolist(), roles[run_starts].tolist(), run_sizes.tolist(), strict=True)
    buffer = memoryview(bytearray(min(COPY_BYTES, int(run_sizes.max()))))
    bytes_since_heartbeat = 0
    with ExitStack() as stack:
        files: dict[Role, io.BufferedReader] = {
            role: stack.enter_context(Path(f"{shard.prefix}.bin").open("rb")) for role, shard in source.shards.items()
        }
        for source_role, role, remaining_bytes in runs:
            while remaining_bytes:
                byte_count = files[source_role].readinto(buffer[:remaining_bytes])
                if not byte_count:
                    raise UserError(f"{files[source_role].name} was truncated while in use; run the command again")
                writers[role].append_tokens(buffer[:byte_count])
                remaining_bytes -= byte_count
                bytes_since_heartbeat += byte_count
                if bytes_since_heartbeat >= COPY_BYTES:
                    lease.send_heartbeat()
                    bytes_since_heartbeat = 0
