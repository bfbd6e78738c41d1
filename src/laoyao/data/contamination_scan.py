"""`laoyao inspect --heldout`: search existing shards, from any tool, for the items of a held-out set."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import tokenizers

from laoyao.data.decontamination import NgramDetector
from laoyao.data.heldout import Item
from laoyao.data.indexed import IndexedShard
from laoyao.data.manifest import Manifest, Shard
from laoyao.data.report_schema import ContaminationReport
from laoyao.data.tokenize_report import create_contamination_report
from laoyao.data.tokenizer import Tokenizer
from laoyao.errors import UserError
from laoyao.utils.formatting import format_count
from laoyao.utils.processes import get_core_count
from laoyao.utils.progress import ProgressBar

BYTE_TOKEN_PATTERN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's byte fallback


def _build_byte_level_table() -> dict[int, int]:
    """Map each character of the byte-level alphabet to its byte. The bytes that are not printable follow 255."""
    code_points = sorted(map(ord, tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    shifted_bytes = [byte for byte in range(256) if byte not in code_points]
    return dict(zip(code_points[-len(shifted_bytes) :], shifted_bytes, strict=True))


def _list_token_bytes(tokenizer: Tokenizer) -> pa.Array:
    """Return the bytes of each token id. Matching ignores white space, so concatenating them is enough to decode."""
    hf_tokenizer = tokenizer.hf_tokenizer
    is_byte_level = "ByteLevel" in repr(hf_tokenizer.decoder) + repr(hf_tokenizer.pre_tokenizer)
    byte_level_table = _build_byte_level_table()
    added_tokens = hf_tokenizer.get_added_tokens_decoder()
    token_bytes = [b""] * tokenizer.vocab_size
    for token, token_id in hf_tokenizer.get_vocab().items():
        if token_id in added_tokens:
            token_bytes[token_id] = b"" if added_tokens[token_id].special else token.encode()
        elif is_byte_level:
            token_bytes[token_id] = token.translate(byte_level_table).encode("latin-1", "ignore")
        elif match := BYTE_TOKEN_PATTERN.fullmatch(token):
            token_bytes[token_id] = bytes.fromhex(match[1])
        else:
            token_bytes[token_id] = token.replace("▁", " ").encode()
    return pa.array(token_bytes, pa.large_binary())


def _decode_documents(shard: IndexedShard, token_bytes: pa.Array, eos_token_id: int) -> Iterator[list[str]]:
    for token_ids, lengths in shard.read_blocks(shard.read_document_lengths(eos_token_id)):
        if token_ids.min() < 0 or token_ids.max() >= len(token_bytes):
            raise UserError(f"{shard.prefix}.bin has token ids outside the vocabulary; pass its --tokenizer")
        _, offset_buffer, data = token_bytes.take(token_ids).buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[np.concatenate([[0], lengths.cumsum()])].tolist()
        text_bytes = memoryview(data)
        yield [str(text_bytes[start:end], "utf-8", "ignore") for start, end in itertools.pairwise(offsets)]


def scan_shards(manifest: Manifest, tokenizer: Tokenizer, items: Sequence[Item]) -> ContaminationReport:
    """Count the training documents that contain one of `items`, by item and by shard."""
    detector = NgramDetector(items)
    token_bytes = _list_token_bytes(tokenizer)
    eos_token_id = tokenizer.eos_token_id

    def find_items(shard: Shard) -> list[list[int]]:
        batches = _decode_documents(shard.files, token_bytes, eos_token_id)
        return [item_indices for texts in batches for item_indices in detector.find_items(texts).values()]

    item_counts = Counter[int]()
    shard_counts = {}
    total_tokens = sum(manifest.stream_tokens.values())
    scanned_tokens = 0
    with ThreadPoolExecutor(get_core_count()) as executor, ProgressBar("scan", total_tokens) as progress:
        for shard, matches in zip(manifest.shards, executor.map(find_items, manifest.shards), strict=True):
            shard_counts[shard.name] = len(matches)
            item_counts.update(index for item_indices in matches for index in item_indices)
            scanned_tokens += shard.files.token_count
            progress.update(scanned_tokens, f"{format_count(scanned_tokens)} of {format_count(total_tokens)} tokens")
    return create_contamination_report(items, detector, item_counts, shard_counts)
