"""Select a submission's corpus and data directories, which it shares only with submissions that would make the same."""

from pathlib import Path
from typing import Literal

from laoyao.config import Mix
from laoyao.data.heldout import compute_heldout_hash, find_default_heldout, read_items
from laoyao.launch.submission import Storage, Submission
from laoyao.run.directory import RunDirectory
from laoyao.utils.files import compute_fingerprint

KEY_CHARACTERS = 10


def _describe_sources(mix: Mix | None) -> dict[str, object]:
    """Return what determines the files of a download, except for their number."""
    categories = mix.categories if mix else {}
    return {
        name: [[source.repo, source.revision, source.files] for source in category.sources]
        for name, category in categories.items()
    }


def _describe_data(submission: Submission) -> dict[str, object]:
    """Return the settings of `submission` that determine its shards."""
    return {
        "corpus": submission.corpus,
        "data": submission.data,
        "mix": submission.mix.model_dump(mode="json", exclude_defaults=True) if submission.mix else None,
        "text_column": submission.text_column,
        "tokenizer": submission.tokenizer,
        "heldout": submission.heldout,
    }


def _create_name(prefix: str, fields: dict[str, object]) -> str:
    return f"{prefix}-{compute_fingerprint(fields)[:KEY_CHARACTERS]}"


def select_storage(run: RunDirectory, submission: Submission, stored_submission: Submission | None) -> Storage:
    """Return the stored storage if the data settings are unchanged, and otherwise directories named by their hash.

    A run that has a checkpoint needs its shards, so its new data directory extends the previous one.
    """
    if not submission.needs_tokenization:
        return Storage()
    if stored_submission and _describe_data(stored_submission) == _describe_data(submission):
        return stored_submission.storage

    sources = _describe_sources(submission.mix)
    corpus_name = _create_name("corpus", sources)
    if stored_submission and _describe_sources(stored_submission.mix) == sources:
        corpus_name = stored_submission.storage.corpus_name

    previous_directory = _find_trained_directory(run, stored_submission)
    keeps_directory = previous_directory is not None and previous_directory == submission.data
    extends = None if keeps_directory else previous_directory

    default_heldout: Path | Literal[False] | None = None
    if submission.heldout is None and previous_directory is None:
        default_path = find_default_heldout()
        default_heldout = default_path.resolve() if default_path else False
    heldout_path = submission.heldout or default_heldout
    heldout_hash = compute_heldout_hash(read_items(heldout_path)) if heldout_path else None
    fields = _describe_data(submission) | {"heldout": heldout_hash, "extends": extends}
    return Storage(
        corpus_name=corpus_name,
        data_name=_create_name("data", fields),
        extends=extends,
        default_heldout=default_heldout,
        is_exclusive=submission.data is not None and previous_directory is None,
    )


def _find_trained_directory(run: RunDirectory, stored_submission: Submission | None) -> Path | None:
    """Return the data directory that the run last trained on, or None if the run has no checkpoint."""
    if not run.saved_marker.exists():
        return None
    recorded_directory = run.read_record().data
    if recorded_directory is None or stored_submission is None:
        return recorded_directory
    # A job on another file system records its own path, so only the names are comparable.
    if recorded_directory.name == stored_submission.data_directory.name:
        return stored_submission.data_directory
    return stored_submission.storage.extends or stored_submission.data_directory
