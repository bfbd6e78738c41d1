"""Read the rows of a JSON Lines file, or of a JSON array, which may be compressed."""

import bz2
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import pyarrow as pa

from laoyao.data.corpus import CorpusFile
from laoyao.data.input_splits import InputSplit
from laoyao.errors import UserError

BUFFER_BYTES = 2**21
MAX_LINE_BYTES = 2**28
MAX_ZSTD_WINDOW_LOG = 31  # as written by `zstd --long=31`; the default limit is 27
ARRAY_START_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*\{")

Row = dict[str, object]


def read_json_rows(split: InputSplit) -> Iterator[tuple[Row | ValueError | None, int]]:
    """Yield each line's row with lowercase keys, and the line's size in bytes.

    An invalid line gives its error, and a blank one gives None. In a JSON array, each element counts as a line.
    """
    is_array_allowed = split.index == 0
    for line in _read_lines(split):
        row = _parse_line(line)
        if is_array_allowed and isinstance(row, ValueError):
            elements = _parse_document(split.file)
            if elements is not None:
                element_bytes = split.size_bytes // max(1, len(elements))
                yield from ((_convert_row(element), element_bytes) for element in elements)
                return
        is_array_allowed = is_array_allowed and row is None
        yield row, len(line)


@contextmanager
def _open_zstd(path: Path) -> Iterator[IO[bytes]]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        with zstd.open(path, options={zstd.DecompressionParameter.window_log_max: MAX_ZSTD_WINDOW_LOG}) as stream:
            yield stream
    except zstd.ZstdError as error:
        raise UserError(f"the compressed data is invalid: {error}") from None


@contextmanager
def _open_file(file: CorpusFile) -> Iterator[io.BufferedReader]:
    openers = {"zstd": _open_zstd, "xz": lzma.open, "bz2": bz2.open}
    try:
        opener = openers.get(file.codec or "")
        with opener(file.path) if opener else pa.input_stream(file.path, compression=file.codec) as stream:  # type: ignore[operator]
            yield io.BufferedReader(cast(io.RawIOBase, stream), BUFFER_BYTES)
    except (EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"the compressed data is invalid: {error}") from None


def _read_lines(split: InputSplit) -> Iterator[bytes]:
    """Yield the lines that start within `split`. A compressed file is one split, and is read to its end."""
    is_compressed = split.file.codec is not None
    with _open_file(split.file) as stream:
        offset = split.span.start
        if offset:  # skip the remainder of a line that starts in the previous split
            stream.seek(offset - 1)
            offset += _skip_line(stream, len(split.span) + 1) - 1
        while is_compressed or offset < split.span.stop:
            line = stream.readline(MAX_LINE_BYTES)
            if not line:
                return
            offset += len(line)
            if len(line) == MAX_LINE_BYTES and not line.endswith(b"\n"):
                offset += _skip_line(stream, sys.maxsize if is_compressed else split.span.stop - offset)
            yield line


def _skip_line(stream: io.BufferedReader, max_bytes: int) -> int:
    """Read to the end of the line, or until at least `max_bytes` are read, and return the number of bytes."""
    byte_count = 0
    while byte_count < max_bytes:
        chunk = stream.readline(BUFFER_BYTES)
        byte_count += len(chunk)
        if not chunk or chunk.endswith(b"\n"):
            break
    return byte_count


def _parse_json(data: bytes) -> object:
    try:
        return json.loads(data.decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        location = f" at line {error.lineno}" if b"\n" in data.rstrip() else ""
        raise ValueError(f"invalid JSON ({error.msg}{location})") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _parse_line(line: bytes) -> Row | ValueError | None:
    if len(line) >= MAX_LINE_BYTES:
        return ValueError("the line exceeds the limit of 256 MiB")
    try:
        return _convert_row(_parse_json(line))
    except ValueError as error:
        return error if line.decode("utf-8-sig", "replace").strip() else None


def _convert_row(value: object) -> Row | ValueError:
    if not isinstance(value, dict):
        return ValueError(f"expected a JSON object, got {type(value).__name__}")
    return {key.strip().lower(): column for key, column in value.items()}


def _parse_document(file: CorpusFile) -> list[object] | None:
    """Return the rows of a file that is one JSON array or one indented object, or None if it is neither."""
    with _open_file(file) as stream:
        data = stream.read(MAX_LINE_BYTES)
    if len(data) == MAX_LINE_BYTES and ARRAY_START_PATTERN.match(data):
        raise UserError("a JSON array must be under 256 MiB; convert it to JSON Lines")
    try:
        document = _parse_json(data)
    except ValueError as error:
        if ARRAY_START_PATTERN.match(data):  # reading it line by line would keep an arbitrary part
            raise UserError(str(error)) from None
        return None
    return document if isinstance(document, list) else [document]
