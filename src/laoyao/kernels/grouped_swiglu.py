"""Grouped GEMMs with SwiGLU, or its backward pass, in the epilogue. `gemm_tiles` defines the operands and the notation.

An expert computes the following, where fc1 stacks the gate and up projections (w1 and w3 in torchtitan) and fc2 is the
down projection (w2):

    gate, up = split(inputs @ fc1^T)
    activation = silu(gate) * up * routing_weight
    output = activation @ fc2^T

In both kernels N is the width of the activation (ffn_size), and K is hidden_size.
"""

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
    load_row_factors,
    split_columns,
)
from laoyao.kernels.launcher import launch_kernel


@triton.jit
def _swiglu_forward_kernel(
    a_desc,
    b_desc,
    tile_groups_ptr,
    a_scales_ptr,
    b_scale_ptr,
    M,
    gate_desc,
    up_desc,
    activation_desc,
    routing_weights_ptr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Write gate, up and the activation, each [M, N], for the inputs A [M, K].

    B is fc1 as [2 * group_count, N, K]: each group's gate matrix, then its up matrix. One load takes BLOCK_N rows of
    both, so the accumulator is [BLOCK_M, 2 * BLOCK_N], and has the same columns of gate and of up side by side.

    Grid: persistent, so program p computes the tiles p, p + num_programs, and so on.
    """
    BLOCK_M: tl.constexpr = gate_desc.block_shape[0]
    BLOCK_N: tl.constexpr = gate_desc.block_shape[1]
    tile_count_m = tl.cdiv(M, BLOCK_M)
    tile_count_n = tl.cdiv(N, BLOCK_N)
    # As in `grouped_gemm`, a separate counter lets the next tile's loads overlap this tile's stores.
    epilogue_tile_id = tl.program_id(0) - tl.num_programs(0)
    for tile_id in tl.range(tl.program_id(0), tile_count_m * tile_count_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = get_tile_coordinates(tile_id, tile_count_m, tile_count_n)
        gate_matrix_index = 2 * tl.load(tile_groups_ptr + tile_m)
        accumulator = compute_tile(
            a_desc, b_desc, gate_matrix_index, tile_m * BLOCK_M, tile_n * BLOCK_N, K, 2 * BLOCK_N, B_IS_TRANSPOSED=False
        )

        epilogue_tile_id += tl.num_programs(0)
        tile_m, tile_n = get_tile_coordinates(epilogue_tile_id, tile_count_m, tile_count_n)
        start_m = tile_m * BLOCK_M
        gate, up = split_columns(dequantize_tile(accumulator, a_scales_ptr, b_scale_ptr, start_m, M))
        start_n = tile_n * BLOCK_N
        gate_desc.store([start_m, start_n], gate.to(gate_desc.dtype))
        up_desc.store([start_m, start_n], up.to(gate_desc.dtype))
        activation = gate * tl.sigmoid(gate) * up * load_row_factors(routing_weights_ptr, start_m, M, BLOCK_M)
        activation_desc.store([start_m, start_n], activation.to(gate_desc.dtype))


@triton.jit
def _backpropagate_subtile(
    grad_activation, routing_weights, gate_desc, up_desc, grad_gate_desc, grad_up_desc, start_m, start_n
):
    """Store the gradients of gate and up for one subtile, and return its term [BLOCK_M] of grad_routing_weights."""
    gate = gate_desc.load([start_m, start_n]).to(tl.float32)
    up = up_desc.load([start_m, start_n]).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    grad_swiglu = grad_activation * routing_weights
    grad_up_desc.store([start_m, start_n], (grad_swiglu * silu).to(gate_desc.dtype))
    grad_silu = grad_swiglu * up
    silu_derivative = sigmoid + silu * (1 - sigmoid)
    grad_gate_desc.store([start_m, start_n], (grad_silu * silu_derivative).to(gate_desc.dtype))
    return tl.sum(grad_activation * silu * up, 1)


@triton.jit
def _swiglu_backward_kernel(
    a_desc,
    b_desc,
    tile_groups_ptr,
    a_scales_ptr,
    b_scale_ptr,
    M,
    gate_desc,
    up_desc,
    grad_gate_desc,
    grad_up_desc,
    routing_weights_ptr,
    partial_grad_routing_weights_ptr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Write the gradients of gate and up, each [M, N], and partial sums of the gradient of the routing weights.

    A is grad_output [M, K] and B is fc2^T, so a tile of C is the gradient of the activation, which is never stored.
    The epilogue processes it in four subtiles, to fit in the registers. The gradient of a routing weight is a sum over
    N, and each `tile_n` writes its term to one row of `partial_grad_routing_weights_ptr` [ceil(N / BLOCK_N), M].

    Grid: (ceil(M / BLOCK_M) * ceil(N / BLOCK_N),), one program per tile.
    """
    BLOCK_M: tl.constexpr = gate_desc.block_shape[0]
    SUBTILE_N: tl.constexpr = gate_desc.block_shape[1]
    BLOCK_N: tl.constexpr = 4 * SUBTILE_N
    tile_m, tile_n = get_tile_coordinates(tl.program_id(0), tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N))
    start_m = tile_m * BLOCK_M
    start_n = tile_n * BLOCK_N
    group = tl.load(tile_groups_ptr + tile_m)
    # The last argument is B_IS_TRANSPOSED: fc2^T is a transposed view in bf16 (`b_scale_ptr` is None), and a
    # contiguous copy in FP8.
    accumulator = compute_tile(a_desc, b_desc, group, start_m, start_n, K, BLOCK_N, b_scale_ptr is None)

    left_half, right_half = split_columns(dequantize_tile(accumulator, a_scales_ptr, b_scale_ptr, start_m, M))
    subtiles = split_columns(left_half) + split_columns(right_half)  # a tuple of four
    routing_weights = load_row_factors(routing_weights_ptr, start_m, M, BLOCK_M)
    grad_routing_weights = tl.zeros([BLOCK_M], tl.float32)
    for subtile_index in tl.static_range(4):
        grad_routing_weights += _backpropagate_subtile(
            subtiles[subtile_index],
            routing_weights,
            gate_desc,
            up_desc,
            grad_gate_desc,
            grad_up_desc,
            start_m,
            start_n + subtile_index * SUBTILE_N,
        )
    row_indices = start_m + tl.arange(0, BLOCK_M)
    tl.store(partial_grad_routing_weights_ptr + tile_n * M + row_indices, grad_routing_weights, row_indices < M)


def run_swiglu_forward(
    inputs: Operand, fc1: Operand, group_ends: Tensor, routing_weights: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Apply each group's fc1 and SwiGLU to its rows.

    Args:
        inputs: [row_count, hidden_size].
        fc1: [group_count, 2 * ffn_size, hidden_size].
        group_ends: [group_count], the exclusive end row of each group.
        routing_weights: [row_count].
        dtype: The dtype of both results.

    Returns:
        gate_up [row_count, 2 * ffn_size], which the backward pass needs, and the activation [row_count, ffn_size].
    """
    row_count = len(inputs.values)
    matrices = fc1.values.unflatten(1, (2, -1)).flatten(0, 1)
    _, ffn_size, hidden_size = matrices.shape
    gate_up = inputs.values.new_empty(row_count, 2 * ffn_size, dtype=dtype)
    activation = inputs.values.new_empty(row_count, ffn_size, dtype=dtype)
    gate, up = gate_up.chunk(2, dim=1)

    def launch_with_config(config: TileConfig) -> None:
        block_n = config.block_n
        _swiglu_forward_kernel[get_persistent_grid(gate_up.device)](
            *create_gemm_arguments(inputs, Operand(matrices, fc1.scales), group_ends, block_n, matrices_per_tile=2),
            create_descriptor(gate, ROW_BLOCK_SIZE, block_n),
            create_descriptor(up, ROW_BLOCK_SIZE, block_n),
            create_descriptor(activation, ROW_BLOCK_SIZE, block_n),
            routing_weights,
            N=ffn_size,
            K=hidden_size,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )

    launch_kernel(TiledKernel.SWIGLU_FORWARD, launch_with_config)
    return gate_up, activation


def run_swiglu_backward(
    grad_output: Operand, fc2_transposed: Operand, group_ends: Tensor, routing_weights: Tensor, gate_up: Tensor
) -> tuple[Tensor, Tensor]:
    """Backpropagate the gradient of the experts' output through fc2 and SwiGLU.

    Args:
        grad_output: [row_count, hidden_size].
        fc2_transposed: [group_count, ffn_size, hidden_size].
        group_ends: [group_count], the exclusive end row of each group.
        routing_weights: [row_count].
        gate_up: [row_count, 2 * ffn_size], from `run_swiglu_forward`.

    Returns:
        The gradients of `gate_up` and, in fp32, of `routing_weights`.
    """
    row_count = len(gate_up)
    _, ffn_size, hidden_size = fc2_transposed.values.shape
    tile_count_m = triton.cdiv(row_count, ROW_BLOCK_SIZE)
    grad_gate_up = torch.empty_like(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    grad_gate, grad_up = grad_gate_up.chunk(2, dim=1)

    def launch_with_config(config: TileConfig) -> Tensor:
        block_n = config.block_n
        subtile_n = block_n // 4
        tile_count_n = triton.cdiv(ffn_size, block_n)
        partial_grad_routing_weights = gate_up.new_empty(tile_count_n, row_count, dtype=torch.float32)
        _swiglu_backward_kernel[(tile_count_m * tile_count_n,)](
            *create_gemm_arguments(grad_output, fc2_transposed, group_ends, block_n),
            create_descriptor(gate, ROW_BLOCK_SIZE, subtile_n),
            create_descriptor(up, ROW_BLOCK_SIZE, subtile_n),
            create_descriptor(grad_gate, ROW_BLOCK_SIZE, subtile_n),
            create_descriptor(grad_up, ROW_BLOCK_SIZE, subtile_n),
            routing_weights,
            partial_grad_routing_weights,
            N=ffn_size,
            K=hidden_size,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
        )
        return partial_grad_routing_weights.sum(dim=0)

    grad_routing_weights = launch_kernel(TiledKernel.SWIGLU_BACKWARD, launch_with_config)
    return grad_gate_up, grad_routing_weights
