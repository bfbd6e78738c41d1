"""Tokenization in real processes, and its compatibility with Megatron's reader and builder."""

import random
import shutil
import sys
import time

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers.shard_data import decode_documents, read_shard_prefixes, run_tokenize, write_word_tokenizer
from helpers.support import (
    ROOT,
    run_cli,
    run_cli_error,
    run_cli_json,
    run_process,
    start_cli,
    wait_for_process,
    wait_until,
    write_parquet,
)

from laoyao.bridge import dataset  # noqa: F401  (makes Megatron importable)
from laoyao.data.tokenizer import Tokenizer

PEAK_MEMORY_PROGRAM = """
import pathlib, sys
from laoyao.data.tokenize import TokenizeOptions, tokenize_corpus

tokenize_corpus([pathlib.Path(sys.argv[1])], pathlib.Path(sys.argv[2]), TokenizeOptions(sys.argv[3]))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.fixture(scope="module")
def tokenizer(input_directory):
    return Tokenizer(input_directory / "tokenizer")


def read_documents_with_megatron(data_directory):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    readers = [IndexedDataset(str(prefix)) for prefix in read_shard_prefixes(data_directory)]
    return [reader[index].tolist() for reader in readers for index in range(len(reader))]


def write_shard_with_megatron(prefix, token_count):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    prefix.parent.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.int32)
    builder.add_document(torch.arange(token_count) % 100, [token_count])
    builder.finalize(f"{prefix}.idx")


def read_texts(data_directory, tokenizer):
    return decode_documents(read_documents_with_megatron(data_directory), tokenizer)


def read_output_files(data_directory):
    paths = [*data_directory.glob("*/*_text_document.???"), data_directory / "manifest.json"]
    return {path.relative_to(data_directory): path.read_bytes() for path in paths}


def count_metadata_files(data_directory):
    return len(list(data_directory.glob("receipts/[0-9a-f]*.json")))


def test_fallback_engine_writes_32_bit_ids_eos_tokens_and_long_documents(tmp_path, capfd):
    input_path = write_parquet(tmp_path / "in" / "a.parquet", text=["w0 w65535 w65536 w154855", "w1", "w2 " * 30])
    eos_token_id = 154856
    tokenizer_name = write_word_tokenizer(tmp_path / "tokenizer", eos_token_id)
    run_tokenize(input_path, tmp_path / "out", tokenizer_name)
    assert "slower engine" in capfd.readouterr().err
    assert read_documents_with_megatron(tmp_path / "out") == [
        [0, 65535, 65536, 154855, eos_token_id],
        [1, eos_token_id],
        [2] * 30 + [eos_token_id],
    ]
    run_tokenize(input_path, tmp_path / "out", tokenizer_name, max_seq_len=10)
    assert [len(document) for document in read_documents_with_megatron(tmp_path / "out")] == [5, 2, 10, 10, 10, 1]


def test_corrupt_inputs_are_reported_and_other_inputs_are_tokenized(tokenizer, tmp_path):
    write_parquet(tmp_path / "in/valid.parquet", text=["fine"])
    (tmp_path / "in/corrupt.parquet").write_bytes(b"PAR1 and no more")
    (tmp_path / "in/corrupt.jsonl").write_text('\n{"text": \n')
    result = run_cli(
        "tokenize", tmp_path / "in", "--tokenizer", tokenizer.directory, "--out", tmp_path / "out", status=1
    )
    assert "corrupt.parquet" in result.stderr
    assert "corrupt.jsonl: line 2" in result.stderr
    assert read_texts(tmp_path / "out", tokenizer) == ["fine"]


def test_rerun_tokenizes_only_stale_splits_and_corruption_is_detected(input_directory, tmp_path, capsys):
    corpus_directory = shutil.copytree(input_directory / "corpus", tmp_path / "in")
    data_directory = tmp_path / "out"

    def count_tokenized_splits(tokenizer_directory=input_directory / "tokenizer"):
        return run_tokenize(corpus_directory, data_directory, tokenizer_directory)["pieces_made"]

    assert count_tokenized_splits() == 7
    assert count_tokenized_splits() == 0
    expected_files = read_output_files(data_directory)

    shard_path = next(data_directory.glob("math/*.bin"))
    shard_path.write_bytes(shard_path.read_bytes()[:-4])
    message = run_cli_error("train", "tiny", "--data", data_directory, "--run-dir", tmp_path / "run")
    assert f"{shard_path} has" in message
    assert count_tokenized_splits() == 1
    assert read_output_files(data_directory) == expected_files
    report = run_cli_json(capsys, "inspect", data_directory)
    assert report["categories"]["math"]["samples"][0].startswith("Question: ")

    assert len(list(data_directory.glob("math/*.bin.aside-*"))) == 1
    shard_path.write_bytes(b"\1\0" + shard_path.read_bytes()[2:])
    (validation_error,) = run_cli_json(capsys, "inspect", data_directory, status=1)["faults"].values()
    assert "changed" in validation_error

    write_parquet(corpus_directory / "math/part-0.parquet", text=["new"])
    assert count_tokenized_splits() == 1
    assert len(list(data_directory.glob("math/*.bin"))) == 2  # a run may still use the previous shard
    assert count_tokenized_splits(write_word_tokenizer(tmp_path / "other", 9)) == 7


def test_killed_and_concurrent_runs_give_the_files_of_an_uninterrupted_run(input_directory, tmp_path):
    for path in (input_directory / "corpus").glob("*/*.parquet"):
        category_directory = tmp_path / "in" / path.parent.name
        category_directory.mkdir(parents=True)
        for copy_index in range(6):
            shutil.copy(path, category_directory / f"{copy_index}.parquet")
    arguments = ["tokenize", tmp_path / "in", "--tokenizer", input_directory / "tokenizer", "--out"]
    run_cli(*arguments, tmp_path / "uninterrupted", "--workers", 2)

    data_directory = tmp_path / "out"
    rng = random.Random(0)
    for _ in range(4):
        initial_count = count_metadata_files(data_directory)
        process = start_cli(*arguments, data_directory)
        wait_until(lambda initial_count=initial_count: count_metadata_files(data_directory) > initial_count, process)
        time.sleep(rng.uniform(0, 0.03))
        process.kill()
        wait_for_process(process, None)
    assert "not fully tokenized" in run_cli_error("inspect", data_directory)

    processes = [start_cli(*arguments, data_directory) for _ in range(3)]
    for process in processes:
        wait_for_process(process)
    assert read_output_files(data_directory) == read_output_files(tmp_path / "uninterrupted")


def test_peak_memory_does_not_grow_with_input_size(input_directory, tmp_path):
    texts = pq.read_table(input_directory / "corpus/code/part-0.parquet")["text"].to_pylist()

    def measure_peak_mib(name, rows):
        input_path = write_parquet(tmp_path / name / "a.parquet", text=rows)
        arguments = [input_path, tmp_path / f"{name}-out", input_directory / "tokenizer"]
        peak_kib = int(run_process(sys.executable, "-c", PEAK_MEMORY_PROGRAM, *arguments).stdout)
        return peak_kib / 1024

    baseline_mib = measure_peak_mib("baseline", texts * 5)
    assert measure_peak_mib("tenfold", texts * 50) < baseline_mib + 60
    assert measure_peak_mib("one_row", ["".join(texts * 20)[:20_000_000]]) < 600


def test_min_files_waits_for_a_download(tokenizer, tmp_path):
    process = start_cli(
        "tokenize", tmp_path / "in", "--min-files", 2, "--tokenizer", tokenizer.directory, "--out", tmp_path / "out"
    )
    assert "0 of 2 files" in process.stderr.readline()
    for name in ("a", "b"):
        partial_path = write_parquet(tmp_path / "in" / ".partial", text=[name])
        partial_path.rename(tmp_path / "in" / f"{name}.parquet")
    wait_for_process(process)
    assert read_texts(tmp_path / "out", tokenizer) == ["a", "b"]


def test_preprocess_script_output_is_readable_after_a_move(input_directory, tmp_path):
    script = ROOT / "scripts/preprocess_megatron_bridge_pretrain_direct.sh"
    data_directory = tmp_path / "a b"
    options = ["--tokenizer", input_directory / "tokenizer", "--out", data_directory]
    options += ["--no-deduplicate", "--no-validation-split"]
    run_process("bash", script, input_directory / "corpus/math", *options)
    moved_directory = data_directory.rename(tmp_path / "moved")
    assert len(read_documents_with_megatron(moved_directory)) == 1500


def test_blend_weights_shards_from_megatrons_builder(tmp_path, capsys):
    for name, token_count in (("a/1", 1000), ("a/2", 99000), ("b/1", 10000)):
        write_shard_with_megatron(tmp_path / "data" / f"{name}_text_document", token_count)
    (tmp_path / "mix.toml").write_text("[categories]\na = 1\nb = 1")
    weights = run_cli_json(capsys, "blend", tmp_path / "data", "--mix", tmp_path / "mix.toml")
    assert list(weights.values()) == pytest.approx([0.005, 0.495, 0.5])


@pytest.mark.network
def test_tokenizer_is_downloaded_from_the_hub(tmp_path):
    input_path = write_parquet(tmp_path / "a.parquet", text=["Hello world"])
    result = run_cli(
        "tokenize", input_path, "--tokenizer", "openai-community/gpt2", "--out", tmp_path / "out", status=None
    )
    if "could not be downloaded from the Hub" in result.stderr:
        pytest.skip(result.stderr)
    assert read_documents_with_megatron(tmp_path / "out") == [[15496, 995, 50256]]
