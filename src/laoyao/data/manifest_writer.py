"""Write the manifest that marks a data directory as complete, and the files that accompany it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from laoyao.data.data_record import PENDING_RECORD_FILE, DataRecord
from laoyao.data.encoded_shard import Partition, Role
from laoyao.data.manifest import CATEGORY_STATISTICS_FILE, FORMAT_VERSION, MANIFEST_FILE, create_default_mix
from laoyao.data.report_schema import TokenizationReport
from laoyao.data.shard_metadata import StoredSettings
from laoyao.data.tokenizer import Tokenizer
from laoyao.utils.files import serialize_record
from laoyao.utils.ownership import record_own_files, replace_files


def _list_shard_entries(partitions: Iterable[Partition], role: Role) -> dict[str, dict[str, object]]:
    shards = [partition[role] for partition in partitions if role in partition]
    return {
        shard["prefix"]: {key: value for key, value in shard.items() if key not in ("prefix", "index_xxh3")}
        for shard in shards
    }


def create_manifest_fields(
    record: DataRecord,
    stored_settings: StoredSettings,
    partitions: Sequence[Partition],
    report: TokenizationReport,
    *,
    is_complete: bool,
) -> dict[str, Any]:
    """Return the contents of manifest.json. `is_complete` is false if an input file could not be read."""
    shard_entries = _list_shard_entries(partitions, Role.TRAINING)
    category_tokens = {name: counts["tokens"] for name, counts in report["categories"].items() if counts["tokens"]}
    mix = record.settings.mix or create_default_mix(category_tokens)
    return {
        "tokenizer": {
            "sha256": stored_settings["tokenizer_sha256"],
            "vocab_size": stored_settings["vocab_size"],
            "end_token": stored_settings["end_token"],
        },
        "ok_prefixes": list(shard_entries),
        "mix": mix.model_dump(mode="json", exclude_defaults=True),
        "shards": shard_entries,
        "validation_shards": _list_shard_entries(partitions, Role.VALIDATION),
        "duplicate_shards": _list_shard_entries(partitions, Role.DUPLICATE),
        **report,
        "complete": is_complete,
        "settings": record.settings.to_dict(),
        "roots": record.roots,
        "inputs": [file.model_dump(mode="json", exclude_defaults=True) for file in record.inputs],
    }


def _serialize_statistics(manifest_fields: Mapping[str, Any]) -> bytes:
    statistics = {prefix: {entry["category"]: entry["tokens"]} for prefix, entry in manifest_fields["shards"].items()}
    return (json.dumps(statistics, indent=1, ensure_ascii=False) + "\n").encode()


def record_version_1_files(data_directory: Path, manifest_fields: Mapping[str, Any]) -> None:
    """Record the checksums of the files of format version 1, which had no ledger, if they match the manifest."""
    contents = {
        CATEGORY_STATISTICS_FILE: _serialize_statistics(manifest_fields),
        MANIFEST_FILE: serialize_record(manifest_fields, 1).encode(),
    }
    record_own_files(data_directory, contents)
    tokenizer = Tokenizer(data_directory / "tokenizer")
    if Tokenizer.exists_in(tokenizer.directory) and tokenizer.sha256 == manifest_fields["tokenizer"]["sha256"]:
        record_own_files(tokenizer.directory, tokenizer.read_files())


def write_manifest(data_directory: Path, manifest_fields: Mapping[str, Any], tokenizer: Tokenizer) -> None:
    """Write the tokenizer, the category statistics, and last the manifest. An edited manifest is quarantined."""
    tokenizer.copy_to(data_directory / "tokenizer")
    contents = {
        CATEGORY_STATISTICS_FILE: _serialize_statistics(manifest_fields),
        MANIFEST_FILE: serialize_record(manifest_fields, FORMAT_VERSION).encode(),
    }
    replace_files(data_directory, contents, quarantine=True)
    (data_directory / PENDING_RECORD_FILE).unlink(missing_ok=True)
