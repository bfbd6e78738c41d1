"""`laoyao download`: select and download as many files of each category as its token budget requires."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict

from laoyao.config import Mix, Source
from laoyao.data.budget import Candidate, select_within_budgets
from laoyao.data.corpus import DOWNLOADED_MIX_FILE, MIX_FORMAT_VERSION, SUPPORTED_FORMATS, has_supported_suffix
from laoyao.data.heldout import interleave_categories
from laoyao.data.hubs import Hub, RemoteFile, list_files
from laoyao.data.measured_yield import read_measured_yield
from laoyao.errors import UserError
from laoyao.utils.files import serialize_record
from laoyao.utils.formatting import format_bytes, format_count
from laoyao.utils.ownership import quarantine_file, replace_files
from laoyao.utils.progress import ProgressBar


@dataclass(frozen=True)
class PlannedDownload:
    """A remote file, with the category and source of the mix that it belongs to."""

    category: str
    source: Source
    source_index: int
    file: RemoteFile
    estimated_tokens: int

    @property
    def source_key(self) -> tuple[str, int]:
        return self.category, self.source_index

    @property
    def local_name(self) -> str:
        """The file's path relative to the output directory."""
        return str(self.get_directory(Path()) / self.file.path)

    def get_directory(self, output_directory: Path) -> Path:
        """Return the directory below `output_directory` that mirrors the file's repository."""
        return output_directory / self.category / self.source.directory_name


class SourceSummary(TypedDict):
    """The planned downloads of one category from one repository, as `laoyao download --json` prints them."""

    category: str
    repo: str
    licence: str
    files: list[str]
    bytes: int
    tokens: int


def plan_downloads(mix: Mix, hub: Hub, output_directory: Path) -> list[PlannedDownload]:
    """Select files until each category's estimated tokens reach its budget, with the yield measured so far."""
    downloads = _list_candidates(mix, hub)
    if not downloads:
        raise UserError("no source of the mix has a 'repo'; set it for each source to download")
    downloads = _apply_measured_yield(downloads, read_measured_yield(output_directory))
    candidates = [Candidate(item.category, item.source_index, item.estimated_tokens) for item in downloads]
    selected_indices = select_within_budgets(candidates, mix, {download.category for download in downloads})
    return [downloads[index] for index in selected_indices]


def _apply_measured_yield(
    downloads: Sequence[PlannedDownload], file_tokens: Mapping[str, int]
) -> list[PlannedDownload]:
    """Give each measured file its token count, and each other file the mean yield of its source's measured files."""
    measured_tokens = Counter[tuple[str, int]]()
    measured_bytes = Counter[tuple[str, int]]()
    for download in downloads:
        if download.local_name in file_tokens:
            measured_tokens[download.source_key] += file_tokens[download.local_name]
            measured_bytes[download.source_key] += download.file.size_bytes

    def estimate_tokens(download: PlannedDownload) -> int:
        if download.local_name in file_tokens:
            return file_tokens[download.local_name]
        if not measured_tokens[download.source_key]:  # a yield of 0 would select the entire repository
            return download.estimated_tokens
        return download.file.size_bytes * measured_tokens[download.source_key] // measured_bytes[download.source_key]

    return [replace(download, estimated_tokens=estimate_tokens(download)) for download in downloads]


def _list_candidates(mix: Mix, hub: Hub) -> list[PlannedDownload]:
    candidates = []
    for category_name, category in mix.categories.items():
        for source_index, source in enumerate(category.sources):
            for file in _list_supported_files(source, hub) if source.repo else ():
                token_count = round(file.size_bytes / source.bytes_per_token)
                candidates.append(PlannedDownload(category_name, source, source_index, file, token_count))
    return candidates


def _list_supported_files(source: Source, hub: Hub) -> list[RemoteFile]:
    repo = source.repo
    if hub == "modelscope" and source.modelscope:
        repo = source.modelscope
    files = [file for file in list_files(hub, repo, source.revision, source.files) if has_supported_suffix(file.path)]
    if not files:
        raise UserError(
            f"files={list(source.files)} matches no file of a supported format in {repo}; "
            f"select files of {SUPPORTED_FORMATS}"
        )
    return files


def summarize_sources(downloads: Sequence[PlannedDownload]) -> list[SourceSummary]:
    """Group `downloads` by category and repository, and total their bytes and estimated tokens."""
    summaries: dict[tuple[str, str], SourceSummary] = {}
    for download in downloads:
        key = (download.category, download.file.repo)
        if key not in summaries:
            summaries[key] = SourceSummary(
                category=download.category,
                repo=download.file.repo,
                licence=download.source.licence,
                files=[],
                bytes=0,
                tokens=0,
            )
        summary = summaries[key]
        summary["files"].append(download.file.path)
        summary["bytes"] += download.file.size_bytes
        summary["tokens"] += download.estimated_tokens
    return list(summaries.values())


def download_files(
    downloads: Sequence[PlannedDownload], mix: Mix, output_directory: Path, worker_count: int
) -> list[str]:
    """Download the files that `output_directory` lacks, and return an error message for each failed file."""
    mix_contents = {DOWNLOADED_MIX_FILE: serialize_record(mix.model_dump(mode="json"), MIX_FORMAT_VERSION).encode()}
    replace_files(output_directory, mix_contents, quarantine=True)
    # Round-robin order lets tokenization start on a partial download that has every category.
    interleaved = interleave_categories((download.category, download) for download in downloads)
    missing_downloads = [
        download for _, download in interleaved if not download.file.exists_in(download.get_directory(output_directory))
    ]
    total_bytes = sum(download.file.size_bytes for download in missing_downloads)
    _check_free_space(output_directory, total_bytes)
    for download in missing_downloads:
        if (output_directory / download.local_name).exists():  # it has another size than the repository's file
            quarantine_file(output_directory / download.local_name)

    errors = []
    completed_bytes = 0
    executor = ThreadPoolExecutor(worker_count)
    try:
        files_by_future = {
            executor.submit(download.file.download_to, download.get_directory(output_directory)): download.file
            for download in missing_downloads
        }
        with ProgressBar("download", total_bytes) as progress:
            for completed_count, future in enumerate(as_completed(files_by_future), 1):
                error = future.exception()
                if error is not None:
                    errors.append(str(error))
                completed_bytes += files_by_future[future].size_bytes
                progress.update(
                    completed_bytes,
                    f"{completed_count:,} of {len(missing_downloads):,} files, "
                    f"{format_count(completed_bytes)} of {format_count(total_bytes)} bytes",
                )
    finally:
        executor.shutdown(wait=False, cancel_futures=True)  # an interrupt must not wait for the queued downloads
    return errors


def _check_free_space(output_directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(output_directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"the files need {format_bytes(required_bytes)}, and {output_directory} has "
            f"{format_bytes(free_bytes)} free; lower --tokens or choose another --out"
        )
