"""Select the engine that encodes a tokenizer exactly, and cache the answer by the hash of the tokenizer's files."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from laoyao.data.tokenizer import TOKENIZER_FILE, Engine, Tokenizer
from laoyao.errors import UserError
from laoyao.utils.dependencies import get_cache_directory
from laoyao.utils.files import compute_fingerprint, read_json, read_record, write_record, write_text

MAX_PROBED_ADDED_TOKENS = 512
# Texts on which tokenizer implementations tend to disagree.
PROBE_TEXTS = [
    "Hello, world! It's 3.14159 and they'LL pay $1,234,567.\r\n\r\n\tdef f(x):\n        return x  \n\n\n",
    "  天地玄黄，宇宙洪荒。１２３ ｆｕｌｌ　width 한국어 ไทย العربية हिन्दी ﬁ Å e\u0301 İß ½²",
    "😀👩\u200d👩\u200d👧 \u00a0\u2028\u0085\x00\x1f\ufeff\ufffd ▁x " + "a" * 300 + " " * 70 + "=" * 90,
    "".join(map(chr, [*range(0x20, 0xD800, 61), *range(0xE000, 0x32000, 127)])),
]


class TokenizerCheck(NamedTuple):
    """What tokenization needs from a tokenizer's files. Deriving it takes seconds for a large vocabulary."""

    engine: Engine
    vocab_size: int
    eos_token_id: int


def _get_cache_directory(tokenizer: Tokenizer) -> Path:
    return get_cache_directory() / "tokenizers" / tokenizer.sha256


def _write_compact_copy(tokenizer: Tokenizer) -> None:
    """fastokens loads a quarter faster if each merge is one string, as in the file format's older form."""
    contents = read_json(tokenizer.directory / TOKENIZER_FILE)
    with suppress(TypeError, KeyError):  # another model than BPE, or an invalid file, which loading reports
        merges = contents["model"]["merges"]
        if all(isinstance(pair, list) and " " not in "".join(pair) for pair in merges):
            contents["model"]["merges"] = [" ".join(pair) for pair in merges]
            text = json.dumps(contents, separators=(",", ":"))
            write_text(_get_cache_directory(tokenizer) / TOKENIZER_FILE, text)


def find_engine_files(tokenizer: Tokenizer, engine: Engine) -> Tokenizer:
    """Return the files for `engine` to load: the cache's compact copy if that applies, or else `tokenizer` itself."""
    directory = _get_cache_directory(tokenizer)
    return Tokenizer(directory) if engine == "fastokens" and Tokenizer.exists_in(directory) else tokenizer


def check_tokenizer(tokenizer: Tokenizer) -> TokenizerCheck:
    """Return the check's result, from the cache if these files have been checked with these libraries."""
    key = compute_fingerprint(
        {
            "tokenizer": tokenizer.sha256,
            "config": tokenizer.config,
            "probes": PROBE_TEXTS,
            "fastokens": version("fastokens"),
            "tokenizers": version("tokenizers"),
        }
    )
    cache_path = _get_cache_directory(tokenizer) / f"{key}.json"
    with suppress(OSError, UserError):
        return TokenizerCheck(**read_record(cache_path))
    with suppress(OSError):
        _write_compact_copy(tokenizer)
    result = TokenizerCheck(select_engine(tokenizer), tokenizer.vocab_size, tokenizer.eos_token_id)
    with suppress(OSError):  # the cache may be read-only
        write_record(cache_path, result._asdict())
    return result


def select_engine(tokenizer: Tokenizer) -> Engine:
    """Return "fastokens" if it gives the same ids as Hugging Face on the probe texts, or else "tokenizers"."""
    # Both engines are slow to load. fastokens releases the GIL, so it loads in parallel.
    with ThreadPoolExecutor(1) as executor:
        encoder_future = executor.submit(find_engine_files(tokenizer, "fastokens").create_encoder, "fastokens")
        added_tokens = [token.content for token in tokenizer.hf_tokenizer.get_added_tokens_decoder().values()]
    added_tokens = added_tokens[:MAX_PROBED_ADDED_TOKENS]
    probe_texts = [*PROBE_TEXTS, " x ".join(added_tokens), "".join(added_tokens)]
    try:
        encode_with_fastokens = encoder_future.result()
        actual_ids, actual_lengths = encode_with_fastokens(probe_texts)
    except ValueError:  # fastokens does not support this tokenizer
        return "tokenizers"
    expected_ids, expected_lengths = tokenizer.create_encoder("tokenizers")(probe_texts)
    if np.array_equal(actual_ids, expected_ids) and np.array_equal(actual_lengths, expected_lengths):
        return "fastokens"
    return "tokenizers"
