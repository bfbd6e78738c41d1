"""Atomic writes, versioned JSON records and JSONL files."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from laoyao.errors import UserError

FORMAT_VERSION = 1  # the default for records that have no separate version history


def fsync_path(path: Path) -> None:
    """Flush a file, or a directory's entries, to storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def write_atomically(path: Path, *, replace_directory: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or a directory, and rename it to `path` if the block succeeds.

    A non-empty directory at `path` is replaced only if `replace_directory` is true.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary_path
        fsync_path(temporary_path)
        if replace_directory and path.is_dir():
            previous_directory = path.rename(temporary_path.with_suffix(".replaced"))
            temporary_path.replace(path)
            shutil.rmtree(previous_directory)
        else:
            temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def copy_file(source: Path, target: Path) -> None:
    """Copy the contents of `source` to `target` atomically."""
    with write_atomically(target) as temporary_path:
        shutil.copyfile(source, temporary_path)


def link_file(source: Path, target: Path) -> None:
    """Make `target` a hard link to `source`, or a copy where that is impossible. `target` must not exist."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        copy_file(source, target)


def read_json(path: Path) -> Any:
    """Parse a UTF-8 JSON file, which may have a byte order mark. Invalid contents raise `UserError`."""
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not JSON: {error}") from None


def write_record(path: Path, record: Mapping[str, object], version: int = FORMAT_VERSION) -> None:
    """Write `record` atomically as a JSON object whose first key is `format_version`."""
    write_text(path, serialize_record(record, version))


def serialize_record(record: Mapping[str, object], version: int = FORMAT_VERSION) -> str:
    """Return `record` as a JSON object whose first key is `format_version`."""
    # scripts/mounts.sh parses run.json with sed, and depends on this indentation.
    return json.dumps({"format_version": version, **record}, indent=1, ensure_ascii=False) + "\n"


def read_versioned_record(path: Path, newest_version: int) -> tuple[int, dict[str, Any]]:
    """Return a record's format version, from 1 to `newest_version`, and its other fields."""
    record = read_json(path)
    if not isinstance(record, dict):
        raise UserError(f"{path} must contain a JSON object, not a value of type {type(record).__name__}")
    version = record.pop("format_version", 1)
    check_version(version, path, newest_version)
    return version, record


def read_record(path: Path) -> dict[str, Any]:
    """Return the fields of a record that has the default format version."""
    _, record = read_versioned_record(path, FORMAT_VERSION)
    return record


def check_version(version: object, path: Path, newest_version: int = FORMAT_VERSION) -> None:
    """Raise `UserError` unless `version`, which was read from `path`, is an integer from 1 to `newest_version`."""
    if version not in range(1, newest_version + 1):
        raise UserError(f"{path} has format version {version}; this release reads {newest_version}, so upgrade laoyao")


def compute_fingerprint(fields: Mapping[str, object]) -> str:
    """Hash JSON values and paths. The keys and their order are part of every format that stores the result."""
    return xxhash.xxh3_64_hexdigest(json.dumps(fields, default=os.fspath).encode())


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of an append-only JSONL file, or nothing if it does not exist.

    Reading stops at the first invalid line, because a killed process or a full disk can truncate the last one.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                return


def serialize_row(row: Mapping[str, object]) -> str:
    """Return `row` as one line of JSONL, including the line break."""
    return json.dumps(row, ensure_ascii=False) + "\n"
