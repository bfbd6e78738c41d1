"""The pipelines that `laoyao bench tokenize` times. Each runs in a separate process, and may use every core.

A pipeline is timed after its imports, from loading the tokenizer to writing the last byte.
"""

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import pyarrow.parquet as pq
import xxhash

from laoyao.data.heldout import read_items
from laoyao.data.indexed import get_token_dtype
from laoyao.data.tokenize import tokenize_corpus
from laoyao.data.tokenize_settings import TokenizeOptions
from laoyao.data.tokenizer import Tokenizer
from laoyao.utils.files import fsync_path
from laoyao.utils.processes import get_core_count

ENGINE_BATCH_ROWS = 4096


class Paths(TypedDict):
    """The arguments of a pipeline."""

    input_directory: str
    tokenizer_directory: str
    heldout_path: str
    output_directory: str


class Measurement(TypedDict):
    """One run of one pipeline."""

    seconds: float
    peak_memory: int
    """The largest resident set of the process or of any child, in bytes."""
    sync_seconds: NotRequired[float]
    """For a pipeline that does not sync its output, the time that doing so adds."""


def _create_measurement(seconds: float) -> Measurement:
    peak_kib = max(resource.getrusage(scope).ru_maxrss for scope in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return {"seconds": seconds, "peak_memory": peak_kib * 1024}


def _measure_command(paths: Paths, options: TokenizeOptions) -> Measurement:
    start_time = time.perf_counter()
    tokenize_corpus([Path(paths["input_directory"])], Path(paths["output_directory"]), options)
    return _create_measurement(time.perf_counter() - start_time)


def measure_laoyao(paths: Paths) -> Measurement:
    """Time `laoyao tokenize` when it only tokenizes."""
    options = TokenizeOptions(paths["tokenizer_directory"], heldout=False, deduplicate=False, validation_split=False)
    return _measure_command(paths, options)


def measure_laoyao_cleaning(paths: Paths) -> Measurement:
    """Time `laoyao tokenize` with decontamination, deduplication and the validation split."""
    options = TokenizeOptions(paths["tokenizer_directory"], heldout=Path(paths["heldout_path"]), allow_removals=True)
    return _measure_command(paths, options)


def measure_megatron(paths: Paths) -> Measurement:
    """Time Megatron's `IndexedDatasetBuilder` with gigatoken as its tokenizer."""
    import gigatoken

    from laoyao.bridge.dataset import IndexedDatasetBuilder

    output_directory = Path(paths["output_directory"])
    tokenizer = Tokenizer(Path(paths["tokenizer_directory"]))
    dtype = get_token_dtype(tokenizer.vocab_size).type
    eos_token_id = tokenizer.eos_token_id
    start_time = time.perf_counter()
    encoder = gigatoken.Tokenizer.from_json((tokenizer.directory / "tokenizer.json").read_bytes())
    for file_index, path in enumerate(sorted(Path(paths["input_directory"]).rglob("*.parquet"))):
        builder = IndexedDatasetBuilder(f"{output_directory}/{file_index}.bin", dtype)
        builder.add_documents(encoder.encode_files(gigatoken.ParquetFileSource([str(path)])), eod_token=eos_token_id)
        builder.finalize(f"{output_directory}/{file_index}.idx")
    end_time = time.perf_counter()
    for path in output_directory.iterdir():
        fsync_path(path)
    measurement = _create_measurement(end_time - start_time)
    measurement["sync_seconds"] = time.perf_counter() - end_time
    return measurement


def _run_datatrove_tokenizer(paths: Paths, eos_token: str | None, filters: list[object], task_count: int) -> None:
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    tokenizer_path = f"{paths['tokenizer_directory']}/tokenizer.json"
    writer = MegatronDocumentTokenizer(
        paths["output_directory"], tokenizer_name_or_path=tokenizer_path, eos_token=eos_token
    )
    _run_datatrove(paths, "tokenize", [ParquetReader(paths["input_directory"]), *filters, writer], task_count)


def _run_datatrove(paths: Paths, stage: str, steps: list[object], task_count: int) -> None:
    from datatrove.executor import LocalPipelineExecutor

    log_directory = f"{paths['output_directory']}/logs/{stage}"
    LocalPipelineExecutor(steps, tasks=task_count, logging_dir=log_directory, start_method="fork").run()


def _get_eos_token(paths: Paths) -> str | None:
    tokenizer = Tokenizer(Path(paths["tokenizer_directory"]))
    return tokenizer.hf_tokenizer.id_to_token(tokenizer.eos_token_id)


def measure_datatrove(paths: Paths) -> Measurement:
    """Time datatrove's `MegatronDocumentTokenizer`. One task suffices, because its engine uses all cores."""
    import datatrove.executor
    import datatrove.pipeline.readers
    import datatrove.pipeline.tokens  # noqa: F401  (imports are not timed)

    eos_token = _get_eos_token(paths)
    start_time = time.perf_counter()
    _run_datatrove_tokenizer(paths, eos_token, [], task_count=1)
    return _create_measurement(time.perf_counter() - start_time)


def _hash_text(text: str) -> int:
    """datatrove's own function for this hash does not work with xxhash 4."""
    return xxhash.xxh64_intdigest(text.encode())


def _get_document_text(document: object) -> bytes:
    return document.text.encode()  # type: ignore[attr-defined]


def measure_datatrove_cleaning(paths: Paths) -> Measurement:
    """Time datatrove's exact deduplication, n-gram filter and tokenizer, with one task for each core.

    Building the n-gram index is not timed. Words are split at white space, which is faster than its default, spaCy.
    """
    import datatrove.executor
    import datatrove.pipeline.tokens  # noqa: F401  (imports are not timed)
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.pipeline.dedup import exact_dedup
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.utils.text import ngrams, simplify_text
    from datatrove.utils.word_tokenizers import WordTokenizer

    class WhitespaceTokenizer(WordTokenizer):
        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    output_directory = Path(paths["output_directory"])
    config = NGramsDecontConfig()
    item_words = [
        simplify_text(item.text, config.norm_config).split() for item in read_items(Path(paths["heldout_path"]))
    ]
    hashes = {_hash_text(" ".join(ngram)) for words in item_words for ngram in ngrams(words, config.n_grams)}
    index_directory = output_directory / "index"
    index_directory.mkdir()
    np.array(list(hashes), config.hash_config.np_descr).tofile(index_directory / "heldout.index.hashes")
    eos_token = _get_eos_token(paths)
    task_count = get_core_count()

    start_time = time.perf_counter()
    dedup_config = exact_dedup.ExactDedupConfig(_get_document_text)
    signatures = str(output_directory / "signatures")
    duplicates = str(output_directory / "duplicates")
    signature_steps = [
        ParquetReader(paths["input_directory"]),
        exact_dedup.ExactDedupSignature(signatures, dedup_config),
    ]
    _run_datatrove(paths, "signatures", signature_steps, task_count)
    _run_datatrove(paths, "duplicates", [exact_dedup.ExactFindDedups(signatures, duplicates, dedup_config)], 1)
    ngram_filter = NGramsDecontFilter(str(index_directory), config, language=WhitespaceTokenizer())
    ngram_filter.hash_func = _hash_text
    filters = [exact_dedup.ExactDedupFilter(duplicates, dedup_config), ngram_filter]
    _run_datatrove_tokenizer(paths, eos_token, filters, task_count)
    return _create_measurement(time.perf_counter() - start_time)


def measure_bare_engine(paths: Paths) -> Measurement:
    """Time only the fastokens calls, without loading, reading or writing."""
    encode_texts = Tokenizer(Path(paths["tokenizer_directory"])).create_encoder("fastokens")
    encoding_seconds = 0.0
    for path in sorted(Path(paths["input_directory"]).rglob("*.parquet")):
        for batch in pq.ParquetFile(path).iter_batches(ENGINE_BATCH_ROWS):
            texts = batch["text"].to_pylist()
            start_time = time.perf_counter()
            encode_texts(texts)
            encoding_seconds += time.perf_counter() - start_time
    return _create_measurement(encoding_seconds)


PIPELINES: dict[str, Callable[[Paths], Measurement]] = {
    "laoyao": measure_laoyao,
    "megatron": measure_megatron,
    "bare_engine": measure_bare_engine,
    "datatrove": measure_datatrove,
    "laoyao_cleaning": measure_laoyao_cleaning,
    "datatrove_cleaning": measure_datatrove_cleaning,
}
