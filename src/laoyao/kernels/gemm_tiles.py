"""The tiling, the main loop and the operands that the grouped GEMM kernels share.

A grouped GEMM multiplies each group of consecutive rows by that group's weight matrix: C[rows] = A[rows] @ B[group]^T.
In an MoE layer a group is an expert, and its rows are the tokens routed to it. A dense MLP is a single group.

- A is [M, K], the inputs. B is [group_count, N, K], the weights, as in `nn.Linear`. C is [M, N].
- `group_ends` is [group_count], int32: the exclusive end row of each group. All but the last must be multiples of
  ROW_BLOCK_SIZE, so that no tile of C spans two groups. The last must equal M.
- A program computes [BLOCK_M, BLOCK_N] tiles of C, in steps of BLOCK_K along K. `tile_m` and `tile_n` are a tile's
  coordinates, and `start_m` and `start_n` its first row and column.
- The *epilogue* is the work on a finished fp32 tile before it is stored: dequantization, an activation, a cast.

The kernels that compute such a C start with the same six arguments, which `create_gemm_arguments` returns.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

ROW_BLOCK_SIZE = 128  # BLOCK_M
BLOCK_K_BYTES = 128  # BLOCK_K is 64 elements in bf16, and 128 in FP8
INTERPRETER_PROGRAM_COUNT = 3  # the size of a persistent grid on a CPU, with TRITON_INTERPRET=1


class Operand(NamedTuple):
    """A GEMM operand. In FP8 it represents `values * scales`, with one scale per row of A and one for all of B."""

    values: Tensor
    scales: Tensor | None = None


class GemmArguments(NamedTuple):
    """The leading arguments of a kernel that computes tiles of C."""

    a_desc: TensorDescriptor
    b_desc: TensorDescriptor
    tile_groups: Tensor  # [ceil(M / BLOCK_M)], the group of each `tile_m`
    a_scales: Tensor | None  # [M, 1] in FP8
    b_scale: Tensor | None  # a scalar in FP8
    row_count: int  # M


@triton.jit
def get_tile_coordinates(tile_id, tile_count_m, tile_count_n):
    """Map a linear `tile_id` to (tile_m, tile_n), in the swizzled order of Triton's matmul tutorial.

    Tiles are numbered column by column within bands of SWIZZLE_M tile rows (the tutorial's GROUP_SIZE_M), so that
    programs that run at the same time share their operands in the L2 cache.
    """
    SWIZZLE_M: tl.constexpr = 8
    first_tile_m = tile_id // (SWIZZLE_M * tile_count_n) * SWIZZLE_M
    band_height = tl.minimum(tile_count_m - first_tile_m, SWIZZLE_M)
    index_in_band = tile_id % (SWIZZLE_M * tile_count_n)
    return first_tile_m + index_in_band % band_height, index_in_band // band_height


@triton.jit
def split_columns(tile):
    """Split a [rows, columns] tile into its left and right halves."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def load_row_factors(factors_ptr, start_m, M, BLOCK_M: tl.constexpr):
    """Load one value for each row of a tile from `factors_ptr` [M], as an fp32 column [BLOCK_M, 1]."""
    row_indices = start_m + tl.arange(0, BLOCK_M)
    return tl.load(factors_ptr + row_indices, row_indices < M, other=0.0).to(tl.float32)[:, None]


@triton.jit
def compute_tile(
    a_desc, b_desc, group, start_m, start_n, K: tl.constexpr, BLOCK_N: tl.constexpr, B_IS_TRANSPOSED: tl.constexpr
):
    """Run the main loop over K, and return the fp32 tile [BLOCK_M, BLOCK_N] of C at (start_m, start_n).

    With B_IS_TRANSPOSED, `b_desc` describes [group_count, K, N] instead of [group_count, N, K].
    """
    BLOCK_K: tl.constexpr = a_desc.block_shape[1]
    BLOCK_M: tl.constexpr = a_desc.block_shape[0]
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for tile_k in range(tl.cdiv(K, BLOCK_K)):
        if B_IS_TRANSPOSED:
            b = b_desc.load([group, tile_k * BLOCK_K, start_n]).reshape(BLOCK_K, BLOCK_N)
        else:
            b = b_desc.load([group, start_n, tile_k * BLOCK_K]).reshape(BLOCK_N, BLOCK_K).T
        a = a_desc.load([start_m, tile_k * BLOCK_K])
        accumulator = tl.dot(a, b, accumulator)
    return accumulator


@triton.jit
def dequantize_tile(accumulator, a_scales_ptr, b_scale_ptr, start_m, M):
    """Multiply a tile of C by the scales of its FP8 operands. Without scales, return it unchanged."""
    if a_scales_ptr is not None:
        accumulator *= load_row_factors(a_scales_ptr, start_m, M, accumulator.shape[0]) * tl.load(b_scale_ptr)
    return accumulator


def create_descriptor(tensor: Tensor, *block_shape: int) -> TensorDescriptor:
    """Describe `tensor` in tiles of `block_shape`."""
    return TensorDescriptor.from_tensor(tensor, list(block_shape))


def is_transposed(weights: Tensor) -> bool:
    """Return whether `weights` [group_count, N, K] is a view of memory that is laid out as [group_count, K, N]."""
    return weights.stride(2) != 1


def create_gemm_arguments(
    inputs: Operand, weights: Operand, group_ends: Tensor, block_n: int, matrices_per_tile: int = 1
) -> GemmArguments:
    """Return a kernel's leading arguments for A = `inputs` and B = `weights`.

    A tile of C takes `block_n` columns from each of `matrices_per_tile` consecutive matrices of B.
    """
    row_count = len(inputs.values)
    block_k = BLOCK_K_BYTES // inputs.values.element_size()
    tile_starts = torch.arange(0, row_count, ROW_BLOCK_SIZE, dtype=group_ends.dtype, device=group_ends.device)
    tile_groups = torch.bucketize(tile_starts, group_ends, right=True, out_int32=True)
    if is_transposed(weights.values):  # a descriptor's last dimension must be contiguous
        b_desc = create_descriptor(weights.values.mT, 1, block_k, block_n)
    else:
        b_desc = create_descriptor(weights.values, matrices_per_tile, block_n, block_k)
    a_desc = create_descriptor(inputs.values, ROW_BLOCK_SIZE, block_k)
    return GemmArguments(a_desc, b_desc, tile_groups, inputs.scales, weights.scales, row_count)


def get_persistent_grid(device: torch.device) -> tuple[int]:
    """Return the grid of a persistent kernel: one program per streaming multiprocessor (SM), which loops over tiles."""
    if device.type != "cuda":
        return (INTERPRETER_PROGRAM_COUNT,)
    return (torch.cuda.get_device_properties(device).multi_processor_count,)
