"""One rank of a tuning trial: selects tile sizes, checks parity, and then times training steps."""

import gc
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from laoyao.bridge import parity
from laoyao.bridge.distributed import init_distributed
from laoyao.bridge.model import build_model, reset_megatron_state
from laoyao.config import Recipe
from laoyao.config.schema import ConfigDict
from laoyao.config.tiles import TileConfigs, parse_tiles
from laoyao.data.synthetic import DEFAULT_MEAN_LENGTH
from laoyao.kernels.launcher import record_tile_timings, set_tiles
from laoyao.train.measurements import TrialOutput
from laoyao.train.parity_tolerances import ParityResult, evaluate_parity
from laoyao.train.timing import time_training, translate_out_of_memory_errors

TIMED_STEP_COUNT = 3
# Two such sequences span two chunks of the loss, and end 112 rows into a block of 128. FP8 needs a multiple of 16.
PARITY_SEQ_LENGTH = 2104
RAGGED_LENGTH_MULTIPLE = 64  # a shorter sequence keeps the same remainder


def _create_two_layer_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe for one dense layer and one MoE layer of the run's widths, on a single rank."""
    return parity.remove_model_parallelism(recipe).with_values({"model.layers": 2, "model.moe_layers": [1]})


def _select_tiles(recipe: Recipe, kernel_names: list[str]) -> TileConfigs:
    """Time each tile candidate of the kernels on one of the run's micro-batches, and return rank 0's fastest."""
    recipe = _create_two_layer_recipe(recipe).with_values({"own_kernels": kernel_names, "recompute": "none"})
    assert isinstance(recipe.micro_batch_size, int)
    batch = parity.create_random_batch(recipe, recipe.micro_batch_size, DEFAULT_MEAN_LENGTH)
    with record_tile_timings() as timings:
        parity.compute_loss_and_gradients(build_model(recipe).train(), recipe, batch)
    objects = [{kernel: min(seconds, key=seconds.__getitem__) for kernel, seconds in timings.items()}]
    dist.broadcast_object_list(objects)
    return objects[0]


def _check_parity(recipe: Recipe) -> ParityResult:
    """Check parity on every rank, and return the worst rank's result."""
    length_limit = max(recipe.seq_length, RAGGED_LENGTH_MULTIPLE)
    ragged_lengths = range(PARITY_SEQ_LENGTH, 0, -RAGGED_LENGTH_MULTIPLE)
    seq_length = next(length for length in ragged_lengths if length <= length_limit)
    recipe = _create_two_layer_recipe(recipe).with_values({"seq_length": seq_length})
    result = evaluate_parity(parity.compare_with_local_layers(recipe.to_dict()), recipe)
    results = [result] * dist.get_world_size()
    dist.all_gather_object(results, result)
    return max(results, key=lambda result: (not result.passed, result.gradient_error))


def _discard_earlier_models() -> None:
    """Make the timed run start as it would in a new process."""
    reset_megatron_state()
    torch.compiler.reset()  # functions that have seen other shapes would be compiled for dynamic ones
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@translate_out_of_memory_errors()
def run_trial(
    recipe_values: ConfigDict,
    tile_values: ConfigDict,
    untuned_kernels: list[str],
    checks_parity: bool,
    data_directory: str,
    run_directory: str,
) -> TrialOutput:
    """Run a trial of the resolved recipe `recipe_values`.

    Args:
        recipe_values: The fields of the recipe.
        tile_values: The tile configurations that earlier trials have selected.
        untuned_kernels: The recipe's kernels whose tile configurations this trial selects.
        checks_parity: False if the same backend has passed already.
        data_directory: The shards to train on.
        run_directory: A new directory for the timed run.
    """
    recipe = Recipe.from_dict(recipe_values, "the trial")
    tiles = parse_tiles(tile_values)
    init_distributed()
    if untuned_kernels:
        tiles |= _select_tiles(recipe, untuned_kernels)
    output = TrialOutput(tiles=tiles, gradient_error=None, parity_failure=None, timing=None)
    if checks_parity:
        set_tiles(tiles)
        result = _check_parity(recipe)
        output["gradient_error"] = min(result.gradient_error, sys.float_info.max)  # JSON has no infinity
        if not result.passed:
            output["parity_failure"] = result.description
            return output
        _discard_earlier_models()
    output["timing"] = time_training(recipe, tiles, Path(data_directory), Path(run_directory), TIMED_STEP_COUNT)
    return output
