"""The preflight test. Its processes run on the CPU, while the supervisor detects a mock GPU."""

import shutil
from dataclasses import replace
from unittest import mock

import pytest
from helpers.support import PROGRAMS, read_losses, run_cli_error, run_cli_in_process

from laoyao.config import load_recipe
from laoyao.plan.hardware import get_gpu_by_name
from laoyao.train import preflight, supervisor
from laoyao.train.preflight import CheckState, ensure_preflight, run_preflight
from laoyao.utils import dependencies

GPU = replace(get_gpu_by_name("H100"), gpu_count=1)
RESOLVED_OVERRIDES = ["layers=torch", "precision=fp32", "micro_batch_size=2", "recompute=none", "own_kernels=false"]


@pytest.fixture(autouse=True)
def mock_gpu_with_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAOYAO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(supervisor, "detect_hardware", lambda: GPU)


@pytest.fixture
def inject_faults(tmp_path, monkeypatch):
    def install_sitecustomize(*fault_names):
        (tmp_path / "site").mkdir()
        shutil.copy(PROGRAMS / "planted_faults.py", tmp_path / "site/sitecustomize.py")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
        monkeypatch.setenv("PLANTED_FAULTS", ",".join(fault_names))

    return install_sitecustomize


def test_failed_export_only_warns_and_the_pass_is_cached(inject_faults, data_directory, tmp_path, capfd, monkeypatch):
    inject_faults("export")
    arguments = ["tiny", "train_iters=1", *RESOLVED_OVERRIDES, "--data", data_directory]
    assert run_cli_in_process("train", *arguments, "--run-dir", tmp_path / "run") == 0
    assert "Warning: the preflight's export check failed" in capfd.readouterr().err
    assert len(read_losses(tmp_path / "run")) == 1

    mock_run_preflight = mock.Mock(return_value=[])
    monkeypatch.setattr(preflight, "run_preflight", mock_run_preflight)
    recipe = load_recipe("tiny", RESOLVED_OVERRIDES)
    ensure_preflight(recipe.with_values({"optimizer.lr": 1e-4, "seed": 7}), 1, GPU)
    ensure_preflight(recipe.with_values({"precision": "bf16", "preflight": False}), 1, GPU)
    assert mock_run_preflight.call_count == 0

    ensure_preflight(recipe.with_values({"precision": "bf16"}), 1, GPU)
    ensure_preflight(recipe, 1, replace(GPU, driver_version="600.1"))
    ensure_preflight(recipe, 2, GPU)
    monkeypatch.setattr(dependencies, "get_versions", lambda packages: dict.fromkeys(packages, "9.9"))
    ensure_preflight(recipe, 1, GPU)
    assert mock_run_preflight.call_count == 4


def test_zero_attention_and_lost_optimizer_state_fail_their_checks(inject_faults, tmp_path):
    inject_faults("attention", "resume", "export")
    results = run_preflight(load_recipe("tiny", RESOLVED_OVERRIDES), 1, GPU)
    assert [result.name for result in results if result.state == CheckState.FAILED] == ["resuming", "layers"]
    assert [path.suffix for path in (tmp_path / "cache/preflight").iterdir()] == [".log"]


def test_failed_training_check_rejects_the_run_with_the_cause(data_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("LAOYAO_WITHOUT_WORKAROUND", "skip_cuda_setup")
    message = run_cli_error("train", "tiny", "--data", data_directory, "--run-dir", tmp_path / "run")
    assert "the preflight's training check failed" in message
    assert "requires CUDA" in message
    assert not (tmp_path / "run/run.json").exists()
    assert not (tmp_path / "run/logs").exists()
