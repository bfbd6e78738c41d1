"""Find the files of a corpus, and determine each file's category, text template and filters from its path."""

import fnmatch
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from laoyao.config import Mix, Source
from laoyao.config.mix import HIVE_CATEGORY_PREFIX, normalize_category_name
from laoyao.data.shard_metadata import METADATA_DIRECTORY
from laoyao.errors import UserError, require_path, suggest_match
from laoyao.utils.files import read_versioned_record
from laoyao.utils.ownership import LEDGER_FILE

CODECS_BY_SUFFIX = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz", ".bz2": "bz2"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUPPORTED_SUFFIXES = (".parquet", *(suffix + codec for suffix in JSON_SUFFIXES for codec in ("", *CODECS_BY_SUFFIX)))
SUPPORTED_FORMATS = f".parquet, or {', '.join(JSON_SUFFIXES)} with an optional {', '.join(CODECS_BY_SUFFIX)}"
DOWNLOADED_MIX_FILE = ".mix.json"
MIX_FORMAT_VERSION = 2  # it added the weights of sources
MEASURED_YIELD_FILE = ".yield.json"
CATEGORY_COLUMN = "category"
TEMPLATE_FIELD_PATTERN = re.compile(r"\{([^{}\s]+)\}")
SPARK_DIRECTORIES = ("_temporary", "_delta_log", "_spark_metadata")
UNREPORTED_NAMES = (DOWNLOADED_MIX_FILE, MEASURED_YIELD_FILE, ".cache", LEDGER_FILE)  # written by `download`


class MissingColumnError(UserError):
    """An input file lacks a column that the text template or a filter names."""


class InputErrors(dict[str, str]):
    """A one-line error message for each input file that could not be read, by path."""

    def record_error(self, path: str, error: Exception) -> None:
        """Mark the file at `path` as failed, unless it has failed already."""
        self.setdefault(path, " ".join(str(error).split()))

    def format_first_error(self) -> str:
        """Return the path and message of the first failed file."""
        path, message = next(iter(self.items()))
        return f"{path}: {message}"


@dataclass(frozen=True)
class CorpusFile:
    """One input file, and how its rows become categorized texts."""

    path: Path
    name: str
    """The path relative to the category's directory."""
    category: str
    uses_category_column: bool
    """Whether a row's value in the `category` column overrides the file's category."""
    source: Source
    source_index: int = 0
    """The index of `source` in the mix's category, or 0 if it is not in the mix."""

    @property
    def is_parquet(self) -> bool:
        return self.path.suffix.lower() == ".parquet"

    @property
    def codec(self) -> str | None:
        """The compression codec of a JSON file, or None if the file is not compressed."""
        return CODECS_BY_SUFFIX.get(self.path.suffix.lower())

    def list_requested_columns(self) -> list[str]:
        """Return the columns that the text template, the row filters and the category lookup read."""
        _, text_columns = parse_text_template(self.source.text)
        columns = [*text_columns, *self.source.at_least, *self.source.one_of]
        if self.uses_category_column:
            columns.append(CATEGORY_COLUMN)
        return columns

    def resolve_columns(self, available_columns: Sequence[str]) -> dict[str, str]:
        """Map each requested column to its spelling in the file. Only the `category` column may be absent."""
        spellings = {name.strip().lower(): name for name in available_columns}
        spellings |= {name: name for name in available_columns}  # an exact match takes precedence
        resolved_columns = {}
        for name in self.list_requested_columns():
            spelling = spellings.get(name, spellings.get(name.lower()))
            if spelling is None and name != CATEGORY_COLUMN:
                raise self._create_column_error(name, available_columns)
            if spelling is None:
                continue
            if available_columns.count(spelling) > 1:
                raise UserError(f"the column '{spelling}' occurs more than once; rename one")
            resolved_columns[name] = spelling
        return resolved_columns

    def _create_column_error(self, name: str, available_columns: Sequence[str]) -> UserError:
        message = f"no column '{name}' among {', '.join(available_columns)}"
        suggestion = suggest_match(name, available_columns, cutoff=0.6)
        _, text_columns = parse_text_template(self.source.text)
        if name in text_columns:
            return MissingColumnError(message + (suggestion or "; set the text column with --text-column"))
        return UserError(message + (suggestion or f"; the mix filters category '{self.category}' on it"))


def parse_text_template(template: str) -> tuple[list[str], list[str]]:
    """Return the literal strings of `template` and the column names between them.

    A template without a `{column}` field is the name of one column.
    """
    if not TEMPLATE_FIELD_PATTERN.search(template):
        return ["", ""], [template]
    parts = TEMPLATE_FIELD_PATTERN.split(template)
    return parts[::2], parts[1::2]


def has_supported_suffix(file_name: str) -> bool:
    """Return whether `file_name` ends with the suffix of a supported input format, in any letter case."""
    return file_name.lower().endswith(SUPPORTED_SUFFIXES)


def _is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name


def resolve_input(input_path: Path) -> Path:
    """Return the absolute path of a command's input. A file keeps its own name, which may be that of a link."""
    if input_path.is_file():
        return input_path.absolute().parent.resolve() / input_path.name
    return input_path.resolve()


@dataclass
class CorpusListing:
    """Everything below the inputs of a command."""

    roots_by_path: dict[Path, Path] = field(default_factory=dict)
    """For each supported file, the resolved input that it was found in, or is."""
    ignored: dict[str, str] = field(default_factory=dict)
    """The reason that each other entry is not read, by path."""
    errors: dict[str, str] = field(default_factory=dict)
    """The cause for each broken link or unreadable directory, by path."""

    def add_directory(self, directory: Path, root: Path, output_directory: Path | None) -> None:
        """List `directory` recursively, except for `output_directory`."""
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            self.errors[str(directory)] = error.strerror or str(error)
            return
        for entry in entries:
            path = directory / entry.name
            if entry.name in UNREPORTED_NAMES:
                continue
            if not _is_utf8(entry.name):
                self.errors[ascii(entry.path)] = "a name that is not UTF-8; rename it"
            elif entry.name.startswith("."):  # download clients store partial files under hidden names
                self.ignored[entry.path] = "hidden"
            elif entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on 3.12)
                self.errors[entry.path] = f"a broken link to {path.readlink()}"
            elif entry.is_dir():
                self._add_subdirectory(path, root, output_directory)
            elif entry.is_file() and has_supported_suffix(entry.name):
                self.roots_by_path[path] = root
            else:
                self.ignored[entry.path] = "unsupported format"

    def _add_subdirectory(self, path: Path, root: Path, output_directory: Path | None) -> None:
        real_path = path.resolve()
        if real_path == output_directory:
            return
        if path.name in SPARK_DIRECTORIES:
            self.ignored[str(path)] = "Spark's own files"
        elif (path / METADATA_DIRECTORY).is_dir() and (path / "manifest.json").exists():
            self.ignored[str(path)] = "a data directory"
        elif path.is_symlink() and any(parent.resolve() == real_path for parent in path.parents):
            self.ignored[str(path)] = "a link to a directory that contains it"
        else:
            self.add_directory(path, root, output_directory)


def list_corpus(inputs: Sequence[Path], output_directory: Path | None = None) -> CorpusListing:
    """List the files and directories in `inputs`. `output_directory`, a resolved path, is omitted."""
    listing = CorpusListing()
    for input_path in inputs:
        root = resolve_input(require_path(input_path, "the input"))
        if root.is_dir():
            listing.add_directory(root, root, output_directory)
        elif has_supported_suffix(root.name):
            listing.roots_by_path[root] = root
        else:
            raise UserError(f"{input_path} has an unsupported format; use {SUPPORTED_FORMATS}")
    return listing


def describe_file(path: Path, root: Path, mix: Mix | None, text_column: str | None) -> CorpusFile:
    """Return how to read `path`, which is in the input `root`. `text_column` overrides the source's text template."""
    mix_categories = mix.categories if mix else {}
    parts = path.parts[-2:] if path == root else (root.name, *path.relative_to(root).parts)
    category_index = _find_category_part(parts, mix)
    category = normalize_category_name(parts[category_index]) or "all"
    name = "/".join(parts[category_index + 1 :])
    source_index = 0
    source = Source()
    if category in mix_categories:
        source_index, source = _find_source(mix_categories[category].sources, name, category)
    if text_column:
        source = source.model_copy(update={"text": text_column})
    return CorpusFile(path, name, category, category not in mix_categories, source, source_index)


def _find_category_part(parts: Sequence[str], mix: Mix | None) -> int:
    """Return the index of the directory that names the category, among the input's name and the path below it."""
    for index, part in enumerate(parts[:-1]):
        if part.lower().startswith(HIVE_CATEGORY_PREFIX):
            return index
    is_category_directory = mix is not None and normalize_category_name(parts[0]) in mix.categories
    return 0 if is_category_directory or len(parts) == 2 else 1


def _matches_patterns(source: Source, name: str) -> bool:
    spellings = (name, name.rpartition("/")[2])
    return any(fnmatch.fnmatchcase(spelling, pattern) for pattern in source.files for spelling in spellings)


def _find_source(sources: Sequence[Source], name: str, category: str) -> tuple[int, Source]:
    """Return the source of the file `name` with its index, and never one that would omit a filter."""
    directory_name, _, name_in_repository = name.partition("/")
    indexed_sources = list(enumerate(sources))
    downloaded = [pair for pair in indexed_sources if pair[1].repo and pair[1].directory_name == directory_name]
    local = [pair for pair in indexed_sources if not pair[1].repo]
    matches = [pair for pair in downloaded if _matches_patterns(pair[1], name_in_repository)]
    matches += [pair for pair in local if _matches_patterns(pair[1], name)]
    if matches:
        return matches[0]

    candidates = downloaded or [pair for pair in indexed_sources if _matches_patterns(pair[1], name)] or indexed_sources
    if not candidates:
        return 0, Source()
    index, source = candidates[0]
    if any((other.at_least, other.one_of) != (source.at_least, source.one_of) for _, other in candidates):
        raise UserError(
            f"it belongs to no single source of category '{category}', and their filters differ; "
            "add its name to one source's 'files'"
        )
    if source.repo and not downloaded:  # the user's own file, to which the repository's template does not apply
        source = source.model_copy(update={"text": Source().text})
    return index, source


def find_download_directory(input_path: Path) -> Path | None:
    """Return the output directory of `laoyao download` that is `input_path` or its parent, if there is one."""
    for directory in (input_path, input_path.parent):
        if (directory / DOWNLOADED_MIX_FILE).exists():
            return directory
    return None


def read_downloaded_mix(inputs: Sequence[Path]) -> Mix | None:
    """Return the mix that `laoyao download` stored with `inputs`, which specifies their columns and filters."""
    for directory in filter(None, map(find_download_directory, inputs)):
        mix_path = directory / DOWNLOADED_MIX_FILE
        _, fields = read_versioned_record(mix_path, MIX_FORMAT_VERSION)
        return Mix.from_dict(fields, mix_path)
    return None
