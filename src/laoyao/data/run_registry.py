"""The runs that train on a data directory. Each registers its shards there, so that `laoyao reclaim` keeps them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from laoyao.data.shard_metadata import METADATA_DIRECTORY
from laoyao.run.directory import RunDirectory
from laoyao.utils.files import read_record, write_record

RUNS_DIRECTORY = f"{METADATA_DIRECTORY}/runs"


def register_run(data_directory: Path, run: RunDirectory, shard_names: Iterable[str]) -> None:
    """Record that `run` uses `shard_names`, unless the data directory is read-only or belongs to another tool."""
    if (data_directory / METADATA_DIRECTORY).is_dir():
        path = data_directory / RUNS_DIRECTORY / f"{xxhash.xxh3_64_hexdigest(os.fsencode(run.path))}.json"
        with suppress(OSError, UnicodeError):
            write_record(path, {"run": str(run.path), "shards": sorted(shard_names)})


def list_registered_runs(data_directory: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield a description of each run that has not been deleted, and the names of its shards."""
    for path in sorted((data_directory / RUNS_DIRECTORY).glob("*.json")):
        registration = read_record(path)
        run = RunDirectory(Path(registration["run"]))
        if run.record_file.exists():
            yield str(run.path), registration["shards"]
        elif not run.path.parent.exists():  # it may be on another host, or on a disk that is not mounted
            yield f"{run.path}, which is not visible here (delete {path} to release it)", registration["shards"]
