"""List and download the files of a dataset on Hugging Face or ModelScope, through the official clients."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import huggingface_hub
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import disable_progress_bars

from laoyao.errors import UserError
from laoyao.utils import dependencies

Hub = Literal["huggingface", "modelscope"]


@dataclass(frozen=True)
class RemoteFile:
    """A file in a dataset repository. `path` is relative to the repository's root."""

    hub: Hub
    repo: str
    revision: str | None
    path: str
    size_bytes: int

    def exists_in(self, directory: Path) -> bool:
        """Return whether `directory` has a copy of the file with the expected size."""
        local_path = directory / self.path
        return local_path.is_file() and local_path.stat().st_size == self.size_bytes

    def download_to(self, directory: Path | None) -> Path:
        """Download the file into `directory`, or into the client's cache if that is None, and return its path.

        Both clients rename a file to its final name only after it is complete.
        """
        with _translate_client_errors(f"{self.repo}/{self.path}"):
            if self.hub == "modelscope":
                return self._download_from_modelscope(directory)
            return self._download_from_huggingface(directory)

    def _download_from_modelscope(self, directory: Path | None) -> Path:
        from modelscope_hub import HubApi

        return HubApi().download_file(
            self.repo,
            "dataset",
            self.path,
            revision=self.revision,
            local_dir=directory,
            file_size=self.size_bytes,
            force=True,
        )

    def _download_from_huggingface(self, directory: Path | None) -> Path:
        local_path = huggingface_hub.hf_hub_download(
            self.repo,
            self.path,
            repo_type="dataset",
            revision=self.revision,
            local_dir=directory,
        )
        return Path(local_path)


@contextmanager
def _translate_client_errors(resource: str) -> Iterator[None]:
    """Hide the client's progress bars, and raise its errors as a one-line `UserError` that names `resource`."""
    disable_progress_bars()
    try:
        yield
    except Exception as error:  # the clients and their HTTP libraries have no common base class
        first_line = str(error).strip().partition("\n")[0]
        cause = re.sub(r"\?\S+", "", first_line)  # the query string of a signed URL is a secret
        raise UserError(f"{resource} could not be fetched ({type(error).__name__}: {cause})") from None


def _list_directory(hub: Hub, repo: str, revision: str | None, directory: str) -> list[tuple[str, int]]:
    """Return `(path, size_bytes)` for every file below `directory`. ModelScope lists the entire repository."""
    if hub == "modelscope":
        from modelscope_hub import HubApi

        files = HubApi().list_repo_files(repo, "dataset", revision=revision)
        return [(file.path, file.size) for file in files if file.type != "tree"]
    entries = huggingface_hub.list_repo_tree(
        repo, directory or None, recursive=True, revision=revision, repo_type="dataset"
    )
    return [(entry.path, entry.size) for entry in entries if isinstance(entry, RepoFile)]


def list_files(hub: Hub, repo: str, revision: str | None, patterns: Sequence[str]) -> list[RemoteFile]:
    """Return the files of `repo` that match the glob `patterns`, ordered by pattern and then by path."""
    if hub == "modelscope":
        dependencies.require_modules("modelscope_hub", extra="modelscope")
    files_by_path: dict[str, RemoteFile] = {}
    for pattern in patterns:
        literal_prefix = re.split(r"[*?\[]", pattern)[0]
        directory = literal_prefix.rpartition("/")[0]
        with _translate_client_errors(f"the file list of {repo}"):
            entries = _list_directory(hub, repo, revision, directory)
        matches = sorted((path, size_bytes) for path, size_bytes in entries if fnmatch.fnmatchcase(path, pattern))
        if not matches:
            raise UserError(f"{repo} has no file that matches '{pattern}'; correct the source's 'files'")
        for path, size_bytes in matches:
            if Path(path).is_absolute() or ".." in Path(path).parts:
                raise UserError(f"{repo} lists the path '{path}', which is outside the repository")
            files_by_path[path] = RemoteFile(hub, repo, revision, path, size_bytes)
    return list(files_by_path.values())
