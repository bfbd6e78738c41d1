"""The Triton kernels on Triton's interpreter, and their compilation. `scripts/gpu_check.sh` runs them on a GPU."""

import json
import sys

import pytest
from helpers.support import PROGRAMS, run_process
from helpers.triton_recipe import INTERPRETER, TRITON_OVERRIDES

from laoyao.config.tiles import TiledKernel

pytest.importorskip("triton")

HOPPER_SHARED_MEMORY_BYTES = 227 * 1024


def run_program(name, *arguments, environment=None):
    result = run_process(sys.executable, PROGRAMS / name, *arguments, env=environment)
    return json.loads(result.stdout.splitlines()[-1])


def test_every_tile_candidate_matches_local_layers():
    overrides = [*TRITON_OVERRIDES, "own_kernels=true", "seq_length=200", "model.vocab_size=1001"]
    results = run_program("triton_parity.py", *overrides, environment=INTERPRETER)
    assert len(results) == 3
    for result in results:
        assert result["kernels"] == sorted(TiledKernel)
        assert len(result["errors"]) > 15
        assert max(result["errors"].values()) < 2e-5, result


def test_core_attention_for_transformer_engine_matches_pytorch():
    assert max(run_program("te_core_attention.py", environment=INTERPRETER)) < 1e-4


def test_fp8_mlp_has_only_quantization_error():
    errors = run_program("triton_fp8.py", environment=INTERPRETER)
    assert min(errors.values()) > 0.01, errors  # or else nothing was quantized
    assert max(errors.values()) < 0.1, errors


def test_every_tile_candidate_compiles_for_hopper():
    kernels = run_program("compile_kernels.py")
    assert len({kernel["name"] for kernel in kernels}) == len(TiledKernel)
    assert min(kernel["cubin_bytes"] for kernel in kernels) > 0
    assert max(kernel["shared_memory"] for kernel in kernels) <= HOPPER_SHARED_MEMORY_BYTES
    assert {kernel["name"] for kernel in kernels if not kernel["uses_wgmma"]} == {"_cross_entropy_kernel"}
