"""Installing Megatron-Bridge into the cache directory."""

import sys

import pytest
from helpers.support import run_process

PROGRAM = "from laoyao.utils import dependencies; print(dependencies._install_cached_bridge())"


@pytest.mark.network
def test_missing_bridge_is_installed_once_or_the_install_command_is_shown(tmp_path):
    online_environment = {"XDG_CACHE_HOME": str(tmp_path)}
    offline_environment = online_environment | {"PIP_NO_INDEX": "1"}

    offline_output = run_process(sys.executable, "-c", PROGRAM, env=offline_environment, status=1).stderr
    assert "with a network, run:" in offline_output
    assert "--require-hashes" in offline_output

    online_output = run_process(sys.executable, "-c", PROGRAM, env=online_environment).stderr
    assert "Installing megatron-bridge==0.8.0" in online_output
    assert (tmp_path / "laoyao/megatron-bridge-0.8.0/megatron/bridge/training/pretrain.py").exists()

    cached_output = run_process(sys.executable, "-c", PROGRAM, env=offline_environment).stderr
    assert cached_output == ""
