"""The small recipe that the preflight trains."""

import pytest

from laoyao.config import load_recipe
from laoyao.train.cache_key import CODE_PATH_SETTINGS
from laoyao.train.preflight import shrink_recipe


@pytest.mark.parametrize(
    "overrides",
    [[], ["tensor_parallel=2", "expert_parallel=4"], ["pipeline_parallel=4"], ["precision=fp8", "optimizer.name=muon"]],
    ids=str,
)
def test_shrink_recipe_preserves_every_code_path(overrides):
    recipe = load_recipe("laoyao-2b", ["layers=te", "micro_batch_size=2", *overrides])
    small_recipe = shrink_recipe(recipe, 8)
    preserved_keys = {key for key in CODE_PATH_SETTINGS if "." not in key} | {"dataset_workers"}
    assert small_recipe.model_dump(include=preserved_keys) == recipe.model_dump(include=preserved_keys)
    assert small_recipe.model.qkv_size == recipe.model.qkv_size
    assert small_recipe.get_data_parallel_size(8) == recipe.get_data_parallel_size(8)
    assert small_recipe.model.count_parameters() < 120e6


def test_shrink_recipe_drops_model_parallelism_that_spans_nodes():
    recipe = load_recipe("laoyao-2b", ["micro_batch_size=1", "tensor_parallel=4", "pipeline_parallel=4"])
    assert shrink_recipe(recipe, 8).get_data_parallel_size(8) == 8
