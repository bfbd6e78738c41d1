"""Tokenize one input split into one shard for each category, and record the result in a metadata file."""

import itertools
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from laoyao.data.corpus import MissingColumnError
from laoyao.data.corpus_reader import InvalidRowsError, ReadReport, read_split
from laoyao.data.data_record import HeldoutSetting
from laoyao.data.decontamination import Detector, create_detector
from laoyao.data.encoded_shard import EncodedShard
from laoyao.data.heldout import read_items
from laoyao.data.indexed import get_token_dtype
from laoyao.data.input_splits import InputSplit
from laoyao.data.leases import Lease, LeaseRequest, run_with_lease
from laoyao.data.shard_metadata import (
    Contamination,
    ShardMetadata,
    SplitFingerprint,
    SplitMetadata,
    compute_split_key,
    read_split_metadata,
    write_split_metadata,
)
from laoyao.data.shard_writer import ShardWriter, create_shard_stem
from laoyao.data.tokenizer import Encoder, Engine, Tokenizer
from laoyao.errors import UserError

MAX_CATEGORIES = 200

_loading_lock = threading.Lock()


@dataclass(frozen=True)
class EncodingTask:
    """The parameters that all splits of one `laoyao tokenize` command share. It is pickled for worker processes."""

    data_directory: Path
    engine: Engine
    tokenizer_directory: Path
    use_locks: bool
    is_staged: bool
    """Whether the shards will be partitioned, and are therefore not written to their final paths."""


def list_encoded_shards(data_directory: Path, metadata: SplitMetadata) -> list[EncodedShard]:
    """Return the shards in a split's metadata."""
    settings = metadata["settings"]
    return [
        EncodedShard(data_directory, shard, settings["end_token"], settings["max_seq_len"])
        for shard in metadata["shards"]
    ]


def read_current_metadata(data_directory: Path, fingerprint: SplitFingerprint, index: int) -> SplitMetadata | None:
    """Return the metadata of split `index`, or None if it has not been tokenized or has lost a shard."""
    metadata = read_split_metadata(data_directory, fingerprint, index)
    if metadata and all(shard.is_available() for shard in list_encoded_shards(data_directory, metadata)):
        return metadata
    return None


@lru_cache(maxsize=1)
def load_detector(data_directory: Path, heldout: HeldoutSetting) -> Detector:
    """Index the data directory's copy of a held-out set."""
    return create_detector(read_items(heldout.get_copy_path(data_directory)), heldout.method)


@lru_cache(maxsize=1)
def _load_encoder(tokenizer_directory: Path, engine: Engine, _tokenizer_sha256: str) -> Encoder:
    """The hash is only a cache key, for when the tokenizer changes within one process."""
    return Tokenizer(tokenizer_directory).create_encoder(engine)


def _load_encoder_and_detector(task: EncodingTask, fingerprint: SplitFingerprint) -> tuple[Encoder, Detector | None]:
    settings = fingerprint["settings"]
    load_encoder = partial(_load_encoder, task.tokenizer_directory, task.engine, settings["tokenizer_sha256"])
    with _loading_lock:
        if settings["heldout_hash"] is None:
            return load_encoder(), None
        heldout = HeldoutSetting.from_dict(
            {"hash": settings["heldout_hash"], "method": settings.get("decontamination", "exact")}, "the settings"
        )
        with ThreadPoolExecutor(1) as executor:  # each takes seconds, and fastokens releases the GIL
            encoder_future = executor.submit(load_encoder)
            detector = load_detector(task.data_directory, heldout)
        return encoder_future.result(), detector


def encode_split(task: EncodingTask, split: InputSplit, fingerprint: SplitFingerprint) -> SplitMetadata | None:
    """Tokenize `split` unless its shards are current, and return its metadata.

    Return None if the caller must retry, because another process has the split's lease or has just finished it.
    """
    split_key = compute_split_key(fingerprint, split.index)

    def encode_if_stale(lease: Lease) -> SplitMetadata:
        metadata = read_current_metadata(task.data_directory, fingerprint, split.index)
        if metadata is None:
            with closing(_SplitEncoder(task, split, fingerprint, lease)) as encoder:
                metadata = encoder.write_shards()
            write_split_metadata(task.data_directory, split_key, metadata)
        return metadata

    request = LeaseRequest(task.data_directory, split_key, split.file.path, split.index, task.use_locks)
    return run_with_lease(request, encode_if_stale)


class _SplitEncoder:
    """The open shards and the counters of one split."""

    def __init__(self, task: EncodingTask, split: InputSplit, fingerprint: SplitFingerprint, lease: Lease) -> None:
        self._task = task
        self._split = split
        self._fingerprint = fingerprint
        self._settings = fingerprint["settings"]
        self._lease = lease
        self._dtype = get_token_dtype(self._settings["vocab_size"])
        self._encode_texts, self._detector = _load_encoder_and_detector(task, fingerprint)
        self._exit_stack = ExitStack()
        self._writers: dict[str, ShardWriter] = {}
        self._length_batches: dict[str, list[np.ndarray]] = defaultdict(list)
        self._report = ReadReport()
        self._removed_counts = Counter[str]()
        self._item_counts: dict[str, Counter[int]] = defaultdict(Counter)

    def close(self) -> None:
        self._exit_stack.close()

    def write_shards(self) -> SplitMetadata:
        """Read and encode the split, move its shards to their paths, and return its metadata."""
        file = self._split.file
        metadata: SplitMetadata = {**self._fingerprint, "name": file.name, "shards": [], "skipped": {}}
        try:
            for category, texts in read_split(self._split, self._report):
                self._lease.send_heartbeat()
                self._append_texts(category, self._remove_contaminated(category, texts))
        except (MissingColumnError, InvalidRowsError) as error:
            # A dataset's directory often has metadata in .json files, such as dataset_info.json.
            if file.path.suffix.lower() != ".json" or self._report.valid_count:
                raise
            return metadata | {"ignored": str(error)}
        status = file.path.stat()
        expected_version = self._fingerprint["input"]
        if (status.st_size, status.st_mtime_ns) != (expected_version["size"], expected_version["mtime_ns"]):
            raise UserError("the file changed while it was being read; run the command again")

        skip_counts = self._report.skip_counts + Counter(heldout=self._removed_counts.total())
        metadata["shards"] = [self._commit_shard(category) for category in sorted(self._writers)]
        metadata["skipped"] = dict(sorted(skip_counts.items()))
        metadata["lines"] = self._report.line_count
        metadata["invalid_rows"] = self._report.invalid_rows
        metadata["contamination"] = {
            category: Contamination(documents=self._removed_counts[category], items=sorted(item_counts.items()))
            for category, item_counts in sorted(self._item_counts.items())
        }
        return metadata

    def _remove_contaminated(self, category: str, texts: list[str]) -> list[str]:
        items_by_document = self._detector.find_items(texts) if self._detector else {}
        if not items_by_document:
            return texts
        self._removed_counts[category] += len(items_by_document)
        for item_indices in items_by_document.values():
            self._item_counts[category].update(item_indices)
        return [text for index, text in enumerate(texts) if index not in items_by_document]

    def _append_texts(self, category: str, texts: list[str]) -> None:
        if not texts:
            return
        if category not in self._writers:
            if len(self._writers) == MAX_CATEGORIES:
                raise UserError(
                    f"column 'category' has more than {MAX_CATEGORIES} values; define the categories with --mix"
                )
            writer = ShardWriter(self._lease.temporary_directory, self._dtype)
            self._writers[category] = self._exit_stack.enter_context(closing(writer))
        token_ids, lengths = self._encode_texts(texts)
        terminated_ids = _append_eos_tokens(token_ids, lengths, self._settings["end_token"], self._dtype)
        self._writers[category].append_tokens(terminated_ids)
        self._length_batches[category].append(lengths + 1)

    def _commit_shard(self, category: str) -> ShardMetadata:
        data_directory = self._task.data_directory
        max_length = self._settings["max_seq_len"]
        stem = create_shard_stem(self._split.file.name, self._split.index)
        writer = self._writers[category]
        lengths = np.concatenate(self._length_batches[category])
        metadata = writer.finish_shard(data_directory, category, stem, lengths, max_length)
        if self._task.is_staged:
            shard = EncodedShard(data_directory, metadata, self._settings["end_token"], max_length)
            writer.move_to(shard.staged_prefix, metadata)
            shard.write_document_table()  # now, while the tokens are in this host's page cache
        else:
            writer.move_to(data_directory / metadata["prefix"], metadata)
        self._lease.send_heartbeat()
        return metadata


def _append_eos_tokens(token_ids: np.ndarray, lengths: np.ndarray, eos_token_id: int, dtype: np.dtype) -> bytes:
    """Return `token_ids` in `dtype`, with an EOS token after each of the documents with `lengths`."""
    if token_ids.itemsize != dtype.itemsize:
        token_ids = token_ids.astype(dtype)
    tokens = token_ids.data
    documents = [tokens[start:end] for start, end in itertools.pairwise([0, *lengths.cumsum().tolist()])]
    return np.array(eos_token_id, dtype).tobytes().join([*documents, b""])  # the only copy of 32-bit ids
