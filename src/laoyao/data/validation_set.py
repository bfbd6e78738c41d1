"""Pack the held-out set and the data's validation split into the sequences that training validates on.

A packed set has three arrays:

- `tokens` [row_count, seq_length + 1]: token ids, padded with the EOS token.
- `categories` [row_count, seq_length + 1]: each token's index into `names`.
- `names` [category_count]: the category names, sorted.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laoyao.config import Recipe
from laoyao.data.heldout import MAX_FILE_BYTES, interleave_categories, read_items
from laoyao.data.indexed import SHARD_FILE_SUFFIXES, IndexedShard
from laoyao.data.manifest import Manifest
from laoyao.data.tokenizer import Tokenizer
from laoyao.errors import UserError
from laoyao.run.directory import RunDirectory

SPLIT_CATEGORY_PREFIX = "split/"  # no category name has a slash

type PackedSet = dict[str, np.ndarray]


class ValidationRows(NamedTuple):
    """The rows of one validation: the held-out set's, and then the split's, whose names have the prefix."""

    tokens: np.ndarray
    categories: np.ndarray
    names: list[str]


def find_indexed_prefix(path: Path) -> Path | None:
    """Return the prefix of the indexed dataset that `path` names, or None if it names another kind of file."""
    prefix = path.with_suffix("") if path.suffix in SHARD_FILE_SUFFIXES else path
    return prefix if Path(f"{prefix}.idx").exists() else None


def _read_heldout_shard(prefix: Path, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    shard = IndexedShard.from_prefix(prefix)
    if shard.token_count * shard.dtype.itemsize > MAX_FILE_BYTES:
        raise UserError(f"{prefix}.bin exceeds the limit of 1 GiB for a held-out set; use a subset")
    if shard.token_count == 0:
        raise UserError(f"{prefix}.bin is empty; pass a --heldout set that has tokens")
    token_ids = shard.read_tokens(0, shard.token_count)
    if token_ids.max() >= vocab_size:
        raise UserError(
            f"{prefix}.bin has token id {token_ids.max()}, but vocab_size={vocab_size}; "
            "tokenize it with the tokenizer of the training data"
        )
    return token_ids, shard.read_lengths()


def _read_heldout_documents(path: Path, tokenizer: Tokenizer) -> Iterator[tuple[str, np.ndarray]]:
    """Yield `(category, token_ids)` from an indexed shard or a JSONL file. Each document ends with the EOS token."""
    prefix = find_indexed_prefix(path)
    if prefix:
        token_ids, lengths = _read_heldout_shard(prefix, tokenizer.vocab_size)
        categories = ["all"] * len(lengths)
    else:
        items = read_items(path)
        encode_texts = tokenizer.create_encoder("tokenizers")
        token_ids, lengths = encode_texts([item.text for item in items])
        categories = [item.category for item in items]
    documents = np.split(token_ids, np.cumsum(lengths)[:-1])
    for category, document in zip(categories, documents, strict=True):
        if len(document) == 0 or document[-1] != tokenizer.eos_token_id:
            document = np.concatenate([document, [tokenizer.eos_token_id]])
        yield category, document


def pack_heldout_set(path: Path, tokenizer: Tokenizer, seq_length: int) -> PackedSet:
    """Pack the held-out documents at `path`. Every token of a document except the first is a label exactly once."""
    return _pack_documents(_read_heldout_documents(path, tokenizer), tokenizer.eos_token_id, seq_length)


def pack_validation_split(manifest: Manifest, eos_token_id: int, recipe: Recipe) -> PackedSet | None:
    """Pack up to one validation's tokens, divided equally among the categories. Return None if there is no split."""
    shards_by_category = manifest.open_validation_shards()
    if not shards_by_category:
        return None
    token_limit = max(recipe.seq_length, max(1, recipe.eval_iters) * recipe.tokens_per_step // len(shards_by_category))
    documents = [
        (category, document)
        for category, shards in shards_by_category.items()
        for document in _sample_documents(shards, token_limit, recipe.seq_length + 1)
    ]
    return _pack_documents(documents, eos_token_id, recipe.seq_length)


def _sample_documents(shards: Sequence[IndexedShard], token_limit: int, max_length: int) -> Iterator[np.ndarray]:
    """Yield documents in a fixed pseudorandom order, each cut to `max_length` so that a long one cannot dominate."""
    locations: list[tuple[IndexedShard, int, int]] = []
    for shard in shards:
        lengths = shard.read_lengths()
        offsets = lengths.cumsum(dtype=np.int64) - lengths
        locations += zip(itertools.repeat(shard), offsets.tolist(), lengths.clip(max=max_length).tolist())
    for index in np.random.RandomState(0).permutation(len(locations)):  # the only generator with a frozen sequence
        if token_limit <= 0:
            return
        shard, offset, length = locations[index]
        token_limit -= length
        yield shard.read_tokens(offset, length)


def _pack_documents(documents: Iterable[tuple[str, np.ndarray]], eos_token_id: int, seq_length: int) -> PackedSet:
    """Only a document that is longer than a row is split. The categories alternate, so the first rows have them all."""
    row_length = seq_length + 1
    # Consecutive chunks overlap by one token, which is the last label of one and the first input of the next.
    chunks = interleave_categories(
        (category, document[start : start + row_length])
        for category, document in documents
        for start in range(0, len(document) - 1, seq_length)
    )
    if not chunks:
        raise UserError("the validation documents have no tokens to predict; pass a --heldout set that has text")
    category_names = sorted({category for category, _ in chunks})
    token_rows: list[np.ndarray] = []
    category_rows: list[np.ndarray] = []
    row_offset = row_length  # forces a new row for the first chunk
    for category, chunk in chunks:
        if row_offset + len(chunk) > row_length:
            token_rows.append(np.full(row_length, eos_token_id, np.int32))
            category_rows.append(np.zeros(row_length, np.int32))
            row_offset = 0
        chunk_end = row_offset + len(chunk)
        token_rows[-1][row_offset:chunk_end] = chunk
        category_rows[-1][row_offset:chunk_end] = category_names.index(category)
        row_offset = chunk_end
    return {"tokens": np.stack(token_rows), "categories": np.stack(category_rows), "names": np.array(category_names)}


def read_packed_set(path: Path) -> PackedSet | None:
    """Return the arrays that a run has stored at `path`, or None if it has none."""
    if not path.exists():
        return None
    with np.load(path) as arrays:
        # The NeMo image's NumPy also stores the `allow_pickle` argument of `savez` as an array.
        return {name: arrays[name] for name in ("tokens", "categories", "names")}


def read_validation_rows(run: RunDirectory, recipe: Recipe, eos_token_id: int) -> ValidationRows | None:
    """Return the rows that a validation of `run` scores, or None if there are none.

    Each set contributes `eval_iters` global batches, and more rows if a category would otherwise have no label.
    """
    if recipe.eval_iters == 0:
        return None
    token_arrays = []
    category_arrays = []
    names: list[str] = []
    for path, prefix in ((run.heldout, ""), (run.validation_split, SPLIT_CATEGORY_PREFIX)):
        packed = read_packed_set(path)
        if packed is None:
            continue
        has_loss = packed["tokens"][:, :-1] != eos_token_id
        label_categories = packed["categories"][:, 1:]
        first_rows = [
            (has_loss & (label_categories == index)).any(axis=1).argmax() for index in range(len(packed["names"]))
        ]
        row_count = max(recipe.eval_iters * recipe.global_batch_size, max(first_rows) + 1)
        token_arrays.append(packed["tokens"][:row_count])
        category_arrays.append(packed["categories"][:row_count] + len(names))
        names += [prefix + name for name in packed["names"].tolist()]
    return ValidationRows(np.concatenate(token_arrays), np.concatenate(category_arrays), names) if names else None
