"""Write the shards and the manifest that a declaration requires."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from laoyao.data.corpus import InputErrors
from laoyao.data.data_record import DataRecord, InputState, read_manifest_record, write_pending_record
from laoyao.data.declaration import Declaration
from laoyao.data.encoded_shard import Role
from laoyao.data.heldout import ITEMS_FILE, read_items, serialize_items
from laoyao.data.leases import LeaseRequest, delete_work_files, run_with_lease
from laoyao.data.manifest import MANIFEST_FILE
from laoyao.data.manifest_writer import create_manifest_fields, record_version_1_files, write_manifest
from laoyao.data.measured_yield import record_measured_yield, warn_about_shortfalls
from laoyao.data.report_schema import TokenizationReport
from laoyao.data.shard_builder import BuildResult, ShardBuilder
from laoyao.data.shard_metadata import METADATA_DIRECTORY, compute_split_key
from laoyao.data.split_encoder import EncodingTask, list_encoded_shards, load_detector
from laoyao.data.split_plan import PlannedSplit, plan_splits
from laoyao.data.tokenize_report import create_report, validate_removals
from laoyao.data.tokenize_settings import TokenizeOptions, create_stored_settings
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.tokenizer_check import check_tokenizer, find_engine_files
from laoyao.data.worker_pool import LEASE_RETRY_SECONDS, WorkerPool
from laoyao.errors import UserError
from laoyao.utils.files import write_text
from laoyao.utils.logging import logger
from laoyao.utils.processes import trim_heap


class DirectoryUpdate:
    """One attempt to bring a data directory up to date."""

    def __init__(
        self, data_directory: Path, declaration: Declaration, options: TokenizeOptions, input_errors: InputErrors
    ) -> None:
        self._data_directory = data_directory
        self._declaration = declaration
        self._settings = declaration.record.settings
        self._items = declaration.resolved.heldout_items
        heldout = self._settings.heldout
        if self._items is None and heldout and heldout.get_copy_path(data_directory).exists():
            self._items = read_items(heldout.get_copy_path(data_directory))
        self._workers = options.workers
        self._input_errors = input_errors
        self.encoded_count = 0

        tokenizer_directory = declaration.resolved.tokenizer.directory
        check = check_tokenizer(Tokenizer(tokenizer_directory))
        trim_heap()  # returns the memory of the Hugging Face tokenizer, if the check loaded it
        self._stored_settings = create_stored_settings(declaration.resolved, check)
        self._splits = plan_splits(data_directory, declaration.record, self._stored_settings, input_errors)
        if input_errors and not self._splits:
            raise UserError(input_errors.format_first_error())
        if heldout and self._items is None and any(planned.metadata is None for planned in self._splits):
            raise UserError(
                f"{data_directory} was checked against a held-out set of which it has no copy; "
                "pass that set with --heldout, or pass --no-heldout"
            )
        is_staged = self._settings.deduplicate or self._settings.validation_split
        engine_directory = find_engine_files(declaration.resolved.tokenizer, check.engine).directory
        self._task = EncodingTask(data_directory, check.engine, engine_directory, options.part is None, is_staged)
        self._prepare_directory()
        if check.engine != "fastokens":
            logger.info("fastokens cannot reproduce this tokenizer, so Hugging Face's slower engine is used.")

    def _prepare_directory(self) -> None:
        """Refuse now what could otherwise be refused only after all the work, and store what the workers read."""
        declaration = self._declaration
        if declaration.manifest_fields and declaration.manifest_version == 1:
            record_version_1_files(self._data_directory, declaration.manifest_fields)
        declaration.resolved.tokenizer.validate_copy_target(self._data_directory / "tokenizer")
        (self._data_directory / METADATA_DIRECTORY).mkdir(parents=True, exist_ok=True)
        if self._settings.heldout and self._items:
            items_text = serialize_items(self._items)[ITEMS_FILE].decode()
            write_text(self._settings.heldout.get_copy_path(self._data_directory), items_text)
        if not declaration.manifest_fields:
            stored_inputs = declaration.stored_record.inputs if declaration.stored_record else ()
            write_pending_record(self._data_directory, declaration.record.model_copy(update={"inputs": stored_inputs}))

    def _create_builder(self, splits: Sequence[PlannedSplit]) -> ShardBuilder:
        split_sizes = [planned.split.size_bytes for planned in splits if planned.metadata is None]
        return ShardBuilder(
            self._task, splits, self._settings, WorkerPool(self._workers, split_sizes), self._input_errors
        )

    def encode_part(self, part_index: int, part_count: int) -> dict[str, Any]:
        """Tokenize every `part_count`-th split, up to that fraction of the budgets, and describe the result."""
        mix = self._settings.mix
        if mix and mix.total_tokens:
            mix = mix.model_copy(update={"total_tokens": 1 + mix.total_tokens // part_count})
        with closing(self._create_builder(self._splits[part_index::part_count])) as builder:
            selection = builder.encode_within_budgets(mix)
        self.encoded_count = builder.encoded_count
        splits = list(dict.fromkeys(selected.planned for selected in selection))
        partitions = [{Role.TRAINING: selected.shard.metadata} for selected in selection if selected.shard]
        report = create_report(splits, partitions, None, None)
        record = self._declaration.record
        return create_manifest_fields(record, self._stored_settings, partitions, report, is_complete=False)

    def write_directory(self) -> dict[str, Any] | None:
        """Write the shards and the manifest, and return the latter. Return None if another command has changed it."""
        with closing(self._create_builder(self._splits)) as builder:
            result = builder.build_shards()
        self.encoded_count = builder.encoded_count
        partitions = [partition for _, partition in result.partitions]
        heldout = self._settings.heldout
        detector = load_detector(self._data_directory, heldout) if heldout and self._items else None
        report = create_report(result.splits, partitions, self._items, detector)
        self._validate_result(result, report)

        record = _record_calls(self._declaration.record, result, self._input_errors)
        fields = create_manifest_fields(
            record, self._stored_settings, partitions, report, is_complete=not self._input_errors
        )
        if not self._commit_manifest(fields):
            return None
        delete_work_files(self._data_directory, self._list_task_keys(result))
        record_measured_yield(self._splits, result.partitions)
        warn_about_shortfalls(self._settings.mix, report)
        return fields

    def _validate_result(self, result: BuildResult, report: TokenizationReport) -> None:
        if self._items and not self._settings.allow_removals:
            validate_removals(result.splits, report, self._items)
        if any(Role.TRAINING in partition for _, partition in result.partitions):
            return
        causes = InputErrors(self._input_errors | report["ignored"])
        if causes:
            raise UserError(causes.format_first_error())
        raise UserError("the input has no usable text; check --text-column, --heldout and the mix's filters")

    def _commit_manifest(self, fields: dict[str, Any]) -> bool:
        """Write the manifest unless another command has replaced it, whose inputs would otherwise be lost."""

        def write_if_unchanged(_lease: object) -> bool:
            _, current_fields = read_manifest_record(self._data_directory)
            if current_fields != self._declaration.manifest_fields:
                return False
            write_manifest(self._data_directory, fields, self._declaration.resolved.tokenizer)
            return True

        request = LeaseRequest(self._data_directory, "manifest", Path(MANIFEST_FILE), 0, self._task.use_locks)
        while (is_written := run_with_lease(request, write_if_unchanged)) is None:
            time.sleep(LEASE_RETRY_SECONDS)
        return is_written

    def _list_task_keys(self, result: BuildResult) -> set[str]:
        keys = set()
        for planned in result.splits:
            assert planned.metadata is not None
            keys.add(compute_split_key(planned.fingerprint, planned.split.index))
            keys.update(shard.key for shard in list_encoded_shards(self._data_directory, planned.metadata))
        return keys


def _record_calls(record: DataRecord, result: BuildResult, input_errors: InputErrors) -> DataRecord:
    """Store which splits are listed. A file that is unlisted or unreadable keeps its previous entries."""
    calls_by_path: dict[str, dict[int, int]] = {}
    for planned in result.splits:
        calls_by_path.setdefault(planned.input_file.path, {})[planned.split.index] = planned.call
    files = [
        file
        if file.state is InputState.REMOVED or file.path in input_errors
        else file.model_copy(update={"calls": calls_by_path.get(file.path, {})})
        for file in record.inputs
    ]
    return record.model_copy(update={"inputs": tuple(files)})
