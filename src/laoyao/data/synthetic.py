"""Generate a seeded shard of random tokens, with log-normal document lengths similar to those of web text."""

import json
from pathlib import Path

import numpy as np
import tokenizers

from laoyao.data.indexed import get_token_dtype, write_index

DEFAULT_MEAN_LENGTH = 1000
LOG_LENGTH_STD = 1.0
EOS_TOKEN_ID = 0


def write_documents(
    directory: Path,
    vocab_size: int,
    min_tokens: int,
    mean_length: int = DEFAULT_MEAN_LENGTH,
    id_limit: int | None = None,
) -> Path:
    """Write a shard of at least `min_tokens` tokens and a matching tokenizer to `directory`, and return `directory`.

    Token ids are below `id_limit`. A limit below `vocab_size` gives a model a distribution to learn.
    """
    rng = np.random.default_rng(0)
    document_count = 50 + 2 * min_tokens // mean_length  # the margin covers the variance of the lengths
    log_length_mean = np.log(mean_length) - LOG_LENGTH_STD**2 / 2
    lengths = rng.lognormal(log_length_mean, LOG_LENGTH_STD, document_count).astype(int) + 1
    token_ids = rng.integers(1, id_limit or vocab_size, lengths.sum()).astype(get_token_dtype(vocab_size))
    token_ids[np.cumsum(lengths) - 1] = EOS_TOKEN_ID

    tokenizer_directory = directory / "tokenizer"
    tokenizer_directory.mkdir(parents=True)
    token_ids.tofile(directory / "random_text_document.bin")
    write_index(directory / "random_text_document.idx", lengths, token_ids.dtype)
    _write_numeric_tokenizer(tokenizer_directory, vocab_size)
    return directory


def _write_numeric_tokenizer(directory: Path, vocab_size: int) -> None:
    """Write a tokenizer that encodes the text "7 42" as the ids [7, 42]."""
    vocabulary = {str(token_id): token_id for token_id in range(vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": str(EOS_TOKEN_ID)}))
