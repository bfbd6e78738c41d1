"""`laoyao tokenize`: bring a data directory up to date with its declared inputs and settings."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from laoyao.data.corpus import InputErrors, list_corpus
from laoyao.data.data_record import read_manifest_record
from laoyao.data.declaration import Declaration, read_declaration
from laoyao.data.manifest import MANIFEST_FILE
from laoyao.data.report_schema import TokenizationReport
from laoyao.data.shard_writer import open_valid_shard
from laoyao.data.tokenize_settings import TokenizeOptions
from laoyao.data.tokenizer import Tokenizer
from laoyao.data.worker_status import WORK_DIRECTORY
from laoyao.errors import UserError
from laoyao.utils.files import link_file
from laoyao.utils.logging import logger


class TokenizationSummary(TokenizationReport):
    """The output of `laoyao tokenize --json`."""

    tokens: int
    documents: int
    shards: int
    pieces_made: int
    """The number of input splits that were not up to date when the command started, and now are."""
    failed: dict[str, str]
    """The error message for each unreadable input file, by path."""


def tokenize_corpus(inputs: Sequence[Path], output_directory: Path, options: TokenizeOptions) -> TokenizationSummary:
    """Tokenize the files and directories in `inputs` into Megatron shards in `output_directory`.

    An unreadable file is reported in the summary, and does not stop the other files. With `options.part` "K/N", no
    locks are used, and the manifest is written only if N is 1.
    """
    part_index, part_count = _parse_part(options.part or "1/1")
    data_directory = output_directory.resolve()
    _wait_for_files(inputs, options.min_files)
    if options.extend_from and not (data_directory / MANIFEST_FILE).exists():
        _link_data_directory(options.extend_from, data_directory)
    encoded_count = 0
    while True:
        declaration = read_declaration(inputs, data_directory, options)
        input_errors = InputErrors(declaration.listing.errors)
        manifest_fields: dict[str, Any] | None = declaration.manifest_fields
        if part_count > 1 or not _is_up_to_date(data_directory, declaration):
            # Imported here because pyarrow and the worker pool would double the time of a call with nothing to do.
            from laoyao.data.directory_update import DirectoryUpdate

            update = DirectoryUpdate(data_directory, declaration, options, input_errors)
            manifest_fields = update.encode_part(part_index, part_count) if part_count > 1 else update.write_directory()
            encoded_count += update.encoded_count
        if manifest_fields is not None:
            return _create_summary(manifest_fields, declaration, encoded_count, input_errors)


def _parse_part(part: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", part.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UserError(f"--part '{part}' must be K/N with K from 1 to N, such as 3/16")
    return int(match[1]) - 1, int(match[2])


def _wait_for_files(inputs: Sequence[Path], min_files: int) -> None:
    if not min_files:
        return
    previous_count = None
    while True:
        file_count = len(list_corpus([path for path in inputs if path.exists()]).roots_by_path)
        if file_count >= min_files:
            return
        if file_count != previous_count:
            logger.info(f"Waiting for the download: {file_count:,} of {min_files:,} files are present")
        previous_count = file_count
        time.sleep(1)


def _link_data_directory(source_directory: Path, target_directory: Path) -> None:
    """Copy a data directory, with its manifest last. No file is modified in place, so hard links are safe."""
    _, manifest_fields = read_manifest_record(source_directory)
    if not manifest_fields:
        raise UserError(f"--extend-from {source_directory} has no {MANIFEST_FILE}")
    paths = [path for path in source_directory.rglob("*") if path.is_file() and WORK_DIRECTORY not in path.parts]
    for path in sorted(paths, key=lambda path: path == source_directory / MANIFEST_FILE):
        target_path = target_directory / path.relative_to(source_directory)
        if not target_path.exists():
            link_file(path, target_path)


def _is_up_to_date(data_directory: Path, declaration: Declaration) -> bool:
    fields = declaration.manifest_fields
    if not fields.get("complete") or declaration.record != declaration.stored_record:
        return False
    if declaration.resolved.tokenizer.read_files() != Tokenizer(data_directory / "tokenizer").read_files():
        return False
    entries = fields["shards"] | fields["validation_shards"]
    return all(open_valid_shard(data_directory / prefix, entry["tokens"]) for prefix, entry in entries.items())


def _create_summary(
    manifest_fields: dict[str, Any], declaration: Declaration, encoded_count: int, input_errors: InputErrors
) -> TokenizationSummary:
    entries = manifest_fields["shards"].values()
    summary = {
        "tokens": sum(entry["tokens"] for entry in entries),
        "documents": sum(entry["documents"] for entry in entries),
        "shards": len(entries),
        "pieces_made": encoded_count,
        "failed": dict(input_errors),
    }
    summary |= {key: manifest_fields[key] for key in TokenizationReport.__annotations__}
    summary["ignored"] = declaration.listing.ignored | manifest_fields["ignored"]
    return cast(TokenizationSummary, summary)
