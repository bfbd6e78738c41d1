"""The output directory of an evaluation. `fingerprints` maps each format version to the evaluation's fingerprint."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

from laoyao.errors import require_path
from laoyao.evaluate.fingerprint import FORMAT_VERSION
from laoyao.evaluate.records import ScoredRow
from laoyao.utils.files import read_rows, read_versioned_record, serialize_row, write_record, write_text
from laoyao.utils.logging import logger

ROWS_FILE = "items.jsonl"
SUMMARY_FILE = "summary.json"
FINGERPRINT_FILE = "settings.json"
RESULT_FILES = (SUMMARY_FILE, ROWS_FILE, FINGERPRINT_FILE)


def _read_rows_file(output_directory: Path) -> Iterator[ScoredRow]:
    return cast(Iterator[ScoredRow], read_rows(output_directory / ROWS_FILE))


def read_scored_rows(output_directory: Path) -> list[ScoredRow]:
    """Read the rows of a finished evaluation."""
    require_path(output_directory, "the evaluation directory")
    require_path(output_directory / SUMMARY_FILE, "the summary of a finished evaluation")
    return list(_read_rows_file(output_directory))


def find_default_directory(parent_directory: Path, model_name: str, fingerprints: Mapping[int, str]) -> Path:
    """Return the directory that any format version has created for this evaluation, or else a new one."""
    directories = {
        version: parent_directory / f"{Path(model_name).name}-{fingerprint[:8]}"
        for version, fingerprint in fingerprints.items()
    }
    for directory in directories.values():
        if directory.exists():
            return directory
    return directories[FORMAT_VERSION]


def _matches_fingerprint(output_directory: Path, fingerprints: Mapping[int, str]) -> bool:
    if not (output_directory / FINGERPRINT_FILE).exists():
        return False
    version, record = read_versioned_record(output_directory / FINGERPRINT_FILE, FORMAT_VERSION)
    return record.get("fingerprint") == fingerprints[version]


def _archive_results(output_directory: Path) -> None:
    """Move any result files into a new subdirectory."""
    paths = [output_directory / name for name in RESULT_FILES if (output_directory / name).exists()]
    if not paths:
        return
    archive_directory = output_directory / f"earlier-{time.time_ns()}"
    archive_directory.mkdir()
    for path in paths:
        path.rename(archive_directory / path.name)
    logger.info(f"Moved the results of another evaluation to {archive_directory}")


def prepare_output_directory(output_directory: Path, fingerprints: Mapping[int, str]) -> dict[str, ScoredRow]:
    """Make the rows file ready for appending, and return the rows that are already scored, by item id.

    The results of a different evaluation are archived.
    """
    if not _matches_fingerprint(output_directory, fingerprints):
        _archive_results(output_directory)
        record = {"fingerprint": fingerprints[FORMAT_VERSION]}
        write_record(output_directory / FINGERPRINT_FILE, record, FORMAT_VERSION)
    rows = {row["id"]: row for row in _read_rows_file(output_directory)}
    # Rewriting the file removes a truncated last line.
    write_text(output_directory / ROWS_FILE, "".join(serialize_row(dict(row)) for row in rows.values()))
    return rows
