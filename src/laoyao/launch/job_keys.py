"""Job keys, which determine whether a finished job must run again.

Users' runs store these hashes. Changing any hashed text, including a dictionary key or its order, reruns their jobs.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import xxhash

from laoyao.data.corpus import MEASURED_YIELD_FILE
from laoyao.launch.job import ClusterJob, JobGroups
from laoyao.launch.submission import FORMAT_VERSION, MIX_FILE, RECIPE_FILE, Submission
from laoyao.run.directory import RunDirectory
from laoyao.utils.files import compute_fingerprint, read_versioned_record

FileStats = list[tuple[str, int, int]]
"""The path, size in bytes and modification time in nanoseconds of each file of an input."""
JobBuilder = Callable[[Submission], JobGroups]
JobHasher = Callable[[ClusterJob, list[str | FileStats], list[str]], str]


def assign_keys(
    run: RunDirectory, submission: Submission, stored_submission: Submission | None, build_jobs: JobBuilder
) -> tuple[Submission, JobGroups]:
    """Return `submission` and its jobs, with keys. A job that is unchanged since `stored_submission` keeps its key."""
    if stored_submission:
        stored_submission = _migrate_version_1(run, stored_submission, build_jobs)
    digests = _compute_digests(submission, stored_submission)
    job_groups = build_jobs(submission)
    fingerprints = _hash_jobs(run, job_groups, digests, _hash_job)
    keys = dict(fingerprints)
    for name, fingerprint in fingerprints.items():
        if stored_submission and stored_submission.fingerprints.get(name) == fingerprint:
            keys[name] = stored_submission.job_keys[name]
    keyed_submission = submission.model_copy(
        update={"job_keys": keys, "fingerprints": fingerprints, "digests": digests}
    )
    keyed_groups = [[replace(job, key=keys[job.name]) for job in jobs] for jobs in job_groups]
    return keyed_submission, keyed_groups


def _compute_digests(submission: Submission, stored_submission: Submission | None) -> dict[str, str]:
    """Hash the recipe and the mix, by file name. An unchanged config keeps its stored digest."""
    configs = {RECIPE_FILE: submission.recipe, MIX_FILE: submission.mix}
    stored_configs = {}
    if stored_submission:
        stored_configs = {RECIPE_FILE: stored_submission.recipe, MIX_FILE: stored_submission.mix}
    digests = {}
    for file_name, config in configs.items():
        if config is None:
            continue
        if stored_submission and config == stored_configs[file_name]:
            digests[file_name] = stored_submission.digests[file_name]
        else:
            digests[file_name] = compute_fingerprint(config.model_dump(mode="json"))
    return digests


def _list_file_stats(path: Path) -> FileStats:
    """Tokenization writes the measured yield into a downloaded corpus, which must not count as a change."""
    files = sorted(file for file in [path, *path.rglob("*")] if file.is_file() and file.name != MEASURED_YIELD_FILE)
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _hash_jobs(
    run: RunDirectory, job_groups: JobGroups, config_identities: Mapping[str, str], hash_job: JobHasher
) -> dict[str, str]:
    """Hash each job with its inputs and the hashes of the previous group.

    Every submission rewrites the recipe and mix files, so they are identified by `config_identities`, a text for each
    file name, instead of by their file stats.
    """
    identities_by_path = {run.jobs / file_name: identity for file_name, identity in config_identities.items()}
    hashes: dict[str, str] = {}
    previous_hashes: list[str] = []
    for jobs in job_groups:
        for job in jobs:
            inputs = [identities_by_path.get(path) or _list_file_stats(path) for path in job.input_paths]
            hashes[job.name] = hash_job(job, inputs, previous_hashes)
        previous_hashes = [hashes[job.name] for job in jobs]
    return hashes


def _hash_job(job: ClusterJob, inputs: list[str | FileStats], previous_hashes: list[str]) -> str:
    return compute_fingerprint({"arguments": job.arguments, "inputs": inputs, "previous": previous_hashes})


def _migrate_version_1(run: RunDirectory, stored_submission: Submission, build_jobs: JobBuilder) -> Submission:
    """Give a fingerprint to each job whose key still matches its inputs. Format version 1 stored only keys."""
    version, record = read_versioned_record(Submission.get_path(run), FORMAT_VERSION)
    if version != 1:
        return stored_submission
    job_groups = build_jobs(stored_submission)
    config_texts = {
        RECIPE_FILE: _format_version_1(record["recipe"], "recipe"),
        MIX_FILE: _format_version_1(record["mix"], "mix"),
    }
    current_keys = _hash_jobs(run, job_groups, config_texts, _hash_job_version_1)
    digests = _compute_digests(stored_submission, None)
    fingerprints = _hash_jobs(run, job_groups, digests, _hash_job)
    unchanged_fingerprints = {
        name: fingerprint
        for name, fingerprint in fingerprints.items()
        if current_keys[name] == stored_submission.job_keys.get(name)
    }
    return stored_submission.model_copy(update={"fingerprints": unchanged_fingerprints, "digests": digests})


def _hash_job_version_1(job: ClusterJob, inputs: list[str | FileStats], previous_hashes: list[str]) -> str:
    text = f"({job.arguments}, [{', '.join(map(str, inputs))}], {previous_hashes})"
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))


def _format_version_1(value: object, field: str) -> str:
    """Rebuild the `repr` that version 1 hashed from the stored JSON of `field`, without using the current classes."""
    if isinstance(value, list):
        elements = [_format_version_1(element, field) for element in value]
        return f"({elements[0]},)" if len(elements) == 1 else f"({', '.join(elements)})"
    if not isinstance(value, dict):
        return repr(value)
    if field in ("categories", "at_least", "one_of"):
        entries = [f"{key!r}: {_format_version_1(entry, 'category')}" for key, entry in value.items()]
        return "{" + ", ".join(entries) + "}"
    type_name = "Source" if field == "sources" else field.capitalize()
    arguments = [f"{name}={_format_version_1(entry, name)}" for name, entry in value.items()]
    return f"{type_name}({', '.join(arguments)})"
