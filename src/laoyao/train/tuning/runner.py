"""Runs a tuning: each trial in new processes on all of the node's ranks, so that a crash or a hang ends only it."""

import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from laoyao.config import Recipe
from laoyao.config.recipe import Kernel
from laoyao.config.tiles import TileConfigs, parse_tiles
from laoyao.data.synthetic import write_documents
from laoyao.errors import UserError
from laoyao.run.tuning import Candidate, Trial, TrialState, Tuning
from laoyao.train.measurements import TrialOutput
from laoyao.train.rank_group import RankGroup
from laoyao.train.tuning.cache import lock_cache_entry, read_cached_tuning, write_cached_tuning, write_failure_log
from laoyao.train.tuning.search import Search
from laoyao.train.tuning.search_space import MAX_TIMED_TOKENS_PER_REPLICA, SearchSpace
from laoyao.train.tuning.table import describe_candidate, describe_trial
from laoyao.utils import dependencies
from laoyao.utils.formatting import format_bytes, format_duration
from laoyao.utils.logging import logger
from laoyao.utils.subprocess_call import CallError, CallOutOfMemoryError, CallTimeoutError

TIME_LIMIT_SECONDS = 570
TRIAL_TIMEOUT_SECONDS = 240  # includes compiling every tile candidate
MIN_TRIAL_SECONDS = 20  # no trial starts with less time left
MAX_USED_MEMORY_FRACTION = 0.1  # beyond this, another job is using the GPU
DATA_STEP_COUNT = 5  # the data has enough tokens for this many steps
FAILURE_STATES = {CallTimeoutError: TrialState.TIMED_OUT, CallOutOfMemoryError: TrialState.OUT_OF_MEMORY}


class TuningUnavailableError(UserError):
    """Nothing could be measured, and nothing was found to be incorrect."""


class _TrialRunner:
    """Runs trials one at a time. `exit_stack` ends its processes, and `on_poll` may raise to cancel."""

    def __init__(self, search_space: SearchSpace, exit_stack: ExitStack, on_poll: Callable[[], None]) -> None:
        self.trials: list[Trial] = []
        self.tiles: TileConfigs = {}
        self.failure_logs: list[str] = []
        self._search_space = search_space
        self._exit_stack = exit_stack
        self._on_poll = on_poll
        self._deadline = time.monotonic() + TIME_LIMIT_SECONDS
        self._tuned_kernels: set[Kernel] = set()
        self._directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="laoyao-tuning-")))
        self._next_group: RankGroup | None = self._start_group()

        recipe = search_space.recipe
        tokens_per_step = min(recipe.tokens_per_step, MAX_TIMED_TOKENS_PER_REPLICA * search_space.planner.rank_count)
        write_documents(self._directory / "data", recipe.model.vocab_size, DATA_STEP_COUNT * tokens_per_step)

    def run_trial(self, candidate: Candidate) -> Trial:
        """Return the candidate's trial, and run it unless that has been done."""
        for trial in self.trials:
            if trial.candidate == candidate:
                return trial
        if self._get_remaining_seconds() < MIN_TRIAL_SECONDS:
            trial = self._create_skipped_trial(candidate)
        else:
            trial = self._measure_candidate(candidate)
        self.trials.append(trial)
        logger.info(f"  {describe_trial(trial)}")
        return trial

    def _get_remaining_seconds(self) -> float:
        """The time limit applies once there is something to select."""
        if any(trial.state is TrialState.PASSED for trial in self.trials):
            return self._deadline - time.monotonic()
        return TRIAL_TIMEOUT_SECONDS

    def _create_skipped_trial(self, candidate: Candidate) -> Trial:
        cause = "the time limit was reached; `laoyao tune --refresh` tunes again"
        return Trial(candidate=candidate, state=TrialState.SKIPPED, cause=cause)

    def _start_group(self) -> RankGroup:
        return self._exit_stack.enter_context(RankGroup(self._search_space.planner.rank_count))

    def _find_gradient_error(self, candidate: Candidate) -> float | None:
        """Return the error of an earlier parity check that the same backend has passed in the same precision."""
        for trial in self.trials:
            is_same_backend = trial.candidate.backend_name == candidate.backend_name
            if is_same_backend and trial.candidate.precision == candidate.precision and trial.speed > 0:
                return trial.gradient_error
        return None

    def _measure_candidate(self, candidate: Candidate) -> Trial:
        recipe = self._search_space.create_timed_recipe(candidate)
        earlier_gradient_error = self._find_gradient_error(candidate)
        try:
            output = self._call_worker(recipe, checks_parity=earlier_gradient_error is None)
        except CallError as error:
            self.failure_logs.append(f"== {describe_candidate(candidate)}: {error}\n{error.output}")
            state = FAILURE_STATES.get(type(error), TrialState.CRASHED)
            if state is TrialState.TIMED_OUT and self._get_remaining_seconds() <= 0:
                return self._create_skipped_trial(candidate)
            return Trial(candidate=candidate, state=state, cause=str(error))

        gradient_error = earlier_gradient_error if output["gradient_error"] is None else output["gradient_error"]
        timing = output["timing"]
        if timing is None:
            cause = output["parity_failure"]
            return Trial(candidate=candidate, state=TrialState.INCORRECT, cause=cause, gradient_error=gradient_error)
        self.tiles = parse_tiles(output["tiles"])
        self._tuned_kernels.update(candidate.kernels)
        return Trial(
            candidate=candidate,
            state=TrialState.PASSED,
            gradient_error=gradient_error,
            tokens_per_second=recipe.tokens_per_step / statistics.median(timing["seconds"]),
            mfu=timing["mfu"],
            peak_memory=timing["peak_memory"],
            estimated_memory=round(timing["counted_memory"]),
        )

    def _call_worker(self, recipe: Recipe, *, checks_parity: bool) -> TrialOutput:
        arguments: dict[str, object] = {
            "recipe_values": recipe.to_dict(),
            "tile_values": self.tiles,
            "untuned_kernels": [kernel for kernel in recipe.kernels if kernel not in self._tuned_kernels],
            "checks_parity": checks_parity,
            "data_directory": self._directory / "data",
            "run_directory": self._directory / f"trial-{len(self.trials)}",
        }
        with self._next_group or self._start_group() as group:
            self._next_group = None
            group.wait_for_imports(self._on_poll)
            # The next trial's processes import during this one. On a CPU they would distort its timing.
            if self._search_space.planner.hardware.gpu_count:
                self._next_group = self._start_group()
            timeout = min(TRIAL_TIMEOUT_SECONDS, self._get_remaining_seconds())
            outputs = group.call_function("laoyao.train.tuning.worker:run_trial", arguments, timeout, self._on_poll)
        return outputs[0]


def _validate_memory(search_space: SearchSpace) -> None:
    """Raise `TuningUnavailableError` if another job uses the GPU, or if the model does not fit on this node's ranks."""
    planner = search_space.planner
    hardware = planner.hardware
    if hardware.used_bytes > MAX_USED_MEMORY_FRACTION * hardware.memory_bytes:
        raise TuningUnavailableError(
            f"tuning needs idle GPUs, but other processes use {format_bytes(hardware.used_bytes)} of the first"
        )
    recipes = [planner.resolve_auto_settings(option) for option in search_space.options]
    try:
        planner.validate_memory(min(recipes, key=planner.estimate_tensor_bytes))
    except UserError as error:
        raise TuningUnavailableError(str(error)) from None


def _run_search(search_space: SearchSpace, on_poll: Callable[[], None]) -> Tuning:
    hardware = search_space.planner.hardware
    rank_count = search_space.planner.rank_count
    _validate_memory(search_space)
    dependencies.ensure_bridge()
    logger.info(f"Tuning: checking and timing each backend on {rank_count} x {hardware.name}, for up to 10 minutes")
    start_time = time.monotonic()
    with ExitStack() as exit_stack:
        runner = _TrialRunner(search_space, exit_stack, on_poll)
        selected = Search(search_space, runner.run_trial).find_fastest_candidate()
    seconds = time.monotonic() - start_time
    logger.info(f"Tuning took {format_duration(seconds)}")
    if runner.failure_logs:
        write_failure_log(search_space, "\n".join(runner.failure_logs))

    if selected is None:
        incorrect_trials = [trial for trial in runner.trials if trial.state is TrialState.INCORRECT]
        trial = (incorrect_trials or runner.trials)[0]
        error_type = UserError if incorrect_trials else TuningUnavailableError
        raise error_type(f"no backend passed tuning; with {describe_candidate(trial.candidate)}, {trial.cause}")
    return Tuning(
        hardware=hardware.name,
        rank_count=rank_count,
        versions=dependencies.get_versions(),
        seconds=round(seconds, 1),
        trials=tuple(runner.trials),
        selected=selected,
        tiles=runner.tiles,
    )


def ensure_tuning(
    search_space: SearchSpace, *, refresh: bool = False, on_poll: Callable[[], None] = lambda: None
) -> Tuning:
    """Return the cached result, or else tune and cache the result. With `refresh`, always tune.

    `on_poll` runs repeatedly, and may raise to cancel. Raises `UserError` if no candidate passes.
    """
    with lock_cache_entry(search_space, on_poll):
        tuning = None if refresh else read_cached_tuning(search_space)
        if tuning is None:
            tuning = _run_search(search_space, on_poll)
            write_cached_tuning(search_space, tuning)
    return tuning


def tune_for_training(search_space: SearchSpace, on_poll: Callable[[], None] = lambda: None) -> Tuning | None:
    """Like `ensure_tuning`, but with `tune=auto` return None if nothing could be measured.

    The run then uses the untuned defaults, which the preflight checks.
    """
    try:
        return ensure_tuning(search_space, on_poll=on_poll)
    except TuningUnavailableError as error:
        if search_space.recipe.tune != "auto":
            raise
        logger.warning(f"the run is not tuned: {error}")
        return None
