"""`laoyao bench tokenize`: compare parquet-to-shard throughput with Megatron's fastest pipeline and with datatrove."""

import math
import os
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, TypedDict

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from laoyao.bench.tokenize_pipelines import PIPELINES, Measurement, Paths
from laoyao.data.corpus import CorpusFile, describe_file, list_corpus
from laoyao.data.corpus_reader import ReadReport, read_split
from laoyao.data.heldout import find_default_heldout, read_items
from laoyao.data.input_splits import split_file
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.tokenizer_check import check_tokenizer
from laoyao.errors import UserError
from laoyao.utils import dependencies
from laoyao.utils.files import serialize_row
from laoyao.utils.logging import logger
from laoyao.utils.processes import get_core_count
from laoyao.utils.subprocess_call import call_in_subprocess

SAMPLE_BYTES = 30_000_000  # datatrove is too slow for the full input, so it runs once, on a sample of this size
SYNTHETIC_ITEM_COUNT = 2800
SYNTHETIC_ITEM_WORDS = 60


class Throughput(TypedDict):
    """The fastest run of one implementation."""

    mb_per_second: float
    peak_memory: int


class Comparison(TypedDict):
    """The results of all implementations on one input."""

    bytes: int
    repeated: float
    """The fraction of the bytes whose text occurs in an earlier document, which favours a tokenizer's cache."""
    duplicates: float
    """The fraction of the documents that deduplication removes. The copies of a small corpus are made distinct."""
    sample_bytes: int
    contenders: dict[str, Throughput]
    ratios: dict[str, float]
    """Laoyao's throughput divided by that of each baseline."""
    cleaning_ratios: dict[str, float]
    """The throughput of `laoyao_cleaning` divided by those of `laoyao` and `datatrove_cleaning`."""


class BenchmarkResult(Comparison):
    """The output of `laoyao bench tokenize --json`."""

    cores: int
    chinese: NotRequired[Comparison]


@dataclass(frozen=True)
class _StagedInput:
    """The benchmark's input as parquet files with only a `text` column, which every implementation can read."""

    full_directory: Path
    full_bytes: int
    sample_directory: Path
    sample_bytes: int
    repeated_fraction: float
    duplicate_fraction: float


def _read_text_batches(file: CorpusFile) -> Iterator[list[str]]:
    for split in split_file(file):
        for _, texts in read_split(split, ReadReport()):
            yield texts


def _stage_input(files: Sequence[CorpusFile], directory: Path, min_bytes: float) -> _StagedInput:
    """Write the texts of `files` to `directory`, and repeat them until they total at least `min_bytes`."""
    full_directory = directory / "all"
    staged_paths = []
    corpus_bytes = 0
    document_count = 0
    bytes_by_text_hash = {}
    for file_index, file in enumerate(files):
        path = full_directory / file.category / f"{file_index}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        staged_paths.append(path)
        with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            for texts in _read_text_batches(file):
                writer.write_table(pa.table({"text": texts}))
                document_count += len(texts)
                for encoded_text in map(str.encode, texts):
                    bytes_by_text_hash[xxhash.xxh3_64_intdigest(encoded_text)] = len(encoded_text)
                    corpus_bytes += len(encoded_text)
    if not corpus_bytes:
        raise UserError("the input has no text; pass parquet or JSONL files with a 'text' column")

    copy_count = max(1, math.ceil(min_bytes / corpus_bytes))
    full_bytes = corpus_bytes
    for path in staged_paths:
        for copy_index in range(1, copy_count):
            full_bytes += _write_distinct_copy(path, copy_index)
    sample_directory = directory / "sample"
    sample_bytes = _write_sample(staged_paths, corpus_bytes, sample_directory)
    repeated_fraction = 1 - sum(bytes_by_text_hash.values()) / (corpus_bytes * copy_count)
    duplicate_fraction = 1 - len(bytes_by_text_hash) / document_count
    return _StagedInput(
        full_directory, full_bytes, sample_directory, sample_bytes, repeated_fraction, duplicate_fraction
    )


def _write_distinct_copy(path: Path, copy_index: int) -> int:
    """Copy a staged file with `copy_index` after each text, and return the copy's bytes of text."""
    byte_count = 0
    source = pq.ParquetFile(path)
    with pq.ParquetWriter(path.with_stem(f"{path.stem}-{copy_index}"), source.schema_arrow) as writer:
        for row_group in range(source.num_row_groups):
            texts = [f"{text} {copy_index}" for text in source.read_row_group(row_group)["text"].to_pylist()]
            writer.write_table(pa.table({"text": texts}))
            byte_count += sum(len(text.encode()) for text in texts)
    return byte_count


def _write_synthetic_heldout(sample_directory: Path, path: Path) -> Path:
    """Write items of the input's own words in a random order."""
    words = " ".join(pq.read_table(sample_directory)["text"].to_pylist()).split()
    rng = random.Random(0)
    texts = [" ".join(rng.choices(words, k=SYNTHETIC_ITEM_WORDS)) for _ in range(SYNTHETIC_ITEM_COUNT)]
    path.write_text("".join(serialize_row({"text": text}) for text in texts), "utf-8")
    return path


def _write_sample(paths: Sequence[Path], corpus_bytes: int, sample_directory: Path) -> int:
    """Write the first rows of each file, about `SAMPLE_BYTES` of text in total, and return the actual byte count."""
    sample_directory.mkdir()
    sample_bytes = 0
    for file_index, path in enumerate(paths):
        table = pq.read_table(path)
        sample = table.slice(0, math.ceil(len(table) * SAMPLE_BYTES / corpus_bytes))
        pq.write_table(sample, sample_directory / f"{file_index}.parquet")
        sample_bytes += sum(len(text.encode()) for text in sample["text"].to_pylist())
    return sample_bytes


def _measure_throughputs(
    name: str, staged: _StagedInput, tokenizer: Tokenizer, heldout_path: Path, output_directory: Path
) -> dict[str, Throughput]:
    """Run the pipeline `name` once in a subprocess, and delete its output. One that does not sync has two results."""
    uses_sample = name.startswith("datatrove")
    paths = Paths(
        input_directory=str(staged.sample_directory if uses_sample else staged.full_directory),
        tokenizer_directory=str(tokenizer.directory),
        heldout_path=str(heldout_path),
        output_directory=str(output_directory),
    )
    output_directory.mkdir()
    os.sync()  # otherwise a pipeline that syncs would also wait for the staged input
    function = PIPELINES[name]
    measurement: Measurement = call_in_subprocess(f"{function.__module__}:{function.__name__}", paths=paths)
    shutil.rmtree(output_directory)
    durations = {name: measurement["seconds"]}
    if "sync_seconds" in measurement:
        durations[f"{name}_synced"] = measurement["seconds"] + measurement["sync_seconds"]
    megabytes = (staged.sample_bytes if uses_sample else staged.full_bytes) / 1e6
    return {
        result_name: {"mb_per_second": megabytes / seconds, "peak_memory": measurement["peak_memory"]}
        for result_name, seconds in durations.items()
    }


def _compare_implementations(
    files: Sequence[CorpusFile], tokenizer: Tokenizer, heldout_path: Path | None, min_bytes: float, round_count: int
) -> Comparison:
    best_results: dict[str, Throughput] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        staged = _stage_input(files, directory, min_bytes)
        heldout_path = heldout_path or _write_synthetic_heldout(staged.sample_directory, directory / "heldout.jsonl")
        for round_index in range(round_count):
            for pipeline in PIPELINES:
                if pipeline.startswith("datatrove") and round_index > 0:
                    continue
                results = _measure_throughputs(pipeline, staged, tokenizer, heldout_path, directory / "output")
                for name, result in results.items():
                    logger.info(f"Round {round_index + 1}, {name}: {result['mb_per_second']:.1f} MB/s")
                    if name not in best_results or result["mb_per_second"] > best_results[name]["mb_per_second"]:
                        best_results[name] = result

    def compute_ratios(name: str, baselines: Sequence[str]) -> dict[str, float]:
        throughput = best_results[name]["mb_per_second"]
        return {baseline: throughput / best_results[baseline]["mb_per_second"] for baseline in baselines}

    return {
        "bytes": staged.full_bytes,
        "repeated": staged.repeated_fraction,
        "duplicates": staged.duplicate_fraction,
        "sample_bytes": staged.sample_bytes,
        "contenders": best_results,
        "ratios": compute_ratios("laoyao", ["megatron", "megatron_synced", "bare_engine", "datatrove"]),
        "cleaning_ratios": compute_ratios("laoyao_cleaning", ["laoyao", "datatrove_cleaning"]),
    }


def run_benchmark(
    inputs: Sequence[Path], tokenizer_name: str, heldout_path: Path | None, gigabytes: float, rounds: int
) -> BenchmarkResult:
    """Compare the pipelines on at least `gigabytes` of text, and report each one's best of `rounds` runs.

    Categories with "chinese" in their name are also compared separately, on a quarter of that size.
    """
    dependencies.require_modules("gigatoken", "awkward", "datatrove", extra="bench")
    files = [describe_file(path, root, None, None) for path, root in list_corpus(inputs).roots_by_path.items()]
    files = [file for file in files if file.path.suffix.lower() != ".json"]  # it may be a dataset's metadata
    heldout_path = heldout_path or find_default_heldout()
    if heldout_path:
        read_items(heldout_path)  # reports an invalid file before the staging
    tokenizer = Tokenizer.from_name(tokenizer_name)
    check_tokenizer(tokenizer)  # as in every use but a machine's first
    min_bytes = gigabytes * 1e9
    comparison = _compare_implementations(files, tokenizer, heldout_path, min_bytes, rounds)
    result: BenchmarkResult = {"cores": get_core_count(), **comparison}
    chinese_files = [file for file in files if "chinese" in file.category]
    if chinese_files:
        result["chinese"] = _compare_implementations(chinese_files, tokenizer, heldout_path, min_bytes / 4, rounds)
    return result
