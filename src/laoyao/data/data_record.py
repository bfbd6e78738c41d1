"""The inputs and settings that a data directory declares in its manifest, and their migration from format version 1."""

import enum
from pathlib import Path
from typing import Any

from pydantic import Field

from laoyao.config import Mix, Source
from laoyao.config.schema import Schema
from laoyao.data.decontamination import Method
from laoyao.data.manifest import FORMAT_VERSION, MANIFEST_FILE
from laoyao.data.shard_metadata import (
    METADATA_DIRECTORY,
    SplitMetadata,
    StoredInputFile,
    StoredReadOptions,
    StoredSettings,
    list_version_1_metadata,
)
from laoyao.errors import UserError
from laoyao.utils.files import read_versioned_record, write_record

# The record of a directory whose first `tokenize` call has not finished.
PENDING_RECORD_FILE = f"{METADATA_DIRECTORY}/pending.json"


class HeldoutSetting(Schema):
    """The held-out set that documents are checked against."""

    hash: str
    method: Method

    def get_copy_path(self, data_directory: Path) -> Path:
        """Return the path of the directory's own copy of the items. Format version 1 stored none."""
        return data_directory / METADATA_DIRECTORY / f"heldout-{self.hash}.jsonl"


class DataSettings(Schema):
    """The settings of all shards in a data directory. The defaults are those of a new directory."""

    tokenizer: str | None = None
    """The name or path that was given. The directory's copy is used instead, once it exists."""
    mix: Mix | None = None
    mix_from_download: bool = False
    max_seq_len: int | None = None
    heldout: HeldoutSetting | None = None
    deduplicate: bool = True
    validation_split: bool = True
    allow_removals: bool = False
    all_formats: bool = True
    """Whether a directory's files of every supported format are read, or only those of `VERSION_1_SUFFIXES`."""


class InputState(enum.StrEnum):
    """Whether an input file's shards are listed."""

    LISTED = "listed"
    KEPT = "kept"
    """The file was deleted to free disk space, and its shards stay listed."""
    REMOVED = "removed"


class InputFile(Schema):
    """One file of the corpus."""

    path: str
    root: str | None
    """The input through which the file was first found. Its category is derived from the path below that."""
    text_column: str | None = None
    real_path: str
    first_path: str
    """The path under which the file was first found, which orders the files of one call."""
    version: StoredInputFile
    """The file as it was when it was tokenized. A rename does not change it."""
    sample_hash: str | None = None
    """A hash of the file's start and end, by which a renamed or copied file is recognized."""
    state: InputState = InputState.LISTED
    calls: dict[int, int] = Field(default_factory=dict)
    """For each listed split, the number of the call that first listed it. An earlier call's documents take
    precedence over their duplicates."""
    reading: StoredReadOptions | None = None
    """How format version 1 read the file, which today's rules for categories and filters might not reproduce."""
    name: str | None = None
    """The file's name in its category, if `reading` is set."""
    settings: StoredSettings | None = None
    """The file's own settings, if format version 1 used several in one directory."""


class DataRecord(Schema):
    """What determines the contents of a data directory."""

    settings: DataSettings
    roots: dict[str, str | None] = Field(default_factory=dict)
    """Each input that a command has named, with the `--text-column` for its new files."""
    inputs: tuple[InputFile, ...] = ()


def read_manifest_record(data_directory: Path) -> tuple[int, dict[str, Any]]:
    """Return the format version and the fields of the directory's manifest, which are empty if there is none."""
    manifest_path = data_directory / MANIFEST_FILE
    if not manifest_path.exists():
        return FORMAT_VERSION, {}
    version, fields = read_versioned_record(manifest_path, FORMAT_VERSION)
    if not (data_directory / METADATA_DIRECTORY).exists() or "shards" not in fields:
        raise UserError(
            f"{data_directory} has a {MANIFEST_FILE} that `laoyao tokenize` did not write there; choose another --out"
        )
    return version, fields


def read_data_record(data_directory: Path, version: int, manifest_fields: dict[str, Any]) -> DataRecord | None:
    """Return the record in the manifest, or that of an unfinished call. Return None for a new directory."""
    if manifest_fields and version > 1:
        fields = {key: manifest_fields.get(key) for key in DataRecord.model_fields}
        return DataRecord.from_dict(fields, data_directory / MANIFEST_FILE)
    pending_path = data_directory / PENDING_RECORD_FILE
    if not manifest_fields and pending_path.exists():
        _, fields = read_versioned_record(pending_path, FORMAT_VERSION)
        return DataRecord.from_dict(fields, pending_path)
    return _migrate_version_1(data_directory, manifest_fields)


def write_pending_record(data_directory: Path, record: DataRecord) -> None:
    """Store the settings of a directory that has no manifest yet, so that an interruption does not lose them."""
    write_record(data_directory / PENDING_RECORD_FILE, record.to_dict(), FORMAT_VERSION)


def _infer_root(path: str, name: str) -> str | None:
    """Return the parent of the category's directory, or None if `path` is the target of a link with another name."""
    return str(Path(path.removesuffix(name)).parent) if path.endswith(f"/{name}") else None


def _infer_text_column(reading: StoredReadOptions, mix: Mix | None) -> str | None:
    """A template that is neither the default nor a source's came from `--text-column`."""
    category = mix.categories.get(reading["category"]) if mix else None
    sources = (Source(), *(category.sources if category else ()))
    return None if any(source.text == reading["text"] for source in sources) else reading["text"]


def _migrate_version_1(data_directory: Path, manifest_fields: dict[str, Any]) -> DataRecord | None:
    """Format version 1 recorded the inputs and the settings only in each split's metadata."""
    splits = list_version_1_metadata(data_directory)
    if not splits:
        if manifest_fields:
            raise UserError(f"{data_directory / METADATA_DIRECTORY} has no shard metadata; choose another --out")
        return None

    def is_listed(metadata: SplitMetadata) -> bool:
        return any(shard["prefix"] in manifest_fields.get("shards", ()) for shard in metadata["shards"])

    # Splits beyond a token budget may be left over from earlier settings, so the listed ones take precedence.
    splits.sort(key=lambda split: not is_listed(split[1]))
    relevant_settings = [metadata["settings"] for _, metadata in splits if is_listed(metadata) or not manifest_fields]
    stored_settings = max(relevant_settings, key=lambda settings: settings["heldout_hash"] is not None)
    has_mixed_settings = any(settings != stored_settings for settings in relevant_settings)
    mix = (
        Mix.from_dict(manifest_fields["mix"], data_directory / MANIFEST_FILE)
        if manifest_fields.get("mix_given")
        else None
    )
    inputs: dict[str, InputFile] = {}
    for split_index, metadata in splits:
        path = metadata["input"]["path"]
        if path not in inputs:
            inputs[path] = InputFile(
                path=path,
                root=_infer_root(path, metadata["name"]),
                text_column=_infer_text_column(metadata["reading"], mix),
                real_path=path,
                first_path=path,
                version=metadata["input"],
                reading=metadata["reading"],
                name=metadata["name"],
                settings=metadata["settings"] if has_mixed_settings and is_listed(metadata) else None,
            )
        if is_listed(metadata):
            inputs[path].calls[split_index] = 0

    heldout_hash = stored_settings["heldout_hash"]
    settings = DataSettings(
        mix=mix,
        max_seq_len=stored_settings["max_seq_len"],
        heldout=HeldoutSetting(hash=heldout_hash, method="exact") if heldout_hash else None,
        deduplicate=False,
        validation_split=False,
        all_formats=False,
    )
    return DataRecord(settings=settings, inputs=tuple(inputs.values()))
