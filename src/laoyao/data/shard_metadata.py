"""The metadata files that record which shards an input split produced, and from which input and settings.

The string keys in this module are a stored format. A split is tokenized again unless its stored fingerprint equals
the current one, so changing a key of `SplitFingerprint` would retokenize every existing corpus.

A file of format version 2 is named by its fingerprint, and is never overwritten with another. Version 1 had one file
for each input path and split index.
"""

import json
import os
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import xxhash

from laoyao.errors import UserError
from laoyao.utils.files import read_versioned_record, write_record

METADATA_DIRECTORY = "receipts"
FORMAT_VERSION = 2


class StoredInputFile(TypedDict):
    """The identity and version of an input file."""

    path: str
    size: int
    mtime_ns: int


class StoredReadOptions(TypedDict):
    """The options that turn an input file's rows into categorized texts."""

    text: str
    at_least: dict[str, float]
    one_of: dict[str, list[str]]
    category: str
    by_column: bool


class StoredSettings(TypedDict):
    """The settings that turn texts into tokens."""

    tokenizer_sha256: str
    vocab_size: int
    end_token: int
    max_seq_len: int | None
    heldout_hash: str | None
    decontamination: NotRequired[str]
    """The method, unless it is "exact" or there is no held-out set."""


class SplitFingerprint(TypedDict):
    """Everything that determines the tokens of an input file's splits."""

    input: StoredInputFile
    reading: StoredReadOptions
    settings: StoredSettings


class ShardMetadata(TypedDict):
    """One shard."""

    prefix: str
    """The path without .bin or .idx, relative to the data directory."""
    category: str
    tokens: int
    documents: int
    xxh3: str
    """The checksum of the .bin file."""
    index_xxh3: NotRequired[str]
    """The checksum of the .idx file, which format version 1 lacks."""


class Contamination(TypedDict):
    """The documents of one category that a split lost to decontamination."""

    documents: int
    items: list[tuple[int, int]]
    """Each matching item's index in the held-out set, and its number of documents."""


class SplitMetadata(SplitFingerprint):
    """The contents of one file in `METADATA_DIRECTORY`. Format version 1 lacks the optional keys."""

    name: str
    shards: list[ShardMetadata]
    """The split's documents by category, before deduplication and the validation split."""
    skipped: dict[str, int]
    """The number of skipped rows for each reason: "empty", "filtered", "invalid" or "heldout"."""
    lines: NotRequired[int]
    invalid_rows: NotRequired[list[tuple[int, str]]]
    contamination: NotRequired[dict[str, Contamination]]
    ignored: NotRequired[str]
    """The reason that a .json file is not a part of the corpus."""


def compute_split_key(fingerprint: SplitFingerprint, split_index: int) -> str:
    """Return the name of a split's metadata file and lease."""
    return xxhash.xxh3_64_hexdigest(json.dumps([fingerprint, split_index], sort_keys=True).encode())


def _get_version_1_name(input_path: str, split_index: int) -> str:
    return f"{xxhash.xxh3_64_hexdigest(os.fsencode(input_path))}-{split_index:04d}"


def read_metadata_file(path: Path) -> SplitMetadata | None:
    """Return the contents of a metadata file, or None if it is missing or unreadable."""
    try:
        _, record = read_versioned_record(path, FORMAT_VERSION)
    except (FileNotFoundError, UserError):
        return None
    return cast(SplitMetadata, record)


def read_split_metadata(data_directory: Path, fingerprint: SplitFingerprint, split_index: int) -> SplitMetadata | None:
    """Return the metadata of a split with `fingerprint`, or None if there is none."""
    names = (
        compute_split_key(fingerprint, split_index),
        _get_version_1_name(fingerprint["input"]["path"], split_index),
    )
    for name in names:
        metadata = read_metadata_file(data_directory / METADATA_DIRECTORY / f"{name}.json")
        if metadata is not None and all(metadata.get(key) == value for key, value in fingerprint.items()):
            return metadata
    return None


def write_split_metadata(data_directory: Path, split_key: str, metadata: SplitMetadata) -> None:
    """Write a split's metadata file, which marks the split as complete."""
    write_record(data_directory / METADATA_DIRECTORY / f"{split_key}.json", metadata, FORMAT_VERSION)


def list_metadata_paths(data_directory: Path) -> list[Path]:
    """Return the paths of the metadata files of both format versions, sorted."""
    return sorted((data_directory / METADATA_DIRECTORY).glob("[0-9a-f]*.json"))


def list_version_1_metadata(data_directory: Path) -> list[tuple[int, SplitMetadata]]:
    """Return the split index and the contents of each readable metadata file of format version 1."""
    paths = [path for path in list_metadata_paths(data_directory) if "-" in path.stem]
    pairs = [(int(path.stem.partition("-")[2]), read_metadata_file(path)) for path in paths]
    return [(split_index, metadata) for split_index, metadata in pairs if metadata is not None]
