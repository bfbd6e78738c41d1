"""Divide an input file into splits, the units of tokenization work."""

from dataclasses import dataclass

import pyarrow.parquet as pq

from laoyao.data.corpus import CorpusFile

SPLIT_BYTES = 2**28


@dataclass(frozen=True)
class InputSplit:
    """A contiguous part of a file. Its boundaries depend only on the file, so all workers agree on them."""

    file: CorpusFile
    index: int
    span: range
    """Row group indices for a parquet file, or byte offsets for a JSON file."""
    size_bytes: int


def split_file(file: CorpusFile) -> list[InputSplit]:
    """Divide `file` into splits of about `SPLIT_BYTES` each."""
    return _split_parquet_file(file) if file.is_parquet else _split_json_file(file)


def _split_json_file(file: CorpusFile) -> list[InputSplit]:
    file_size = file.path.stat().st_size
    if file_size == 0:
        return []
    split_bytes = file_size if file.codec else SPLIT_BYTES  # a compressed stream is not seekable
    spans = [range(start, min(start + split_bytes, file_size)) for start in range(0, file_size, split_bytes)]
    return [InputSplit(file, index, span, len(span)) for index, span in enumerate(spans)]


def _split_parquet_file(file: CorpusFile) -> list[InputSplit]:
    metadata = pq.read_metadata(file.path)
    file.resolve_columns(metadata.schema.to_arrow_schema().names)  # report a missing column before any work starts
    splits: list[InputSplit] = []
    first_row_group = 0
    size_bytes = 0
    for row_group in range(metadata.num_row_groups):
        size_bytes += metadata.row_group(row_group).total_byte_size
        if size_bytes >= SPLIT_BYTES or row_group == metadata.num_row_groups - 1:
            splits.append(InputSplit(file, len(splits), range(first_row_group, row_group + 1), size_bytes))
            first_row_group = row_group + 1
            size_bytes = 0
    return splits
