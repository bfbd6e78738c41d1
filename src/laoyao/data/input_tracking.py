"""Compare the files that a `laoyao tokenize` call finds with those that its data directory has recorded."""

import itertools
import os
from collections.abc import Collection, Container, Iterable, Sequence, Set
from pathlib import Path

import xxhash

from laoyao.data.corpus import CorpusListing
from laoyao.data.data_record import InputFile, InputState
from laoyao.data.shard_metadata import StoredInputFile
from laoyao.data.tokenize_settings import MissingPolicy
from laoyao.utils.logging import logger

SAMPLE_BYTES = 2**16
# The formats that a directory of format version 1 reads from an input directory.
VERSION_1_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".jsonl.zst", ".json.gz", ".json.zst", ".ndjson")


def omit_newer_formats(listing: CorpusListing, recorded_paths: Collection[str]) -> None:
    """Move the files that format version 1 did not read to the ignored ones, unless a call has named them."""
    for path, root in list(listing.roots_by_path.items()):
        if path != root and str(path) not in recorded_paths and not path.name.lower().endswith(VERSION_1_SUFFIXES):
            del listing.roots_by_path[path]
            listing.ignored[str(path)] = "this data directory predates the format; name the file to add it"


def read_file_version(path: Path | str) -> StoredInputFile:
    """Return the real path, the size and the modification time of a file."""
    status = Path(path).stat()
    return {"path": os.path.realpath(path), "size": status.st_size, "mtime_ns": status.st_mtime_ns}


def _compute_sample_hash(path: str) -> str | None:
    try:
        with Path(path).open("rb") as file:
            head = file.read(SAMPLE_BYTES)
            file.seek(max(0, file.seek(0, os.SEEK_END) - SAMPLE_BYTES))
            return xxhash.xxh3_64_hexdigest(head + file.read())
    except OSError:  # reading the file's rows will report the error
        return None


def list_enclosing_paths(path: str) -> list[str]:
    """Return the directories that contain the absolute `path`, outermost first, and then `path` itself."""
    return ["/", *itertools.accumulate(f"/{part}" for part in path.split("/")[1:])]


def is_below(path: str, directories: Container[str]) -> bool:
    """Return whether `path` is one of `directories`, or is inside one."""
    return any(enclosing_path in directories for enclosing_path in list_enclosing_paths(path))


def _refresh_file(recorded: InputFile | None, path: str, root: str | None, version: StoredInputFile) -> InputFile:
    """Return the record of a file that exists. A file that has changed keeps only its precedence."""
    if recorded and recorded.root and recorded.path == path:  # naming a subdirectory must not change a category
        root = recorded.root
    location = {"path": path, "root": root, "real_path": version["path"], "state": InputState.LISTED}
    if recorded and (recorded.version["size"], recorded.version["mtime_ns"]) == (version["size"], version["mtime_ns"]):
        sample_hash = recorded.sample_hash or _compute_sample_hash(path)
        return recorded.model_copy(update=location | {"sample_hash": sample_hash})
    updates = location | {"version": version, "sample_hash": _compute_sample_hash(path)}
    if recorded is None:
        return InputFile.model_validate(updates | {"first_path": path})
    return recorded.model_copy(update=updates | {"settings": None})


def track_inputs(
    recorded_files: Sequence[InputFile],
    listing: CorpusListing,
    roots: Set[str],
    metadata_paths: Set[str],
    policy: MissingPolicy | None,
) -> tuple[InputFile, ...]:
    """Return the records of all input files, after a call that named `roots` and found `listing` in them.

    `metadata_paths` are the recorded files that have no text. A directory with only those counts as emptied.
    """
    unmatched = {file.real_path: file for file in recorded_files}
    real_paths = {file.path: file.real_path for file in recorded_files}
    files: dict[str, InputFile] = {}  # by real path, so that a file with several links counts once
    new_files = []
    existing_paths = []
    for path, root in listing.roots_by_path.items():
        version = read_file_version(path)
        if version["path"] in files:
            listing.ignored[str(path)] = f"the same file as {files[version['path']].path}"
            continue
        recorded = unmatched.pop(version["path"], None) or unmatched.pop(real_paths.get(str(path), ""), None)
        files[version["path"]] = _refresh_file(recorded, str(path), str(root), version)
        if recorded:
            existing_paths.append(str(path))
        else:
            new_files.append(files[version["path"]])

    missing_files = []
    for recorded in unmatched.values():
        if os.path.isfile(recorded.path):  # noqa: PTH113  (Path.is_file raises on 3.12)
            version = read_file_version(recorded.path)
            files.setdefault(version["path"], _refresh_file(recorded, recorded.path, recorded.root, version))
            existing_paths.append(recorded.path)
        else:
            missing_files.append(recorded)

    for recorded, file in _match_renamed_files(missing_files, new_files):
        files[file.real_path] = _inherit_record(recorded, file)
        existing_paths.append(file.path)
        del unmatched[recorded.real_path]
    remaining_paths = set(existing_paths) - metadata_paths
    emptied_roots = roots - {directory for path in remaining_paths for directory in list_enclosing_paths(path)}
    missing_files = [file for file in missing_files if file.real_path in unmatched and file.calls]
    states = [_decide_state(file, roots, emptied_roots, listing, policy) for file in missing_files]
    _log_state_changes(missing_files, states)
    missing_files = [
        file.model_copy(update={"state": state}) for file, state in zip(missing_files, states, strict=True)
    ]
    return tuple(sorted([*files.values(), *missing_files], key=lambda file: (file.first_path, file.path)))


def _match_renamed_files(
    missing_files: Sequence[InputFile], new_files: Sequence[InputFile]
) -> Iterable[tuple[InputFile, InputFile]]:
    """Yield each missing file with the new file that has its contents. Format version 1 stored no sample hash."""
    candidates: dict[tuple[int, str | int], list[InputFile]] = {}
    for file in reversed(missing_files):
        candidates.setdefault((file.version["size"], file.sample_hash or file.version["mtime_ns"]), []).append(file)
    for file in new_files:
        size = file.version["size"]
        matches = candidates.get((size, file.sample_hash or "")) or candidates.get((size, file.version["mtime_ns"]))
        if matches:
            yield matches.pop(), file


def _inherit_record(recorded: InputFile, file: InputFile) -> InputFile:
    """A sample does not prove that two files are equal, so the shards are reused only if the time is equal too."""
    is_same_file = (recorded.sample_hash, recorded.version["mtime_ns"]) == (file.sample_hash, file.version["mtime_ns"])
    version = recorded.version if is_same_file else file.version
    inherited_fields = {name: getattr(recorded, name) for name in ("first_path", "text_column", "calls")}
    return file.model_copy(update=inherited_fields | {"version": version})


def _decide_state(
    file: InputFile,
    roots: Collection[str],
    emptied_roots: Collection[str],
    listing: CorpusListing,
    policy: MissingPolicy | None,
) -> InputState:
    if policy:
        return InputState.KEPT if policy == "keep" else InputState.REMOVED
    is_unreachable = is_below(file.path, listing.errors)  # such as behind a link to an unmounted disk
    if file.state is not InputState.LISTED or is_unreachable or not is_below(file.path, roots):
        return file.state
    return InputState.KEPT if is_below(file.path, emptied_roots) else InputState.REMOVED


def _log_state_changes(missing_files: Sequence[InputFile], states: Sequence[InputState]) -> None:
    changes = [(file, state) for file, state in zip(missing_files, states, strict=True) if state is not file.state]
    for file, state in changes:
        if state is InputState.REMOVED:
            logger.warning(f"{file.path} no longer exists, so its shards are unlisted; --missing keep lists them again")
    kept_count = sum(state is InputState.KEPT for _, state in changes)
    if kept_count:
        logger.info(f"The shards of {kept_count:,} deleted input files stay listed; --missing unlist removes them")
