"""The order of tuning's trials, and the selection among them.

There are too many combinations to try, so the search is greedy. For each value of `layers`, it adds one kernel at a
time and keeps it if the step gets faster. It then moves to neighbouring micro-batch sizes while throughput rises.
The most important trials come first, in case the time limit is reached.
"""

from collections.abc import Callable

from laoyao.config.recipe import Kernel
from laoyao.errors import UserError
from laoyao.run.tuning import Candidate, Trial, TrialState
from laoyao.train.tuning.search_space import SearchSpace

MIN_SPEEDUP = 1.01  # a smaller gain is within the noise of a few steps
MIN_SPEEDUP_TO_LEAVE_TE = 1.1  # a run cannot change its layers later, and plain Bridge can resume only TE's


class Search:
    """One search. `run_trial` checks and times a candidate."""

    def __init__(self, search_space: SearchSpace, run_trial: Callable[[Candidate], Trial]) -> None:
        self._search_space = search_space
        self._run_trial = run_trial
        self._best_trials: dict[str, Trial] = {}  # by `layers`

    def find_fastest_candidate(self) -> Candidate | None:
        """Run the trials, and return the selected candidate, or None if none has passed."""
        search_space = self._search_space
        for option in search_space.options:
            candidate = Candidate.from_recipe(search_space.planner.resolve_auto_settings(option))
            self._best_trials[option.layers] = self._run_until_it_fits(candidate)
        for kernel in Kernel:
            for option in search_space.options:
                if kernel in search_space.list_optional_kernels(option):
                    self._try_kernel(option.layers, kernel)

        preferred_trial = self._select_trial()
        if preferred_trial is None:
            return None
        preferred_layers = preferred_trial.candidate.layers
        self._try_micro_batch_sizes(preferred_layers)
        self._try_other_precision(self._best_trials[preferred_layers].candidate)
        for layers in self._best_trials:
            if layers != preferred_layers:
                self._try_micro_batch_sizes(layers)
        selected_trial = self._select_trial()
        assert selected_trial is not None
        return selected_trial.candidate

    def _select_trial(self) -> Trial | None:
        def get_score(trial: Trial) -> float:
            return trial.speed * MIN_SPEEDUP_TO_LEAVE_TE if trial.candidate.layers == "te" else trial.speed

        trial = max(self._best_trials.values(), key=get_score)
        return trial if trial.state is TrialState.PASSED else None

    def _run_until_it_fits(self, candidate: Candidate) -> Trial:
        """Run `candidate`, and after running out of memory run it with the next smaller micro-batch size."""
        trial = self._run_trial(candidate)
        for size in self._search_space.list_micro_batch_sizes(candidate):
            if trial.state is TrialState.OUT_OF_MEMORY and size < candidate.micro_batch_size:
                trial = self._run_trial(candidate.with_values({"micro_batch_size": size}))
        return trial

    def _keep_if_faster(self, trial: Trial) -> bool:
        layers = trial.candidate.layers
        is_faster = trial.speed > MIN_SPEEDUP * self._best_trials[layers].speed
        if is_faster:
            self._best_trials[layers] = trial
        return is_faster

    def _try_kernel(self, layers: str, kernel: Kernel) -> None:
        """A kernel is also tried on layers that have failed, since it may replace the faulty part."""
        best_trial = self._best_trials[layers]
        if best_trial.state is TrialState.TIMED_OUT:  # further hangs would use up the time limit
            return
        candidate = best_trial.candidate
        self._keep_if_faster(self._run_trial(candidate.with_values({"kernels": (*candidate.kernels, kernel)})))

    def _try_micro_batch_sizes(self, layers: str) -> None:
        """Try larger sizes while throughput rises. If it does not for the first, try smaller ones likewise."""
        initial_trial = self._best_trials[layers]
        if initial_trial.state is not TrialState.PASSED:
            return
        candidate = initial_trial.candidate
        sizes = self._search_space.list_micro_batch_sizes(candidate)
        larger_sizes = sorted(size for size in sizes if size > candidate.micro_batch_size)
        smaller_sizes = [size for size in sizes if size < candidate.micro_batch_size]
        for neighbouring_sizes in (larger_sizes, smaller_sizes):
            for size in neighbouring_sizes:
                if not self._keep_if_faster(self._run_trial(candidate.with_values({"micro_batch_size": size}))):
                    break
            if self._best_trials[layers] is not initial_trial:
                return

    def _try_other_precision(self, candidate: Candidate) -> None:
        """Measure FP8 beside bf16, for the table only: tuning never changes the precision."""
        other_precision = {"bf16": "fp8", "fp8": "bf16"}.get(candidate.precision)
        if other_precision is None or not self._search_space.planner.hardware.supports_fp8:
            return
        other_candidate = candidate.with_values({"precision": other_precision})
        try:
            self._search_space.create_recipe(other_candidate)
        except UserError:  # the model's widths or its parallelism rule out FP8
            return
        self._run_until_it_fits(other_candidate)
