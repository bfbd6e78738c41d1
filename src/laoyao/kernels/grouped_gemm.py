"""The grouped GEMM and its weight gradient. `gemm_tiles` defines the operands and the notation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from laoyao.config.tiles import TileConfig, TiledKernel
from laoyao.kernels.gemm_tiles import (
    ROW_BLOCK_SIZE,
    Operand,
    compute_tile,
    create_descriptor,
    create_gemm_arguments,
    dequantize_tile,
    get_persistent_grid,
    get_tile_coordinates,
    is_transposed,
    split_columns,
)
from laoyao.kernels.launcher import launch_kernel

WEIGHT_GRADIENT_ROW_STEP = 64  # BLOCK_M of `_weight_gradient_kernel`


@triton.jit
def _grouped_gemm_kernel(
    a_desc,
    b_desc,
    tile_groups_ptr,
    a_scales_ptr,
    b_scale_ptr,
    M,
    c_desc,
    N: tl.constexpr,
    K: tl.constexpr,
    B_IS_TRANSPOSED: tl.constexpr,
):
    """Write C [M, N] = A [M, K] @ B[group]^T.

    Grid: persistent, so program p computes the tiles p, p + num_programs, and so on. A tile is stored in two halves,
    each of the block shape of `c_desc`.
    """
    BLOCK_M: tl.constexpr = c_desc.block_shape[0]
    BLOCK_N: tl.constexpr = 2 * c_desc.block_shape[1]
    tile_count_m = tl.cdiv(M, BLOCK_M)
    tile_count_n = tl.cdiv(N, BLOCK_N)
    # In the epilogue, `epilogue_tile_id` equals `tile_id`. It is a separate variable so that the epilogue has no data
    # dependency on `tile_id`, which lets the compiler overlap the next tile's loads with this tile's stores.
    epilogue_tile_id = tl.program_id(0) - tl.num_programs(0)
    for tile_id in tl.range(tl.program_id(0), tile_count_m * tile_count_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = get_tile_coordinates(tile_id, tile_count_m, tile_count_n)
        group = tl.load(tile_groups_ptr + tile_m)
        accumulator = compute_tile(
            a_desc, b_desc, group, tile_m * BLOCK_M, tile_n * BLOCK_N, K, BLOCK_N, B_IS_TRANSPOSED
        )

        epilogue_tile_id += tl.num_programs(0)
        tile_m, tile_n = get_tile_coordinates(epilogue_tile_id, tile_count_m, tile_count_n)
        start_m = tile_m * BLOCK_M
        accumulator = dequantize_tile(accumulator, a_scales_ptr, b_scale_ptr, start_m, M)
        left_half, right_half = split_columns(accumulator.to(c_desc.dtype))
        start_n = tile_n * BLOCK_N
        c_desc.store([start_m, start_n], left_half)
        c_desc.store([start_m, start_n + BLOCK_N // 2], right_half)


@triton.jit
def _weight_gradient_kernel(grad_c_desc, a_desc, grad_b_ptr, group_ends_ptr, N: tl.constexpr, K: tl.constexpr):
    """Add dC[rows]^T @ A[rows] to dB[group], where dC is [M, N], A is [M, K] and dB is [group_count, N, K] in fp32.

    Grid: (ceil(N / BLOCK_N) * ceil(K / BLOCK_K), group_count). The letters keep their meaning from the forward pass,
    so a program computes one [BLOCK_N, BLOCK_K] tile of dB, and reduces over its group's rows in steps of BLOCK_M.
    """
    BLOCK_M: tl.constexpr = a_desc.block_shape[0]
    BLOCK_N: tl.constexpr = grad_c_desc.block_shape[1]
    BLOCK_K: tl.constexpr = a_desc.block_shape[1]
    group = tl.program_id(1)
    tile_n, tile_k = get_tile_coordinates(tl.program_id(0), tl.cdiv(N, BLOCK_N), tl.cdiv(K, BLOCK_K))
    accumulator = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    group_start = tl.load(group_ends_ptr + group - 1, group > 0, other=0)
    group_end = tl.load(group_ends_ptr + group)
    for start_m in range(group_start, group_end, BLOCK_M):
        grad_c_transposed = grad_c_desc.load([start_m, tile_n * BLOCK_N]).T
        a = a_desc.load([start_m, tile_k * BLOCK_K])
        accumulator = tl.dot(grad_c_transposed, a, accumulator)

    n_indices = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k_indices = tile_k * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    tile_ptrs = grad_b_ptr + group.to(tl.int64) * (N * K) + (n_indices * K + k_indices)
    # `atomic_add` avoids a separate load of the old value. Each element has one writer, so the result is deterministic.
    tl.atomic_add(tile_ptrs, accumulator, (n_indices < N) & (k_indices < K), sem="relaxed")


def run_grouped_gemm(inputs: Operand, weights: Operand, group_ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply each group's rows of `inputs` [M, K] by its transposed `weights` [group_count, N, K]; return [M, N]."""
    _, out_features, in_features = weights.values.shape
    output = inputs.values.new_empty(len(inputs.values), out_features, dtype=dtype)

    def launch_with_config(config: TileConfig) -> None:
        _grouped_gemm_kernel[get_persistent_grid(output.device)](
            *create_gemm_arguments(inputs, weights, group_ends, config.block_n),
            create_descriptor(output, ROW_BLOCK_SIZE, config.block_n // 2),
            N=out_features,
            K=in_features,
            B_IS_TRANSPOSED=is_transposed(weights.values),
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    launch_kernel(TiledKernel.GROUPED_GEMM, launch_with_config)
    return output


def accumulate_weight_gradient(grad_weights: Tensor, grad_output: Tensor, inputs: Tensor, group_ends: Tensor) -> None:
    """Add the weight gradient of a grouped GEMM to the fp32 `grad_weights` [group_count, N, K].

    `grad_output` is [M, N] and `inputs` is [M, K].
    """
    group_count, out_features, in_features = grad_weights.shape

    def launch_with_config(config: TileConfig) -> None:
        tiles_per_group = triton.cdiv(out_features, config.block_m) * triton.cdiv(in_features, config.block_n)
        _weight_gradient_kernel[tiles_per_group, group_count](
            create_descriptor(grad_output, WEIGHT_GRADIENT_ROW_STEP, config.block_m),
            create_descriptor(inputs, WEIGHT_GRADIENT_ROW_STEP, config.block_n),
            grad_weights,
            group_ends,
            N=out_features,
            K=in_features,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    launch_kernel(TiledKernel.WEIGHT_GRADIENT, launch_with_config)
