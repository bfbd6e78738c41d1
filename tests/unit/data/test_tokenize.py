import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pytest
from helpers.shard_data import (
    EOS_TOKEN,
    read_documents,
    read_shard_prefixes,
    read_texts,
    run_tokenize,
    write_word_tokenizer,
)
from helpers.support import run_cli_error, write_jsonl, write_parquet

from laoyao.config import Mix
from laoyao.data import input_splits
from laoyao.data.manifest import read_manifest
from laoyao.data.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(input_directory):
    return Tokenizer(input_directory / "tokenizer")


def test_tokenizer_without_eos_token_is_rejected_before_any_write(tmp_path):
    input_path = write_parquet(tmp_path / "a.parquet", text=["w1"])
    tokenizer_name = write_word_tokenizer(tmp_path / "tokenizer", 5, has_eos_token=False)
    message = run_cli_error("tokenize", input_path, "--tokenizer", tokenizer_name, "--out", tmp_path / "out")
    assert "has no EOS token" in message
    assert not (tmp_path / "out").exists()


def test_empty_rows_are_counted_and_special_tokens_are_encoded_as_text(tokenizer, tmp_path):
    write_parquet(tmp_path / "in/web/a.parquet", text=["", None, " \n", "ok", f"a {EOS_TOKEN} [MASK] b"])
    write_parquet(tmp_path / "in/web/nulls.parquet", text=[None, None])
    write_parquet(tmp_path / "in/web/none.parquet", text=pa.array([], pa.string()))
    summary = run_tokenize(tmp_path / "in", tmp_path / "out", tokenizer.directory)
    assert summary["shards"] == 1
    assert summary["skipped"] == {"empty": 5}
    assert summary["failed"] == {}
    assert read_texts(tmp_path / "out") == ["ok", f"a {EOS_TOKEN} [MASK] b"]
    assert [
        document.count(tokenizer.eos_token_id) for document in read_documents(read_shard_prefixes(tmp_path / "out"))
    ] == [1, 1]


def test_missing_column_error_lists_the_available_columns(tokenizer, tmp_path):
    input_path = write_parquet(tmp_path / "a.parquet", content=["x"], url=["y"])
    message = run_cli_error("tokenize", input_path, "--tokenizer", tokenizer.directory, "--out", tmp_path / "out")
    assert "no column 'text' among content, url" in message


def test_input_formats_give_the_same_documents(tokenizer, tmp_path):
    jsonl_bytes = '\ufeff{"Text": "one"}\r\n\r\n{"text": "二"}'.encode()
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.JSONL").write_bytes(jsonl_bytes)
    (tmp_path / "in/b.jsonl.gz").write_bytes(gzip.compress(jsonl_bytes))
    (tmp_path / "in/c.jsonl.zst").write_bytes(pa.compress(jsonl_bytes, "zstd", asbytes=True))
    write_parquet(tmp_path / "in/d.parquet", TEXT=["one", "二"])
    (tmp_path / "in/e.parquet.incomplete").write_bytes(b"PAR1")
    (tmp_path / "in/f.ndjson.xz").write_bytes(lzma.compress(jsonl_bytes))
    (tmp_path / "in/g.json.bz2").write_bytes(bz2.compress(jsonl_bytes))
    (tmp_path / "in/h.json").write_bytes(jsonl_bytes)
    (tmp_path / "in/i.json").write_text(json.dumps([{"text": "one"}, {"text": "二"}], indent=2), "utf-8-sig")
    # A frame whose header declares the 2 GiB window of `zstd --long=31`, with one uncompressed block.
    block_header = (len(jsonl_bytes) << 3 | 1).to_bytes(3, "little")
    (tmp_path / "in/j.jsonl.zstd").write_bytes(b"\x28\xb5\x2f\xfd\x00\xa8" + block_header + jsonl_bytes)
    summary = run_tokenize(tmp_path / "in", tmp_path / "out", tokenizer.directory, deduplicate=False)
    assert summary["failed"] == {}
    assert list(summary["ignored"]) == [str(tmp_path / "in/e.parquet.incomplete")]
    assert read_texts(tmp_path / "out") == ["one", "二"] * 9


@pytest.mark.parametrize("split_bytes", [7, 15, 40])
def test_jsonl_splits_read_each_line_once(split_bytes, tokenizer, tmp_path, monkeypatch):
    """Each line has 15 bytes, so the split boundaries fall both inside and between lines."""
    monkeypatch.setattr(input_splits, "SPLIT_BYTES", split_bytes)
    texts = [str(number) for number in range(10, 16)]
    input_path = write_jsonl(tmp_path / "in/a.jsonl", [{"text": text} for text in texts])
    run_tokenize(input_path, tmp_path / "out", tokenizer.directory)
    assert read_texts(tmp_path / "out") == texts


def test_category_column_values_are_normalized(tokenizer, tmp_path):
    write_parquet(tmp_path / "in/a.parquet", text=["x", "y", "z"], category=["Math", "code", "\uff4dath "])
    run_tokenize(tmp_path / "in", tmp_path / "out", tokenizer.directory)
    assert read_manifest(tmp_path / "out").category_tokens == {"code": 2, "math": 4}


def test_mix_applies_template_filter_budget_and_decontamination(tokenizer, tmp_path):
    heldout_prompt = "What is the answer to this question, which is long enough to be unique?"
    heldout_path = write_jsonl(tmp_path / "heldout.jsonl", [{"prompt": heldout_prompt, "completion": " 42"}])
    write_parquet(
        tmp_path / "in/science/a.parquet",
        question=["a", "b", f"So: {heldout_prompt}"],
        answer=["1", "2", "3"],
        score=["3.5", "1", "4"],
    )
    for file_index in range(9):
        write_parquet(tmp_path / f"in/edu/{file_index}.parquet", text=["x y z"] * 25)
    tokens_per_edu_file = 25 * (len(tokenizer.hf_tokenizer.encode("x y z")) + 1)
    source = {"text": "{question}={answer}", "at_least": {"score": 2}}
    categories = {"science": {"share": 1, "filler": "edu", "sources": [source]}, "edu": 1}
    mix = Mix.from_dict({"total_tokens": 4 * tokens_per_edu_file, "categories": categories}, "")

    options = {"tokenizer_directory": tokenizer.directory, "deduplicate": False, "mix": mix, "heldout": heldout_path}
    summary = run_tokenize(tmp_path / "in", tmp_path / "serial", workers=1, **options)
    assert summary["skipped"] == {"filtered": 1, "heldout": 1}
    assert summary["pieces_made"] == 5
    assert read_texts(tmp_path / "serial") == ["x y z"] * 100 + ["a=1"]
    run_tokenize(tmp_path / "in", tmp_path / "concurrent", **options)
    assert (tmp_path / "concurrent/manifest.json").read_text() == (tmp_path / "serial/manifest.json").read_text()
