import pytest
from helpers.support import run_cli_json


def test_reference_recipe_does_not_fit_h100(capsys):
    plan = run_cli_json(capsys, "plan", "laoyao-2b-reference", "--gpu", "H100")
    assert not plan["fits"]
    assert plan["memory"]["loss"] > 99 * 2**30
    assert "the loss" in plan["advice"]
    assert "micro_batch_size=7 fits" in plan["advice"]


def test_reference_recipe_fits_h200(capsys):
    assert run_cli_json(capsys, "plan", "laoyao-2b-reference", "--gpu", "H200")["fits"]


@pytest.mark.parametrize("rank_count", [1, 8])
def test_default_recipe_fits_h100_without_recomputation(capsys, rank_count):
    plan = run_cli_json(capsys, "plan", "laoyao-2b", "--gpu", "H100", "--nproc", rank_count)
    assert plan["fits"]
    assert plan["micro_batch_size"] == 2
    assert plan["recompute"] == "none"
    assert plan["tokens"] == 184209 * 112 * 8192


def test_plan_for_small_gpu_selects_recomputation(capsys):
    assert run_cli_json(capsys, "plan", "--gpu", "A100 40GB", "seq_length=16384")["recompute"] == "full"
