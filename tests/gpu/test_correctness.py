"""The correctness parts of scripts/gpu_check.sh: the preflights, inference, the signalled save and memory.

The parts and their list are in tools/gpu_check. Each runs in a subprocess, so pytest's process never initializes CUDA.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from gpu_check.environment import (
    INSTALLED_STACK,
    NEWEST_STACK,
    OLDEST_STACK,
    deny_pidfd_getfd,
    has_transformer_engine,
)
from gpu_check.registry import GPU_RECIPE, list_correctness_parts, run_part
from helpers.support import NEWEST_WITH_NVRX, OLDEST, OLDEST_WITH_NVRX, ROOT

from laoyao.plan.hardware import detect_hardware

pytestmark = pytest.mark.gpu

PART_TIMEOUT_SECONDS = 1800

# The PYTHONPATH entries of each stack. `scripts/setup.sh dev` installs both Megatron releases; an image has only one.
if Path(OLDEST["PYTHONPATH"]).exists():
    STACK_PATHS = {NEWEST_STACK: NEWEST_WITH_NVRX["PYTHONPATH"], OLDEST_STACK: OLDEST_WITH_NVRX["PYTHONPATH"]}
else:
    STACK_PATHS = {INSTALLED_STACK: None}
ALL_PARTS = list_correctness_parts(STACK_PATHS, GPU_RECIPE, has_te=True)


@pytest.fixture(scope="module")
def stacks(host_environment):
    """The environment of each stack, with the GPUs visible. Without a GPU, this skips the test."""
    with mock.patch.dict(os.environ, host_environment, clear=True):
        gpu_count = detect_hardware().gpu_count
    if gpu_count == 0:
        pytest.skip("no CUDA GPU is visible")
    environments = {}
    for name, stack_path in STACK_PATHS.items():
        python_path = [stack_path, str(ROOT / "tools"), host_environment.get("PYTHONPATH")]
        environments[name] = host_environment | {"PYTHONPATH": os.pathsep.join(filter(None, python_path))}
    return environments


@pytest.fixture(scope="module")
def supported_parts(stacks):
    return list_correctness_parts(stacks, GPU_RECIPE, has_transformer_engine(stacks))


@pytest.mark.parametrize("part", ALL_PARTS, ids=lambda part: part.name)
def test_gpu_check_part_passes(part, stacks, supported_parts):
    if part not in supported_parts:
        pytest.skip("Transformer Engine cannot be imported")
    # A seccomp filter cannot be removed, so a temporary thread installs it and starts the subprocess.
    with ThreadPoolExecutor(1, initializer=deny_pidfd_getfd) as pool:
        result = pool.submit(run_part, part, stacks[part.stack], PART_TIMEOUT_SECONDS).result()
    log = result.pop("log", "")
    assert result["passed"], f"{result}\n{log}"
