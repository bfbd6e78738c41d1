"""Decide, by its contents, whether a file may be overwritten or deleted.

A file is ours while its checksum is one that we recorded when we wrote it. A shard's checksum is in its metadata.
Any other file's is in the ledger of its directory.
"""

import time
from collections.abc import Collection, Mapping
from pathlib import Path

import xxhash

from laoyao.errors import UserError
from laoyao.utils.files import read_record, write_atomically, write_record
from laoyao.utils.logging import logger

LEDGER_FILE = ".laoyao-files.json"
READ_BYTES = 2**22

FileContents = Mapping[str, bytes | None]
"""The new contents of each file by name. None deletes the file."""


def compute_file_checksum(path: Path) -> str:
    """Return the XXH3 checksum of a file's contents."""
    hasher = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(READ_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def is_replaceable(path: Path, own_checksums: Collection[str]) -> bool:
    """Return whether `path` does not exist, or is a file with one of `own_checksums`."""
    if path.is_file():
        return compute_file_checksum(path) in own_checksums
    return not path.exists() and not path.is_symlink()


def quarantine_file(path: Path) -> None:
    """Rename a file that is not ours, so that its name is free and its contents are kept."""
    quarantine_path = path.rename(f"{path}.aside-{time.time_ns()}")
    logger.warning(
        f"{path} has contents that Laoyao has no record of writing, so it was renamed to {quarantine_path.name}"
    )


def _read_ledger(directory: Path) -> dict[str, list[str]]:
    ledger_path = directory / LEDGER_FILE
    return read_record(ledger_path)["checksums"] if ledger_path.exists() else {}


def _compute_checksums(contents: FileContents) -> dict[str, list[str]]:
    return {name: [] if data is None else [xxhash.xxh3_64_hexdigest(data)] for name, data in contents.items()}


def _list_foreign_files(directory: Path, contents: FileContents) -> list[Path]:
    """Return the files that writing `contents` would change, and that are not as we wrote them."""
    ledger = _read_ledger(directory)
    return [
        directory / name
        for name, new_checksums in _compute_checksums(contents).items()
        if not is_replaceable(directory / name, [*ledger.get(name, ()), *new_checksums])
    ]


def validate_replacement(directory: Path, contents: FileContents) -> None:
    """Raise `UserError` if writing `contents` would change a file that is not as we wrote it."""
    foreign_paths = _list_foreign_files(directory, contents)
    if foreign_paths:
        raise UserError(
            f"{', '.join(map(str, foreign_paths))} would be replaced, and Laoyao has no record of writing those "
            "contents; move them elsewhere, or choose another output directory"
        )


def record_own_files(directory: Path, contents: FileContents) -> None:
    """Add the checksums of `contents` to the ledger."""
    ledger = _read_ledger(directory)
    new_entries = {
        name: [*ledger.get(name, ()), *checksums]
        for name, checksums in _compute_checksums(contents).items()
        if not set(checksums) <= set(ledger.get(name, ()))
    }
    if new_entries:
        write_record(directory / LEDGER_FILE, {"checksums": ledger | new_entries})


def replace_files(directory: Path, contents: FileContents, *, quarantine: bool = False) -> None:
    """Write or delete each file of `contents`, in order.

    If one of them is not ours, raise `UserError` and change none, or with `quarantine` rename that file first.
    """
    for path in _list_foreign_files(directory, contents) if quarantine else ():
        quarantine_file(path)
    validate_replacement(directory, contents)
    record_own_files(directory, contents)  # first, so that a file is still ours after an interruption
    for name, data in contents.items():
        path = directory / name
        if data is None:
            path.unlink(missing_ok=True)
        elif not path.exists() or path.read_bytes() != data:
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(data)
