"""The choices that tuning has for a run, and applying a result to that run."""

import math
from dataclasses import dataclass, replace

from laoyao.config import Recipe
from laoyao.config.backend import list_supported_kernels
from laoyao.config.recipe import Kernel
from laoyao.errors import UserError
from laoyao.plan.estimate import estimate_remaining_flops
from laoyao.plan.planner import Planner
from laoyao.run.tuning import Candidate, Tuning

# Tuning takes up to 10 minutes, and a speedup of 10% saves as much in a run of about 2 hours.
SHORT_RUN_SECONDS = 2 * 3600
ASSUMED_MFU = 0.4
ASSUMED_PEAK_FLOPS = 300e12  # of a GPU that is not in the table
MAX_TIMED_TOKENS_PER_REPLICA = 2**17  # a longer step is timed with fewer micro-batches


@dataclass(frozen=True)
class SearchSpace:
    """The candidates of a run, for the ranks of one node."""

    recipe: Recipe
    """The run's settings, with this node's part of the global batch. `precision` is the only resolved `auto`."""
    options: tuple[Recipe, ...]
    """`recipe` with each permitted value of `layers`, and with the kernels that the user has asked for."""
    planner: Planner
    """For this node's ranks alone."""

    @property
    def has_choice(self) -> bool:
        """Whether a measurement could change the layers, a kernel, its tile sizes or the micro-batch size."""
        has_kernels = any(option.kernels or self.list_optional_kernels(option) for option in self.options)
        return len(self.options) > 1 or has_kernels or self.recipe.micro_batch_size == "auto"

    def list_optional_kernels(self, option: Recipe) -> tuple[Kernel, ...]:
        """Return the kernels that tuning may add to `option`."""
        if self.recipe.own_kernels != "auto":
            return ()
        return list_supported_kernels(option, self.planner.hardware.traits)

    def list_micro_batch_sizes(self, candidate: Candidate) -> list[int]:
        """Return the sizes that tuning may select for `candidate`, including its own, in descending order."""
        if self.recipe.micro_batch_size != "auto":
            return [candidate.micro_batch_size]
        sizes = self.planner.list_fitting_micro_batch_sizes(self.create_recipe(candidate))
        return sorted({*sizes, candidate.micro_batch_size}, reverse=True)

    def create_recipe(self, candidate: Candidate) -> Recipe:
        """Return the resolved recipe of `candidate`."""
        overrides = candidate.model_dump(include={"precision", "micro_batch_size", "recompute"})
        return self.recipe.with_values(candidate.backend_overrides | overrides)

    def create_timed_recipe(self, candidate: Candidate) -> Recipe:
        """Return the recipe of `candidate`, with a smaller global batch if the run's steps are too long to time."""
        recipe = self.create_recipe(candidate)
        micro_batch_tokens = candidate.micro_batch_size * recipe.seq_length
        micro_batch_count = max(recipe.pipeline_parallel, math.ceil(MAX_TIMED_TOKENS_PER_REPLICA / micro_batch_tokens))
        replica_count = recipe.get_data_parallel_size(self.planner.rank_count)
        batch_size = min(recipe.global_batch_size, micro_batch_count * candidate.micro_batch_size * replica_count)
        return recipe.with_values({"global_batch_size": batch_size, "mix": None})


def create_search_space(recipe: Recipe, options: list[Recipe], planner: Planner) -> SearchSpace:
    """Return the search space of one node of `planner`'s job. Raise `UserError` if a node cannot train alone."""
    replica_count = recipe.get_data_parallel_size(planner.rank_count)
    node_rank_count = planner.rank_count // planner.node_count
    expert_group_size = recipe.expert_parallel * recipe.pipeline_parallel
    if replica_count % planner.node_count != 0 or node_rank_count % expert_group_size != 0:
        raise UserError("tuning uses one node, but the model's parallelism spans several; set tune=false")
    node_batch = {"global_batch_size": recipe.global_batch_size // planner.node_count}
    node_planner = replace(planner, rank_count=node_rank_count, node_count=1)
    node_options = tuple(option.with_values(node_batch) for option in options)
    return SearchSpace(recipe.with_values(node_batch), node_options, node_planner)


def is_short_run(recipe: Recipe, step: int, planner: Planner) -> bool:
    """Return whether the steps after `step` are estimated to take less than `SHORT_RUN_SECONDS`."""
    flops_per_second = ASSUMED_MFU * (planner.hardware.peak_flops or ASSUMED_PEAK_FLOPS) * planner.rank_count
    return estimate_remaining_flops(recipe, step) / flops_per_second < SHORT_RUN_SECONDS


def apply_tuning(recipe: Recipe, tuning: Tuning, planner: Planner) -> Recipe:
    """Return `recipe` with the selected backend, and with every other `auto` resolved.

    The cache key excludes the global batch size. For a run with another, the measured micro-batch sizes apply only if
    they include the planner's choice for it.
    """
    planned = planner.resolve_auto_settings(recipe.with_values(tuning.selected.backend_overrides))
    if recipe.micro_batch_size != "auto":
        return planned
    planned_candidate = Candidate.from_recipe(planned)
    speeds = {
        trial.candidate.micro_batch_size: trial.speed
        for trial in tuning.trials
        if trial.candidate.with_values({"micro_batch_size": planned.micro_batch_size}) == planned_candidate
    }
    selected_size = tuning.selected.micro_batch_size
    is_selected_size_valid = selected_size in planner.list_fitting_micro_batch_sizes(planned)
    if is_selected_size_valid and selected_size in speeds and planned.micro_batch_size in speeds:
        return planned.with_values({"micro_batch_size": selected_size})
    return planned
