"""`laoyao reclaim`: delete the shards that neither the manifest nor any known run uses."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypedDict

from laoyao.data.data_record import read_manifest_record
from laoyao.data.encoded_shard import EncodedShard, read_partition_file
from laoyao.data.indexed import SHARD_FILE_SUFFIXES
from laoyao.data.leases import delete_work_files
from laoyao.data.manifest import MANIFEST_FILE
from laoyao.data.mixture import collect_shard_tokens
from laoyao.data.run_registry import list_registered_runs
from laoyao.data.shard_metadata import ShardMetadata, list_metadata_paths, read_metadata_file
from laoyao.data.shard_writer import open_valid_shard
from laoyao.data.split_encoder import list_encoded_shards
from laoyao.data.worker_status import list_active_workers
from laoyao.errors import UserError, require_path
from laoyao.run.directory import RunDirectory
from laoyao.utils.ownership import is_replaceable


class ReclaimReport(TypedDict):
    """The output of `laoyao reclaim --json`."""

    shards: list[str]
    """The prefixes that were deleted, or that would be."""
    bytes: int
    kept: dict[str, str]
    """The reason that each other unlisted shard stays, by prefix."""


def reclaim_shards(
    data_directory: Path, run_paths: Sequence[Path], *, dry_run: bool, include_version_1: bool
) -> ReclaimReport:
    """Delete the unlisted shards, except those of the registered runs and of the runs at `run_paths`.

    The runs on shards of format version 1 may never have registered, so those need `include_version_1`.
    """
    data_directory = require_path(data_directory, "the data directory").resolve()
    _, manifest_fields = read_manifest_record(data_directory)
    if not manifest_fields:
        raise UserError(f"{data_directory} has no {MANIFEST_FILE}; finish `laoyao tokenize` first")
    if list_active_workers(data_directory):
        raise UserError(f"`laoyao tokenize` is writing to {data_directory}; wait until it has ended")
    runs = list(list_registered_runs(data_directory))
    runs += [(str(path), list(collect_shard_tokens(RunDirectory(path).read_record().phases))) for path in run_paths]
    listed_prefixes = {
        prefix for key in ("shards", "validation_shards", "duplicate_shards") for prefix in manifest_fields.get(key, ())
    }
    plan = _DeletionPlan(
        data_directory, listed_prefixes, {name: run for run, names in runs for name in names}, include_version_1
    )
    input_versions = [file["version"] for file in manifest_fields.get("inputs", ()) if file.get("calls")]
    plan.add_unlisted_files({tuple(version.values()) for version in input_versions})
    if not dry_run:
        for path in plan.paths:
            path.unlink(missing_ok=True)
        delete_work_files(data_directory, None)
    return plan.report


class _DeletionPlan:
    """The files to delete, with each metadata file after the shards that it describes."""

    def __init__(
        self,
        data_directory: Path,
        listed_prefixes: Collection[str],
        runs_by_prefix: dict[str, str],
        include_version_1: bool,
    ) -> None:
        self._include_version_1 = include_version_1
        self._data_directory = data_directory
        self._listed_prefixes = listed_prefixes
        self._runs_by_prefix = runs_by_prefix
        self._is_deleted_by_prefix: dict[str, bool] = {}
        self.paths: list[Path] = []
        self.report = ReclaimReport(shards=[], bytes=0, kept={})

    def add_unlisted_files(self, input_versions: Collection[tuple[object, ...]]) -> None:
        """Plan the deletions. `input_versions` has the path, size and time of each input that the manifest lists."""
        splits = {}
        required_keys = set()
        for path in list_metadata_paths(self._data_directory):
            metadata = read_metadata_file(path)
            if metadata is None:
                continue
            splits[path] = list_encoded_shards(self._data_directory, metadata)
            unlisted_keys = {shard.key for shard in splits[path] if not self._is_listed(shard)}
            # A split counts as tokenized only with all its categories, including one that is beyond its budget.
            if len(unlisted_keys) < len(splits[path]) and tuple(metadata["input"].values()) in input_versions:
                required_keys |= unlisted_keys
        for path, shards in splits.items():
            are_deleted = [shard.key not in required_keys and self._add_encoded_shard(shard) for shard in shards]
            if shards and all(are_deleted):
                self.paths.append(path)

    def _is_listed(self, shard: EncodedShard) -> bool:
        is_partition_listed = any(map(self._is_partition_listed, shard.directory.glob("*.json")))
        return is_partition_listed or shard.metadata["prefix"] in self._listed_prefixes

    def _is_partition_listed(self, path: Path) -> bool:
        return all(shard["prefix"] in self._listed_prefixes for shard in read_partition_file(path).values())

    def _add_encoded_shard(self, shard: EncodedShard) -> bool:
        """Plan the deletion of the shard's unused files, and return whether none would remain."""
        staged_prefix = str(shard.staged_prefix.relative_to(self._data_directory))
        are_deleted = [self._add_shard(prefix, shard.metadata) for prefix in (staged_prefix, shard.metadata["prefix"])]
        for path in sorted(shard.directory.glob("*.json")):
            parts_are_deleted = [self._add_shard(part["prefix"], part) for part in read_partition_file(path).values()]
            are_deleted += parts_are_deleted
            # A partition's file stays while it is the only record of a shard that is kept for a run.
            if all(parts_are_deleted):
                self.paths += [path.with_suffix(".npy"), path]
        if all(are_deleted):
            self.paths.append(shard.table_path)
        return all(are_deleted)

    def _add_shard(self, prefix: str, metadata: ShardMetadata) -> bool:
        """Plan the deletion of one .bin/.idx pair if it is unused and unchanged, and return whether it will be gone."""
        if prefix not in self._is_deleted_by_prefix:
            self._is_deleted_by_prefix[prefix] = self._decide_deletion(prefix, metadata)
        return self._is_deleted_by_prefix[prefix]

    def _decide_deletion(self, prefix: str, metadata: ShardMetadata) -> bool:
        paths = [self._data_directory / (prefix + suffix) for suffix in SHARD_FILE_SUFFIXES]
        existing_paths = [path for path in paths if path.exists()]
        if prefix in self._listed_prefixes:
            return False
        if not existing_paths:
            return True
        if prefix in self._runs_by_prefix:
            self.report["kept"][prefix] = f"it is used by {self._runs_by_prefix[prefix]}"
            return False
        if "index_xxh3" not in metadata and not self._include_version_1:
            self.report["kept"][prefix] = "a run of release 0.1.0 may use it; --include-version-1 deletes it"
            return False
        if not self._is_unchanged(prefix, metadata):
            self.report["kept"][prefix] = "it has changed since it was written"
            return False
        self.report["shards"].append(prefix)
        self.report["bytes"] += sum(path.stat().st_size for path in existing_paths)
        self.paths += existing_paths
        return True

    def _is_unchanged(self, prefix: str, metadata: ShardMetadata) -> bool:
        if "index_xxh3" in metadata:
            is_index_unchanged = is_replaceable(self._data_directory / f"{prefix}.idx", [metadata["index_xxh3"]])
        else:  # format version 1
            shard = open_valid_shard(self._data_directory / prefix, metadata["tokens"])
            is_index_unchanged = shard is not None and shard.has_consistent_index()
        return is_index_unchanged and is_replaceable(self._data_directory / f"{prefix}.bin", [metadata["xxh3"]])
