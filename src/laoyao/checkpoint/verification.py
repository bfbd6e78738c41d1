"""Reading a checkpoint's files back after they were written."""

import io
import zipfile
from pathlib import Path

from laoyao.checkpoint.reader import StorageRecord, read_storage_records
from laoyao.errors import UserError


def _has_valid_checksum(record: StorageRecord) -> bool:
    """Each record is a zip archive, which stores a CRC for each member."""
    with record.path.open("rb") as file:
        file.seek(record.offset)
        contents = file.read(record.length)
    try:
        return zipfile.ZipFile(io.BytesIO(contents)).testzip() is None
    except zipfile.BadZipFile:
        return False


def find_damaged_record(checkpoint_directory: Path, rank: int = 0, rank_count: int = 1) -> str | None:
    """Check the CRC of every `rank_count`-th record from index `rank`, and describe the first that fails."""
    try:
        records = read_storage_records(checkpoint_directory)
    except UserError as error:
        return str(error)
    for record in records[rank::rank_count]:
        if not _has_valid_checksum(record):
            return f"{record.name} in {record.path} fails its checksum"
    return None
