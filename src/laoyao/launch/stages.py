"""The jobs of each pipeline stage: download, tokenize, train, export and eval.

A job's arguments and input paths are hashed into its key, so changing them or their order reruns finished jobs.
"""

from pathlib import Path

from laoyao.data.manifest import MANIFEST_FILE
from laoyao.launch.job import Arguments, ClusterJob, JobGroups
from laoyao.launch.submission import MIX_FILE, RECIPE_FILE, Storage, Submission
from laoyao.run.directory import RunDirectory


def build_job_groups(run: RunDirectory, submission: Submission, *, supports_file_locks: bool) -> JobGroups:
    """Return the jobs of every stage that `submission` has, in pipeline order and without keys."""
    builder = _JobBuilder(run, submission)
    job_groups = []
    if submission.mix and not submission.corpus:
        job_groups.append([builder.build_download_job()])
    if submission.needs_tokenization:
        job_groups += builder.build_tokenize_groups(supports_file_locks)
    job_groups.append([builder.build_train_job()])
    job_groups.append([builder.build_export_job()])
    if submission.heldout:
        job_groups.append([builder.build_eval_job(submission.heldout)])
    return job_groups


def _format_option(flag: str, value: str | Path | None) -> Arguments:
    """Return `(flag, value)`, or no arguments if `value` is empty."""
    return (flag, value) if value else ()


def _format_storage_options(storage: Storage) -> Arguments:
    arguments = _format_option("--heldout", storage.default_heldout or None)
    if storage.default_heldout is False:  # the job's working directory must not decide
        arguments += ("--no-heldout",)
    if storage.is_exclusive:
        arguments += ("--exclusive",)
    return arguments + _format_option("--extend-from", storage.extends)


class _JobBuilder:
    """Builds the `laoyao` command of each stage of one submission."""

    def __init__(self, run: RunDirectory, submission: Submission) -> None:
        self.run = run
        self.submission = submission
        self.recipe_path = run.jobs / RECIPE_FILE
        self.mix_path = run.jobs / MIX_FILE

        # An absolute path is a local tokenizer directory, and any other name is a model on the Hub.
        tokenizer: str | Path | None = submission.tokenizer
        if tokenizer and Path(tokenizer).is_absolute():
            tokenizer = Path(tokenizer)
        self.tokenizer_option = _format_option("--tokenizer", tokenizer)
        self.heldout_option = _format_option("--heldout", submission.heldout)

        # The paths that the user supplies, as opposed to the outputs of earlier jobs.
        self.user_inputs = {submission.corpus, submission.heldout, tokenizer, self.recipe_path, self.mix_path}
        self.user_inputs.add(submission.storage.default_heldout or None)
        if not submission.needs_tokenization:
            self.user_inputs.add(submission.data_directory)

    def build_download_job(self) -> ClusterJob:
        """Build the job that downloads the mix."""
        corpus_path = self.submission.corpus_path
        return self._create_job("download", ("download", self.mix_path, "--out", corpus_path), output_path=corpus_path)

    def build_tokenize_groups(self, supports_file_locks: bool) -> JobGroups:
        """Build the jobs that tokenize the corpus. The last one writes the manifest."""
        submission = self.submission
        arguments: Arguments = (
            "tokenize",
            submission.corpus_path,
            "--out",
            submission.data_directory,
            *self.tokenizer_option,
            *_format_option("--mix", self.mix_path if submission.mix else None),
            *_format_option("--text-column", submission.text_column),
            *self.heldout_option,
            *_format_storage_options(submission.storage),
            *(("--allow-removals",) if submission.allow_removals else ()),
        )
        manifest_path = submission.data_directory / MANIFEST_FILE
        if supports_file_locks:
            # Concurrent tasks divide the input splits among themselves through leases.
            return [[self._create_job("tokenize", arguments, output_path=manifest_path)]]

        # Without locks, one job fills the shared caches first, and each task takes a fixed part of the input splits.
        job_groups = [[self._create_job("tokenize", ("warm", *self.tokenizer_option), name="warm")]]
        task_count = submission.cluster.tokenize.tasks
        if task_count > 1:
            part_jobs = [
                self._create_job("tokenize", (*arguments, "--part", f"{part}/{task_count}"), name=f"tokenize-{part}")
                for part in range(1, task_count + 1)
            ]
            job_groups.append(part_jobs)
        job_groups.append([self._create_job("tokenize", (*arguments, "--part", "1/1"), output_path=manifest_path)])
        return job_groups

    def build_train_job(self) -> ClusterJob:
        """Build the job that trains the frozen recipe."""
        data_directory = self.submission.data_directory
        arguments: Arguments = ("train", self.recipe_path, "--run-dir", self.run.path, "--data", data_directory)
        arguments += self.heldout_option
        if not self.submission.needs_tokenization:
            arguments += self.tokenizer_option
        return self._create_job("train", arguments, stop_file=self.run.stop_file)

    def build_export_job(self) -> ClusterJob:
        """Build the job that exports the latest checkpoint."""
        arguments = ("export", "--checkpoint-dir", self.run.path, "--output-dir", self.run.export)
        return self._create_job("export", arguments, output_path=self.run.export)

    def build_eval_job(self, heldout_path: Path) -> ClusterJob:
        """Build the job that evaluates the export on `heldout_path`."""
        output_directory = self.run.evals / "final"
        arguments = ("eval", "--model-dir", self.run.export, "--data", heldout_path, "--out-dir", output_directory)
        return self._create_job("eval", arguments, output_path=output_directory / "summary.json")

    def _create_job(
        self,
        stage: str,
        arguments: Arguments,
        *,
        name: str | None = None,
        output_path: Path | None = None,
        stop_file: Path | None = None,
    ) -> ClusterJob:
        argument_paths = [argument for argument in arguments if isinstance(argument, Path)]
        return ClusterJob(
            name=name or stage,
            directory=self.run.jobs,
            stage=stage,
            arguments=arguments,
            input_paths=tuple(path for path in argument_paths if path in self.user_inputs),
            output_path=output_path,
            stop_file=stop_file,
        )
