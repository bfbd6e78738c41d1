"""Compiles every Triton kernel with every tile candidate for sm_90, without a GPU, and prints a JSON list of results.

The kernels are reached through the functions that the layers call, at the widths of `laoyao-2b`.
"""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from laoyao.config import load_recipe
from laoyao.config.tiles import TILE_CANDIDATES
from laoyao.kernels.attention import compute_document_attention
from laoyao.kernels.cross_entropy import compute_cross_entropy_in_place
from laoyao.kernels.gemm_tiles import Operand
from laoyao.kernels.grouped_gemm import accumulate_weight_gradient, run_grouped_gemm
from laoyao.kernels.grouped_swiglu import run_swiglu_backward, run_swiglu_forward
from laoyao.kernels.launcher import set_tiles

ROW_COUNT = 256
RECIPE = load_recipe("laoyao-2b")
MODEL = RECIPE.model
results = []


class HopperDriver:
    """The part of Triton's CUDA driver that compilation needs."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_instead_of_launching(function, grid):
    """Replace `JITFunction.__getitem__`, which returns the function that launches a kernel."""

    def compile_kernel(*args, **kwargs):
        kernel = function.warmup(*args, grid=grid, **kwargs)
        results.append(
            {
                "name": kernel.name,
                "shared_memory": kernel.metadata.shared,
                "uses_wgmma": "wgmma" in kernel.asm["ptx"],
                "cubin_bytes": len(kernel.asm["cubin"]),
            }
        )

    return compile_kernel


def create_tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def create_rows(width, fp8):
    if not fp8:
        return Operand(create_tensor(ROW_COUNT, width))
    return Operand(create_tensor(ROW_COUNT, width, dtype=torch.float8_e4m3fn), torch.ones(ROW_COUNT, 1))


def create_weights(out_features, in_features, fp8):
    """Return the operands of the forward and the backward pass."""
    if not fp8:
        weights = create_tensor(1, out_features, in_features)
        return Operand(weights), Operand(weights.mT)
    shapes = [(1, out_features, in_features), (1, in_features, out_features)]
    return [Operand(create_tensor(*shape, dtype=torch.float8_e4m3fn), torch.ones(())) for shape in shapes]


def compile_mlp_kernels(fp8):
    hidden_size = MODEL.hidden_size
    ffn_size = MODEL.expert_size
    group_ends = torch.tensor([ROW_COUNT], dtype=torch.int32)
    routing_weights = torch.ones(ROW_COUNT)
    fc1, fc1_transposed = create_weights(2 * ffn_size, hidden_size, fp8)
    fc2, fc2_transposed = create_weights(hidden_size, ffn_size, fp8)
    gate_up, _ = run_swiglu_forward(create_rows(hidden_size, fp8), fc1, group_ends, routing_weights, torch.bfloat16)
    run_grouped_gemm(create_rows(ffn_size, fp8), fc2, group_ends, torch.bfloat16)
    run_swiglu_backward(create_rows(hidden_size, fp8), fc2_transposed, group_ends, routing_weights, gate_up)
    run_grouped_gemm(create_rows(2 * ffn_size, fp8), fc1_transposed, group_ends, torch.bfloat16)
    if not fp8:
        grad_fc1 = create_tensor(1, 2 * ffn_size, hidden_size, dtype=torch.float32)
        accumulate_weight_gradient(grad_fc1, gate_up, create_tensor(ROW_COUNT, hidden_size), group_ends)


def compile_attention_kernels():
    query = create_tensor(ROW_COUNT, MODEL.attention_heads, MODEL.head_dim).requires_grad_()
    key = create_tensor(ROW_COUNT, MODEL.query_groups, MODEL.head_dim)
    cu_seqlens = torch.tensor([0, ROW_COUNT], dtype=torch.int32)
    compute_document_attention(query, key, key, cu_seqlens).sum().backward()


def compile_loss_kernel():
    labels = torch.zeros(1, 1, dtype=torch.long)
    compute_cross_entropy_in_place(create_tensor(1, RECIPE.padded_vocab_size), labels, MODEL.vocab_size)


triton.runtime.driver.set_active(HopperDriver())
JITFunction.__getitem__ = compile_instead_of_launching
for candidates in zip(*TILE_CANDIDATES.values(), strict=True):
    set_tiles(dict(zip(TILE_CANDIDATES, candidates, strict=True)))
    compile_mlp_kernels(fp8=False)
    compile_mlp_kernels(fp8=True)
    compile_attention_kernels()
    compile_loss_kernel()
print(json.dumps(results))
