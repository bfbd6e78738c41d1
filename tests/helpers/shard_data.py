"""Small shards and tokenizers for the tests of the data pipeline."""

import json

import numpy as np
import tokenizers

from helpers.support import write_jsonl
from laoyao.data.indexed import IndexedShard, write_index
from laoyao.data.tokenize import tokenize_corpus
from laoyao.data.tokenize_settings import TokenizeOptions
from laoyao.data.tokenizer import Tokenizer

EOS_TOKEN = "<|endoftext|>"
TOKENIZE_ONLY = {"heldout": False, "deduplicate": False, "validation_split": False}


def run_tokenize(input_path, data_directory, tokenizer_directory=None, **options):
    """Tokenize one input in this process, and return the summary."""
    tokenizer_name = str(tokenizer_directory) if tokenizer_directory else None
    return tokenize_corpus([input_path], data_directory, TokenizeOptions(tokenizer_name, **options))


def write_sequential_shard(directory, name, first_token_id, token_count):
    """Write one document whose ids increase from `first_token_id`, so that each id identifies its offset."""
    (directory / name).parent.mkdir(exist_ok=True)
    np.arange(first_token_id, first_token_id + token_count, dtype="<i4").tofile(directory / f"{name}.bin")
    write_index(directory / f"{name}.idx", np.array([token_count]), np.dtype("<i4"))


def write_word_tokenizer(directory, word_count, has_eos_token=True):
    """Write a tokenizer that encodes "w7" as 7, and return its directory as a string.

    fastokens does not support it, and it enables truncation, which tokenization must override.
    """
    vocabulary = {f"w{token_id}": token_id for token_id in range(word_count)}
    if has_eos_token:
        vocabulary[EOS_TOKEN] = word_count
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(3)
    directory.mkdir()
    tokenizer.save(str(directory / "tokenizer.json"))
    return str(directory)


def read_shard_prefixes(data_directory):
    """Return the absolute prefixes that the manifest lists, after checking that they follow Megatron's naming."""
    prefixes = json.loads((data_directory / "manifest.json").read_text())["ok_prefixes"]
    assert all(prefix.endswith("_text_document") for prefix in prefixes)
    return [data_directory / prefix for prefix in prefixes]


def read_documents(prefixes):
    """Return the token ids of each document in the shards at `prefixes`."""
    documents = []
    for prefix in prefixes:
        shard = IndexedShard.from_prefix(prefix)
        token_ids = shard.read_tokens(0, shard.token_count)
        documents += [document.tolist() for document in np.split(token_ids, shard.read_lengths().cumsum()[:-1])]
    return documents


def read_texts(data_directory, key="shards"):
    """Return the texts of the shards under `key` in the manifest, in its order."""
    prefixes = [data_directory / prefix for prefix in json.loads((data_directory / "manifest.json").read_text())[key]]
    return decode_documents(read_documents(prefixes), Tokenizer(data_directory / "tokenizer"))


def read_all_files(directory):
    """Return the contents of every file below `directory`, by relative path."""
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def decode_documents(documents, tokenizer):
    """Return the text of each list of token ids, without its final EOS token."""
    return [tokenizer.hf_tokenizer.decode(token_ids[:-1], skip_special_tokens=False) for token_ids in documents]


def write_texts(path, texts):
    """Write a JSONL file with a row for each of `texts`, and return `path`."""
    return write_jsonl(path, [{"text": text} for text in texts])


def create_texts(label, count):
    """Return `count` distinct texts."""
    return [f"{label} {index}" for index in range(count)]
