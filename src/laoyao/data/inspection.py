"""`laoyao inspect` and `laoyao blend`: verify and summarize shards, and compute their Megatron blend weights."""

from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np
import xxhash

from laoyao.config import Mix
from laoyao.data.contamination_scan import scan_shards
from laoyao.data.heldout import Item
from laoyao.data.indexed import IndexedShard
from laoyao.data.manifest import Manifest, Shard
from laoyao.data.mixture import compute_stream_shares, validate_mix
from laoyao.data.report_schema import ContaminationReport
from laoyao.data.tokenizer import Tokenizer
from laoyao.utils.formatting import format_count
from laoyao.utils.progress import ProgressBar

READ_BLOCK_TOKENS = 2**22
PREVIEW_TOKENS = 48


class CategoryReport(TypedDict):
    """The size of one category, and the decoded beginnings of some of its documents."""

    shards: int
    documents: int
    tokens: int
    share: float
    """The category's fraction of the tokens in the data."""
    mix_share: float
    """The category's fraction of the tokens in the manifest's mix."""
    samples: list[str]


class DataReport(TypedDict):
    """The output of `laoyao inspect --json` for a data directory."""

    tokens: int
    categories: dict[str, CategoryReport]
    verified: bool
    faults: dict[str, str]
    """The validation error of each invalid shard, by shard name."""
    contamination: NotRequired[ContaminationReport]


def inspect_shards(
    manifest: Manifest, tokenizer: Tokenizer | None, sample_count: int, items: Sequence[Item] | None, *, verify: bool
) -> DataReport:
    """Summarize each category, and decode `sample_count` of its documents.

    With `verify`, validate every token. With `items`, count the documents that contain one.
    """
    category_tokens = manifest.category_tokens
    total_tokens = sum(category_tokens.values())
    mix_shares = manifest.mix.shares
    validation_errors = {}
    if verify:
        validation_errors = _verify_shards(manifest, tokenizer.vocab_size if tokenizer else None, total_tokens)

    rng = np.random.default_rng(0)
    categories = {}
    for category, token_count in category_tokens.items():
        shards = [shard for shard in manifest.shards if category in shard.composition]
        previews = []
        if tokenizer and not validation_errors:
            previews = _decode_random_documents(shards, tokenizer, sample_count, rng)
        categories[category] = CategoryReport(
            shards=len(shards),
            documents=round(sum(shard.files.document_count * shard.composition[category] for shard in shards)),
            tokens=token_count,
            share=token_count / total_tokens,
            mix_share=mix_shares.get(category, 0.0),
            samples=previews,
        )
    report = DataReport(tokens=total_tokens, categories=categories, verified=verify, faults=validation_errors)
    if items and tokenizer and not validation_errors:
        report["contamination"] = scan_shards(manifest, tokenizer, items)
    return report


def _verify_shards(manifest: Manifest, vocab_size: int | None, total_tokens: int) -> dict[str, str]:
    validation_errors = {}
    verified_tokens = 0
    with ProgressBar("verify", total_tokens) as progress:
        for shard in manifest.shards:
            error = _find_validation_error(shard.files, manifest.get_checksum(shard.name), vocab_size)
            if error:
                validation_errors[shard.name] = error
            verified_tokens += shard.files.token_count
            progress.update(verified_tokens, f"{format_count(verified_tokens)} of {format_count(total_tokens)} tokens")
    return validation_errors


def _find_validation_error(shard: IndexedShard, expected_checksum: str | None, vocab_size: int | None) -> str | None:
    if not shard.has_consistent_index():
        return "the document lengths and offsets in its index are inconsistent"
    hasher = xxhash.xxh3_64()
    for start in range(0, shard.token_count, READ_BLOCK_TOKENS):
        token_ids = shard.read_tokens(start, min(READ_BLOCK_TOKENS, shard.token_count - start))
        hasher.update(token_ids.data)
        if token_ids.min() < 0 or (vocab_size and token_ids.max() >= vocab_size):
            return "it has token ids outside the vocabulary"
    if expected_checksum is not None and hasher.hexdigest() != expected_checksum:
        return "its tokens have changed since it was written"
    return None


def _decode_random_documents(
    shards: Sequence[Shard], tokenizer: Tokenizer, sample_count: int, rng: np.random.Generator
) -> list[str]:
    """Decode the first `PREVIEW_TOKENS` tokens of `sample_count` random documents."""
    # A shard with several categories does not record the category of each document.
    single_category_shards = [shard.files for shard in shards if len(shard.composition) == 1]
    if not single_category_shards:
        return []
    previews = []
    for _ in range(sample_count):
        shard = single_category_shards[rng.integers(len(single_category_shards))]
        document_index = rng.integers(shard.document_count)
        lengths = shard.read_lengths()
        start = int(lengths[:document_index].sum())
        token_ids = shard.read_tokens(start, min(PREVIEW_TOKENS, int(lengths[document_index])))
        previews.append(tokenizer.hf_tokenizer.decode(token_ids.tolist(), skip_special_tokens=False))
    return previews


def compute_blend(manifest: Manifest, mix: Mix | None, run_tokens: int | None, max_epochs: float) -> dict[str, float]:
    """Return the sampling weight of each shard prefix, for Megatron's `--data-path`.

    Given `run_tokens`, categories that would exceed `max_epochs` are capped in the same way as in training.
    """
    stream_shares = compute_stream_shares(validate_mix(mix, manifest), manifest, {}, run_tokens or 1, max_epochs)
    weights = {}
    for shard in manifest.shards:
        stream_share = stream_shares[shard.category]
        if stream_share:
            stream_tokens = manifest.stream_tokens[shard.category]
            weights[str(shard.files.prefix)] = stream_share * shard.files.token_count / stream_tokens
    return weights
