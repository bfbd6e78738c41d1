"""When a run tunes, and which result it uses, for GPUs that are not there."""

from dataclasses import replace

import pytest
from helpers.tuning import create_gpu_search_space, simulate_tuning

from laoyao.config import load_recipe
from laoyao.errors import UserError
from laoyao.plan.hardware import get_gpu_by_name
from laoyao.plan.planner import Planner
from laoyao.run.record import Attempt, MemorySample, RunRecord
from laoyao.train.auto_settings import resolve_auto_settings
from laoyao.train.tuning.cache import get_cache_path, write_cached_tuning
from laoyao.train.tuning.runner import tune_for_training
from laoyao.utils import dependencies

B300 = Planner(get_gpu_by_name("B300"), 8)
H200 = Planner(get_gpu_by_name("H200"), 8)


@pytest.fixture(autouse=True)
def mock_te_with_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAOYAO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dependencies, "can_import_transformer_engine", lambda: True)


def resolve(*overrides, resumed=None, planner=B300):
    return resolve_auto_settings(load_recipe("laoyao-2b", overrides), resumed, 0, planner)


def cache_tuning(search_space):
    """Cache a result in which every kernel and every larger micro-batch gains."""
    tuning = simulate_tuning(search_space, lambda candidate: 2 ** len(candidate.kernels) * candidate.micro_batch_size)
    write_cached_tuning(search_space, tuning)


def create_record(*overrides):
    resolution = resolve(*overrides)
    return RunRecord(
        recipe_name="laoyao-2b",
        recipe_file={},
        requested_recipe=load_recipe("laoyao-2b", overrides),
        recipe=resolution.recipe,
        tuning=resolution.tuning,
        tiles=resolution.tiles,
        attempts=[Attempt(time=0, step=0, host="", hardware="B300", rank_count=8, versions={}, changes={})],
    )


@pytest.mark.parametrize(
    ("overrides", "is_tuned"),
    [
        ([], True),
        (["tune=false"], False),
        (["train_iters=1000"], False),
        (["train_iters=1000", "tune=true"], True),
        (["layers=te", "own_kernels=false", "micro_batch_size=7"], False),
    ],
    ids=str,
)
def test_new_run_tunes_unless_it_is_short_or_has_no_choice(overrides, is_tuned):
    resolution = resolve(*overrides)
    assert (resolution.pending_tuning is not None) == is_tuned
    assert resolution.recipe.layers == "te"
    assert resolution.recipe.own_kernels is False


@pytest.mark.parametrize(
    ("overrides", "expected_size"),
    [
        ([], 14),
        (["optimizer.lr=1e-4", "model.aux_loss=0.1", "seed=7", "train_iters=1000"], 14),
        (["global_batch_size=128"], 8),  # the planner's choice, because 14 does not divide the batch
    ],
    ids=str,
)
def test_cached_result_serves_a_whole_sweep(overrides, expected_size):
    cache_tuning(resolve().pending_tuning)
    resolution = resolve(*overrides)
    assert resolution.pending_tuning is None
    assert resolution.recipe.layers == "torch"
    assert resolution.recipe.kernels == ("mlp", "loss", "attention")
    assert resolution.recipe.micro_batch_size == expected_size


@pytest.mark.parametrize("override", ["model.expert_size=4096", "seq_length=4096", "precision=fp8", "layers=te"])
def test_other_shape_or_code_path_tunes_again(override):
    cache_tuning(resolve().pending_tuning)
    assert resolve(override).pending_tuning is not None


def test_other_hardware_or_version_tunes_again(monkeypatch):
    cache_tuning(resolve().pending_tuning)
    assert resolve(planner=H200).pending_tuning is not None
    assert resolve(planner=replace(B300, rank_count=4)).pending_tuning is not None
    monkeypatch.setattr(dependencies, "get_versions", lambda packages: dict.fromkeys(packages, "9.9"))
    assert resolve().pending_tuning is not None


def test_damaged_cache_file_tunes_again():
    search_space = resolve().pending_tuning
    cache_tuning(search_space)
    get_cache_path(search_space).write_text('{"selected": ')
    assert resolve().pending_tuning is not None


def test_tuned_size_that_ran_out_of_memory_is_not_used_again():
    cache_tuning(resolve().pending_tuning)
    estimated_bytes = round(B300.estimate_tensor_bytes(resolve().recipe))
    sample = MemorySample(hardware="B300", estimated_bytes=estimated_bytes, measured_bytes=None)
    assert resolve(planner=replace(B300, memory_samples=[sample])).recipe.micro_batch_size == 7


def test_resume_ignores_a_later_result_in_the_cache():
    record = create_record()
    cache_tuning(resolve().pending_tuning)
    resolution = resolve(resumed=record)
    assert resolution.recipe == record.recipe
    assert resolution.pending_tuning is None


def test_resume_keeps_the_kernels_that_its_changed_settings_permit():
    cache_tuning(resolve().pending_tuning)
    record = create_record()
    resolution = resolve("precision=fp8", "document_masking=false", resumed=record)
    assert resolution.recipe.kernels == ("mlp", "loss")
    assert resolution.tiles == record.tiles
    assert resolution.tiles["cross_entropy"] == (1, 4096, 8, 3)


def test_resume_on_other_hardware_uses_no_kernel_before_it_passes_there():
    cache_tuning(resolve().pending_tuning)
    resolution = resolve(resumed=create_record(), planner=H200)
    assert resolution.recipe.own_kernels is False
    assert [option.layers for option in resolution.pending_tuning.options] == ["torch"]


@pytest.mark.parametrize("is_imported", [True, False])
def test_run_on_te_gains_the_kernels_that_have_no_parameters(is_imported):
    record = create_record("layers=te", "micro_batch_size=2", "own_kernels=false")
    if is_imported:
        record = record.with_values({"attempts": []})
    overrides = ["layers=te", "micro_batch_size=2"]
    cache_tuning(resolve(*overrides, resumed=record).pending_tuning)
    recipe = resolve(*overrides, resumed=record).recipe
    assert recipe == record.recipe.with_values({"own_kernels": ["loss", "attention"]})


def test_stored_run_whose_kernels_never_applied_still_resumes(capfd):
    record = create_record("compile=false", "tune=false")
    record = record.with_values({"asked.own_kernels": True, "recipe.own_kernels": True})
    assert resolve("compile=false", "tune=false", "own_kernels=true", resumed=record).recipe.own_kernels is False
    assert "own_kernels=true has no effect on this run" in capfd.readouterr().err


def test_each_node_tunes_its_part_of_the_batch():
    search_space = create_gpu_search_space("global_batch_size=224", rank_count=16, node_count=2)
    assert search_space.planner.rank_count == 8
    assert search_space.recipe.global_batch_size == 112


def test_parallelism_across_nodes_is_not_tuned():
    overrides = ["tensor_parallel=4", "pipeline_parallel=4"]
    planner = replace(B300, rank_count=16, node_count=2)
    assert resolve(*overrides, planner=planner).pending_tuning is None
    with pytest.raises(UserError, match="tuning uses one node"):
        resolve(*overrides, "tune=true", planner=planner)


def test_busy_gpu_is_not_measured(capfd):
    planner = replace(B300, hardware=replace(B300.hardware, used_bytes=50e9))
    assert tune_for_training(resolve(planner=planner).pending_tuning) is None
    assert "the run is not tuned: tuning needs idle GPUs" in capfd.readouterr().err
    with pytest.raises(UserError, match="tuning needs idle GPUs"):
        tune_for_training(resolve("tune=true", planner=planner).pending_tuning)
