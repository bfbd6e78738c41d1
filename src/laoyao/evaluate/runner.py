"""Running an evaluation. Each row is stored as soon as it is scored, so an interrupted evaluation resumes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from laoyao.checkpoint.directory import find_checkpoint
from laoyao.data.heldout import DEFAULT_DIRECTORY, find_default_heldout, read_items, sample_items
from laoyao.errors import UserError
from laoyao.evaluate import storage
from laoyao.evaluate.fingerprint import EvaluationConfig, compute_fingerprints
from laoyao.evaluate.records import EvaluationSummary, ExportOrigin, ScoredRow
from laoyao.evaluate.summary import compute_category_metrics, compute_metrics
from laoyao.export.provenance import read_provenance
from laoyao.inference.source import ModelKind, resolve_model_source
from laoyao.run.directory import RunDirectory
from laoyao.utils.files import serialize_row, write_record
from laoyao.utils.logging import logger
from laoyao.utils.processes import suspend_gc_for_imports
from laoyao.utils.progress import ProgressBar

if TYPE_CHECKING:
    from laoyao.evaluate.items import EncodedItem
    from laoyao.evaluate.scoring import Scorer

DEFAULT_RESULTS_DIRECTORY = Path("evals")


@dataclass(frozen=True)
class _ModelMetadata:
    """What is known about a model before it is loaded."""

    path: Path  # for a run, its latest valid checkpoint
    step: int | None = None
    export_origin: ExportOrigin | None = None
    results_directory: Path = DEFAULT_RESULTS_DIRECTORY  # the parent of the default output directory


def _read_model_metadata(model_name: str) -> _ModelMetadata:
    source = resolve_model_source(model_name)
    if source.kind is ModelKind.CHECKPOINT:
        checkpoint = find_checkpoint(source.path)
        run = RunDirectory(checkpoint.path.resolve().parent.parent)
        results_directory = run.evals if run.record_file.exists() else DEFAULT_RESULTS_DIRECTORY
        return _ModelMetadata(checkpoint.path, checkpoint.step, results_directory=results_directory)
    if source.kind is ModelKind.EXPORT:
        provenance = read_provenance(source.path)
        export_origin = ExportOrigin(checkpoint=provenance["checkpoint"], proof=provenance["proof"])
        return _ModelMetadata(source.path, provenance["step"], export_origin)
    return _ModelMetadata(source.path)


def _find_default_data() -> Path:
    data_path = find_default_heldout()
    if data_path is not None:
        return data_path
    raise UserError(f"{DEFAULT_DIRECTORY} has no held-out set: build it with `laoyao heldout`, or name one with --data")


def _resolve_max_length(requested_length: int | None, context_length: int) -> int:
    if not requested_length:
        return context_length
    if requested_length > context_length:
        logger.info(f"--max-length {requested_length:,} is reduced to the model's context of {context_length:,} tokens")
        return context_length
    return requested_length


def _score_remaining_items(
    scorer: "Scorer", encoded_items: Sequence["EncodedItem"], stored_rows: dict[str, ScoredRow], rows_path: Path
) -> list[ScoredRow]:
    """Score the items that are not in `stored_rows`, append their rows to `rows_path`, and return all rows."""
    item_count = len(encoded_items)
    rows = list(stored_rows.values())
    if rows:
        logger.info(f"{len(rows):,} of {item_count:,} items were scored before")
    pending_items = [encoded_item for encoded_item in encoded_items if encoded_item.item.id not in stored_rows]
    scores = scorer(encoded_item.request for encoded_item in pending_items)
    with (
        rows_path.open("a", buffering=1, encoding="utf-8") as rows_file,  # flushed after each line
        ProgressBar("eval", item_count, len(rows)) as progress,
    ):
        for encoded_item, log_likelihoods in zip(pending_items, scores, strict=True):
            row = encoded_item.create_row(log_likelihoods)
            rows.append(row)
            rows_file.write(serialize_row(dict(row)))
            progress.update(len(rows), f"{len(rows):,} of {item_count:,} items")
    return rows


def run_evaluation(
    config: EvaluationConfig,
    data_path: Path | None,
    output_directory: Path | None,
    max_items: int | None,
    sample_count: int = 0,
) -> EvaluationSummary:
    """Score the items of `data_path`, write the results to `output_directory`, and return the summary.

    None selects the default of either path. `sample_count` prompts are also continued greedily.
    """
    data_path = data_path or _find_default_data()
    items = sample_items(read_items(data_path), max_items)
    metadata = _read_model_metadata(config.model_name)
    if metadata.path.exists():
        config = replace(config, model_name=str(metadata.path.resolve()))
    fingerprints = compute_fingerprints(config, items, ignored_files=storage.RESULT_FILES)
    if output_directory is None:
        output_directory = storage.find_default_directory(metadata.results_directory, config.model_name, fingerprints)

    with suspend_gc_for_imports():  # imported late, so that invalid input is reported before torch loads
        from laoyao.evaluate.items import encode_items
        from laoyao.evaluate.samples import generate_samples
        from laoyao.evaluate.scoring import Scorer
        from laoyao.export.convert import format_dtype
        from laoyao.inference.loading import load_model

    loaded_model = load_model(
        config.model_name, config.device_name, config.dtype_name, config.tokenizer_name, config.trust_remote_code
    )
    max_length = _resolve_max_length(config.max_length, loaded_model.context_length)
    encoded_items = encode_items(loaded_model.prompt_tokenizer, items, max_length)
    samples = generate_samples(loaded_model, items, sample_count)  # before Scorer replaces the model's attention
    stored_rows = storage.prepare_output_directory(output_directory, fingerprints)
    rows_path = output_directory / storage.ROWS_FILE
    rows = _score_remaining_items(Scorer(loaded_model), encoded_items, stored_rows, rows_path)

    summary: EvaluationSummary = {
        "model": config.model_name,
        "step": metadata.step,
        "dtype": format_dtype(loaded_model.model.dtype),
        "export": metadata.export_origin,
        "data": data_path.name,
        "max_length": max_length,
        "out_dir": str(output_directory),
        "categories": compute_category_metrics(rows),
        "overall": compute_metrics(rows),
        "samples": samples,
    }
    write_record(output_directory / storage.SUMMARY_FILE, dict(summary))
    return summary
