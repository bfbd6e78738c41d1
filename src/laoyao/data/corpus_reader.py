"""Read the rows of an input split in bounded batches, filter them, and group their texts by category."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from laoyao.config.mix import normalize_category_name
from laoyao.data.corpus import CATEGORY_COLUMN, CorpusFile, parse_text_template
from laoyao.data.input_splits import InputSplit
from laoyao.data.json_reader import read_json_rows
from laoyao.errors import UserError

BATCH_BYTES = 2**21
MAX_BATCH_ROWS = 1024  # dictionary encoding hides the decoded size of repeated text, so bytes alone are no bound
MAX_TRACKED_KEYS = 100  # bounds the per-row cost of collecting the column names of a JSON file
MAX_INVALID_FRACTION = 0.01
ALWAYS_TOLERATED_INVALID_ROWS = 10
MAX_REPORTED_INVALID_ROWS = 100
# These errors fail one input file, and tokenization continues with the other files.
READ_ERRORS = (UserError, OSError, pa.ArrowException, UnicodeError)

# Each row's number within the split, and one value for each row by column name. The file determines the value types.
RowBatch = tuple[Sequence[int], dict[str, list[Any]]]


class InvalidRowsError(UserError):
    """Too many rows of a split are invalid."""


@dataclass
class ReadReport:
    """What reading a split has skipped."""

    line_count: int = 0
    """The lines of a JSON split, including blank ones, or the rows of a parquet split."""
    valid_count: int = 0
    skip_counts: Counter[str] = field(default_factory=Counter)
    invalid_rows: list[tuple[int, str]] = field(default_factory=list)
    """The line number within the split, and the cause, of the first invalid rows."""

    def add_invalid_row(self, line_number: int, error: Exception) -> None:
        """Count a row as invalid."""
        self.skip_counts["invalid"] += 1
        if len(self.invalid_rows) < MAX_REPORTED_INVALID_ROWS:
            self.invalid_rows.append((line_number, str(error)))


def read_split(split: InputSplit, report: ReadReport) -> Iterator[tuple[str, list[str]]]:
    """Yield the texts of `split` in batches of `(category, texts)`, and record the skipped rows in `report`."""
    file = split.file
    batches = _read_parquet_batches(split, report) if file.is_parquet else _read_json_batches(split, report)
    for line_numbers, columns in batches:
        render_text = _create_renderer(file, columns)
        labels = columns.get(CATEGORY_COLUMN) if file.uses_category_column else None
        has_filters = file.source.has_filters
        passes_filters = _create_filter(file, columns)
        texts_by_category: dict[str, list[str]] = {}
        for index, line_number in enumerate(line_numbers):
            try:
                text = render_text(index)
                if not text or text.isspace():
                    report.skip_counts["empty"] += 1
                elif has_filters and not passes_filters(index):
                    report.skip_counts["filtered"] += 1
                else:
                    category = _get_category(labels[index]) if labels else None
                    texts_by_category.setdefault(category or file.category, []).append(text)
                report.valid_count += 1
            except ValueError as error:
                report.add_invalid_row(line_number, error)
        yield from texts_by_category.items()
    report.invalid_rows.sort()
    _validate_invalid_fraction(split, report)


def _validate_invalid_fraction(split: InputSplit, report: ReadReport) -> None:
    invalid_count = report.skip_counts["invalid"]
    row_count = invalid_count + report.valid_count
    limit = max(ALWAYS_TOLERATED_INVALID_ROWS, MAX_INVALID_FRACTION * row_count) if report.valid_count else 0
    if invalid_count > limit:
        line_number, cause = report.invalid_rows[0]
        split_note = f" of split {split.index + 1}" if split.index else ""
        raise InvalidRowsError(
            f"line {line_number}{split_note}: {cause}; {invalid_count:,} of {row_count:,} rows are invalid, "
            f"which is more than {MAX_INVALID_FRACTION:.0%}"
        )


def _read_parquet_batches(split: InputSplit, report: ReadReport) -> Iterator[RowBatch]:
    with pq.ParquetFile(split.file.path, buffer_size=BATCH_BYTES, pre_buffer=False) as parquet_file:
        spellings = split.file.resolve_columns(parquet_file.schema_arrow.names)
        file_columns = list(set(spellings.values()))
        for row_group in split.span:
            metadata = parquet_file.metadata.row_group(row_group)
            estimated_rows = BATCH_BYTES * metadata.num_rows // max(metadata.total_byte_size, 1)
            batch_rows = min(MAX_BATCH_ROWS, max(1, estimated_rows))
            for batch in parquet_file.iter_batches(batch_rows, [row_group], file_columns, use_threads=False):
                line_numbers = range(report.line_count + 1, report.line_count + 1 + len(batch))
                report.line_count += len(batch)
                yield line_numbers, {name: _convert_column(batch[spelling]) for name, spelling in spellings.items()}


def _convert_column(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist()
    except UnicodeDecodeError:  # decoding row by row isolates the invalid rows
        return column.cast(pa.large_binary()).to_pylist()


def _read_json_batches(split: InputSplit, report: ReadReport) -> Iterator[RowBatch]:
    """JSON has no schema, so the requested columns are validated against the keys seen before each batch ends."""
    column_names = split.file.list_requested_columns()
    seen_keys: dict[str, None] = {}  # an ordered set
    line_numbers: list[int] = []
    columns: dict[str, list[Any]] = {name: [] for name in column_names}
    batch_bytes = 0
    for row, line_bytes in read_json_rows(split):
        report.line_count += 1
        if isinstance(row, ValueError):
            report.add_invalid_row(report.line_count, row)
        elif row is not None:
            if len(seen_keys) < MAX_TRACKED_KEYS:
                seen_keys |= dict.fromkeys(row)
            line_numbers.append(report.line_count)
            for name, values in columns.items():
                values.append(row.get(name.lower()))
            batch_bytes += line_bytes
        if batch_bytes >= BATCH_BYTES:
            split.file.resolve_columns(list(seen_keys))
            yield line_numbers, columns
            line_numbers = []
            columns = {name: [] for name in column_names}
            batch_bytes = 0
    if line_numbers:
        split.file.resolve_columns(list(seen_keys))
        yield line_numbers, columns


def _decode_value(value: object) -> object:
    return value.decode() if isinstance(value, bytes) else value


def _create_renderer(file: CorpusFile, columns: dict[str, list[Any]]) -> Callable[[int], str | None]:
    """Return a function that applies the text template to a row. A null in any template column gives None."""
    literals, column_names = parse_text_template(file.source.text)
    is_single_column = literals == ["", ""]
    first_column = columns[column_names[0]]
    format_string = "{}".join(literal.replace("{", "{{").replace("}", "}}") for literal in literals)
    may_have_surrogates = not file.is_parquet

    def render_text(index: int) -> str | None:
        if is_single_column:
            text = _decode_value(first_column[index])
        else:
            values = [_decode_value(columns[name][index]) for name in column_names]
            text = None if None in values else format_string.format(*values)
        if text is None:
            return None
        if not isinstance(text, str):
            raise ValueError(
                f"column '{file.source.text}' has type {type(text).__name__}; set --text-column to a column of strings"
            )
        if may_have_surrogates and not text.isascii():
            text.encode()  # raises UnicodeEncodeError, a ValueError, for an unpaired surrogate
        return text

    return render_text


def _create_filter(file: CorpusFile, columns: dict[str, list[Any]]) -> Callable[[int], bool]:
    """Return a function that tests a row against all `at_least` and `one_of` filters."""
    allowed_values = {name: {value.lower() for value in values} for name, values in file.source.one_of.items()}

    def passes_filters(index: int) -> bool:
        for name, minimum in file.source.at_least.items():
            value = columns[name][index]
            try:
                if value in (None, "") or not float(value) >= minimum:
                    return False
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(f"column '{name}' must be numeric for the at_least filter: {error}") from None
        return all(
            str(_decode_value(columns[name][index])).strip().lower() in values
            for name, values in allowed_values.items()
        )

    return passes_filters


def _get_category(label: object) -> str:
    return "" if label is None else _normalize_label(str(_decode_value(label)))


_normalize_label = lru_cache(maxsize=1024)(normalize_category_name)
