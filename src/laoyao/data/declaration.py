"""Determine what a `laoyao tokenize` call declares: the directory's stored inputs and settings, with its own added."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laoyao.config import Mix
from laoyao.data.corpus import SUPPORTED_FORMATS, CorpusListing, list_corpus, resolve_input
from laoyao.data.data_record import DataRecord, InputFile, InputState, read_data_record, read_manifest_record
from laoyao.data.input_tracking import is_below, list_enclosing_paths, omit_newer_formats, track_inputs
from laoyao.data.manifest import CATEGORY_STATISTICS_FILE
from laoyao.data.tokenize_settings import ResolvedSettings, TokenizeOptions, resolve_settings
from laoyao.errors import UserError
from laoyao.utils.logging import logger


@dataclass(frozen=True)
class Declaration:
    """The state of a data directory before a call, and the state that the call requests."""

    manifest_version: int
    manifest_fields: dict[str, Any]
    """The existing manifest, which is empty if there is none."""
    stored_record: DataRecord | None
    record: DataRecord
    resolved: ResolvedSettings
    listing: CorpusListing


def read_declaration(inputs: Sequence[Path], data_directory: Path, options: TokenizeOptions) -> Declaration:
    """Read the data directory and list the inputs. Nothing is written."""
    manifest_version, manifest_fields = read_manifest_record(data_directory)
    stored = read_data_record(data_directory, manifest_version, manifest_fields)
    if stored is None and (data_directory / CATEGORY_STATISTICS_FILE).exists():
        raise UserError(f"{data_directory} has another tool's {CATEGORY_STATISTICS_FILE}; choose another --out")
    stored_files = stored.inputs if stored else ()
    stored_roots = stored.roots if stored else {}
    root_names = [str(resolve_input(path)) for path in inputs]
    listing = _list_inputs(inputs, data_directory, stored_files)
    if stored and not stored.settings.all_formats:
        omit_newer_formats(listing, {file.path for file in stored_files})
    _assign_declared_roots(listing, stored_roots)
    named_roots = set(root_names)
    files = track_inputs(stored_files, listing, named_roots, set(manifest_fields.get("ignored", ())), options.missing)
    if not listing.roots_by_path and not any(is_below(file.path, named_roots) for file in files):
        causes = [f"; {path} is {cause}" for path, cause in listing.errors.items()]
        raise UserError(f"found no files of {SUPPORTED_FORMATS} in {', '.join(map(str, inputs))}{''.join(causes)}")

    stored_sha256 = manifest_fields["tokenizer"]["sha256"] if manifest_fields else None
    resolved = resolve_settings(options, inputs, data_directory, stored.settings if stored else None, stored_sha256)
    known_paths = {file.first_path for file in stored_files}
    roots = _resolve_root_columns(stored_roots, root_names, [file for file in files if file.first_path in known_paths])
    if options.text_column:
        roots |= {root: options.text_column for root in [*roots, *root_names] if is_below(root, named_roots)}
    stored_mix = stored.settings.mix if stored else None
    updated_files = []
    for file in files:
        is_named = is_below(file.path, named_roots)
        if is_named and options.text_column:
            file = file.model_copy(update={"text_column": options.text_column})
        elif file.first_path not in known_paths:
            nearest_root = next(path for path in reversed(list_enclosing_paths(file.path)) if path in roots)
            file = file.model_copy(update={"text_column": roots[nearest_root]})
        file = _update_version_1_reading(file, stored_mix, resolved.settings.mix)
        updated_files.append(_update_version_1_settings(file, options, resolved, is_named=is_named))
    record = DataRecord(settings=resolved.settings, roots=roots, inputs=tuple(updated_files))
    if options.exclusive and stored:
        _validate_exclusive_use(data_directory, stored, record, named_roots)
    _warn_about_version_1(record)
    return Declaration(manifest_version, manifest_fields, stored, record, resolved, listing)


def _list_inputs(inputs: Sequence[Path], data_directory: Path, stored_files: Sequence[InputFile]) -> CorpusListing:
    """An input may be absent if it was tokenized earlier, because users delete their raw files."""
    absent_inputs = [path for path in inputs if not path.exists()]
    known_paths = (
        {path for file in stored_files for path in list_enclosing_paths(file.path)} if absent_inputs else set()
    )
    deleted_inputs = {path for path in absent_inputs if str(resolve_input(path)) in known_paths}
    return list_corpus([path for path in inputs if path not in deleted_inputs], data_directory)


def _assign_declared_roots(listing: CorpusListing, stored_roots: Container[str]) -> None:
    """A file inside an input of an earlier call gets its category from that input, however this call names it."""
    for path, root in listing.roots_by_path.items():
        declared_root = next((name for name in list_enclosing_paths(str(root))[:-1] if name in stored_roots), None)
        if declared_root:
            listing.roots_by_path[path] = Path(declared_root)


def _resolve_root_columns(
    stored_roots: Mapping[str, str | None], root_names: Sequence[str], known_files: Sequence[InputFile]
) -> dict[str, str | None]:
    """Add each input that no stored one contains. If it has known files that share a text column, it gets that."""
    columns_by_root: dict[str, set[str | None]] = {
        root: set() for root in root_names if not is_below(root, stored_roots)
    }
    for file in known_files if columns_by_root else ():
        for path in columns_by_root.keys() & list_enclosing_paths(file.path):
            columns_by_root[path].add(file.text_column)
    return {
        **stored_roots,
        **{root: columns.pop() if len(columns) == 1 else None for root, columns in columns_by_root.items()},
    }


def _update_version_1_reading(file: InputFile, stored_mix: Mix | None, mix: Mix | None) -> InputFile:
    """A file keeps the read options of format version 1 until its text column or its category's sources change."""
    if file.reading is None or file.root is None:
        return file
    categories = [
        candidate.categories.get(file.reading["category"]) if candidate else None for candidate in (stored_mix, mix)
    ]
    stored_sources, sources = (category.sources if category else None for category in categories)
    if stored_sources != sources or file.text_column not in (None, file.reading["text"]):
        return file.model_copy(update={"reading": None, "name": None})
    return file


def _update_version_1_settings(
    file: InputFile, options: TokenizeOptions, resolved: ResolvedSettings, *, is_named: bool
) -> InputFile:
    """A file keeps its own settings from format version 1 until a call gives it others."""
    if file.settings is None:
        return file
    settings = resolved.settings
    heldout_hash = settings.heldout.hash if settings.heldout else None
    has_new_heldout = options.heldout is not None and file.settings["heldout_hash"] != heldout_hash
    has_new_length = options.max_seq_len is not None and file.settings["max_seq_len"] != settings.max_seq_len
    has_new_tokenizer = file.settings["tokenizer_sha256"] != resolved.tokenizer.sha256
    if has_new_tokenizer or (is_named and (has_new_heldout or has_new_length or options.decontamination == "ngram")):
        return file.model_copy(update={"settings": None})
    return file


def _warn_about_version_1(record: DataRecord) -> None:
    heldout = record.settings.heldout
    expected_values = (heldout.hash if heldout else None, record.settings.max_seq_len)
    for file in record.inputs:
        if file.settings and (file.settings["heldout_hash"], file.settings["max_seq_len"]) != expected_values:
            logger.warning(
                f"{file.path} was tokenized with another --heldout or --max-seq-len than the other inputs; "
                "to change that, name it with those options"
            )


def _validate_exclusive_use(
    data_directory: Path, stored: DataRecord, record: DataRecord, roots: Container[str]
) -> None:
    used_paths = [*stored.roots, *(file.path for file in stored.inputs if file.state is not InputState.REMOVED)]
    other_path = next((path for path in used_paths if not is_below(path, roots)), None)
    if other_path:
        raise UserError(f"{data_directory} has another input, {other_path}; choose another data directory")
    old_settings = stored.settings.to_dict() | {"text_column": stored.roots}
    new_settings = record.settings.to_dict() | {"text_column": {root: record.roots[root] for root in stored.roots}}
    for name in ("tokenizer", "mix", "max_seq_len", "heldout", "deduplicate", "validation_split", "text_column"):
        if old_settings[name] != new_settings[name] and (name != "tokenizer" or old_settings[name]):
            raise UserError(f"{data_directory} has another value of '{name}'; choose another data directory")
