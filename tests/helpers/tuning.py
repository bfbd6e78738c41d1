"""Tuning for a node of GPUs that is not there, with speeds that a test supplies."""

from laoyao.config import load_recipe
from laoyao.config.backend import list_backend_options
from laoyao.plan.hardware import get_gpu_by_name
from laoyao.plan.planner import Planner
from laoyao.run.tuning import Trial, TrialState, Tuning
from laoyao.train.tuning.search import Search
from laoyao.train.tuning.search_space import create_search_space


def create_gpu_search_space(*overrides, gpu="H100", rank_count=8, node_count=1):
    """Return the search space of `laoyao-2b` on GPUs with Transformer Engine."""
    planner = Planner(get_gpu_by_name(gpu), rank_count, node_count)
    recipe = planner.resolve_precision(load_recipe("laoyao-2b", overrides))
    return create_search_space(recipe, list_backend_options(recipe, planner.hardware.traits, has_te=True), planner)


def simulate_tuning(search_space, get_outcome):
    """Run the search, and return its `Tuning` or None. `get_outcome` maps a candidate to a speed or a `TrialState`."""
    trials = []

    def run_trial(candidate):
        outcome = get_outcome(candidate)
        if isinstance(outcome, TrialState):
            trials.append(Trial(candidate=candidate, state=outcome, cause="simulated"))
        else:
            measurements = {"tokens_per_second": outcome, "mfu": 0.5, "gradient_error": 0.01}
            trials.append(Trial(candidate=candidate, state=TrialState.PASSED, **measurements))
        return trials[-1]

    selected = Search(search_space, run_trial).find_fastest_candidate()
    if selected is None:
        return None
    planner = search_space.planner
    return Tuning(
        hardware=planner.hardware.name,
        rank_count=planner.rank_count,
        versions={},
        seconds=1,
        trials=trials,
        selected=selected,
        tiles={"cross_entropy": (1, 4096, 8, 3)},
    )
