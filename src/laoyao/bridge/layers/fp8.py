"""FP8 GEMMs for the `torch` layers, on `torch._scaled_mm`, with per-tensor scales from the current values."""

import itertools
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from laoyao.utils.autograd import AutogradContext

FORWARD_DTYPE = torch.float8_e4m3fn  # activations and weights
GRADIENT_DTYPE = torch.float8_e5m2
REDUCTION_ALIGNMENT = 16  # an FP8 GEMM's reduction dimension must be a multiple of this


def quantize_tensor(tensor: Tensor, dtype: torch.dtype, dim: int | None = None) -> tuple[Tensor, Tensor]:
    """Return `quantized` in `dtype` and an fp32 `scale`, such that `quantized * scale` approximates `tensor`.

    The scale is a scalar. If `dim` is given, the maximum is taken along it only: `dim=1` gives one scale per row.
    """
    dtype_max = torch.finfo(dtype).max
    magnitudes = tensor.abs()
    amax = magnitudes.amax() if dim is None else magnitudes.amax(dim, keepdim=True)
    scale = amax.float().clamp(min=1e-20) / dtype_max
    return (tensor.float() * scale.reciprocal()).clamp(-dtype_max, dtype_max).to(dtype), scale


_quantize_compiled = torch.compile(quantize_tensor, dynamic=True)


class QuantizedWeights(NamedTuple):
    """Weights [group_count, out_features, in_features] in FP8, with one scale for all groups."""

    values: Tensor
    transposed: Tensor  # a contiguous copy for the backward pass: an FP8 GEMM needs a contiguous reduction dimension
    scale: Tensor


@torch.compile(dynamic=False)
def _quantize_and_transpose(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values, scale = quantize_tensor(weights, FORWARD_DTYPE)
    return values, values.mT.contiguous(), scale


class QuantizedWeightCache:
    """Quantizes each weight once for all micro-batches of a step. Outside a step, it quantizes on every call.

    The optimizer writes to the weights without incrementing their version counters, so a change cannot be detected.
    """

    def __init__(self) -> None:
        self._entries: dict[int, QuantizedWeights] | None = None  # by the address of the weights

    def begin_step(self) -> None:
        """Start caching. No weight may change between its first use and `end_step`."""
        self._entries = {}

    def end_step(self) -> None:
        """Stop caching, and free the quantized weights."""
        self._entries = None

    def quantize_weights(self, weights: Tensor) -> QuantizedWeights:
        """Return `weights` [group_count, out_features, in_features] in FP8."""
        entries = {} if self._entries is None else self._entries
        address = weights.data_ptr()
        if address not in entries:
            entries[address] = QuantizedWeights(*_quantize_and_transpose(weights.detach()))
        return entries[address]


weight_cache = QuantizedWeightCache()


@torch.compile(dynamic=True)
def _transpose_bytes(matrix: Tensor, padding: int) -> Tensor:
    return F.pad(matrix.T, (0, padding)).contiguous()


def _transpose_and_pad(matrix: Tensor) -> Tensor:
    """Return a contiguous transpose, zero-padded: an FP8 GEMM needs an aligned reduction dimension in last position."""
    padding = -len(matrix) % REDUCTION_ALIGNMENT
    return _transpose_bytes(matrix.view(torch.uint8), padding).view(matrix.dtype)


def _run_scaled_gemm(left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, output: Tensor) -> None:
    """Write `left` [M, K] @ `right` [N, K]^T, times both scales, to `output` [M, N]."""
    torch._scaled_mm(left, right.T, left_scale, right_scale, out_dtype=output.dtype, out=output)


class _Fp8GemmContext(AutogradContext, Protocol):
    rows_by_group: dict[int, slice]  # without the empty groups


class _Fp8GroupedGemm(torch.autograd.Function):
    """The autograd function of `run_fp8_grouped_gemm`, which documents the shapes.

    Group g has the rows from `group_bounds[g]` up to `group_bounds[g + 1]`.
    """

    @staticmethod
    def forward(ctx: _Fp8GemmContext, inputs: Tensor, weights: Tensor, group_bounds: list[int]) -> Tensor:
        output = inputs.new_empty(len(inputs), weights.shape[1])
        inputs_fp8, input_scale = _quantize_compiled(inputs.detach(), FORWARD_DTYPE)
        weights_fp8, weights_transposed, weight_scale = weight_cache.quantize_weights(weights)
        ctx.rows_by_group = {
            group: slice(start, end)
            for group, (start, end) in enumerate(itertools.pairwise(group_bounds))
            if start < end
        }
        for group, rows in ctx.rows_by_group.items():
            _run_scaled_gemm(inputs_fp8[rows], weights_fp8[group], input_scale, weight_scale, output[rows])
        ctx.save_for_backward(inputs_fp8, input_scale, weights_transposed, weight_scale)
        return output

    @staticmethod
    def backward(ctx: _Fp8GemmContext, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs_fp8, input_scale, weights_transposed, weight_scale = ctx.saved_tensors
        grad_inputs = grad_output.new_empty(inputs_fp8.shape)
        grad_weights = grad_output.new_zeros(weights_transposed.mT.shape)
        grad_output_fp8, grad_scale = _quantize_compiled(grad_output.contiguous(), GRADIENT_DTYPE)
        for group, rows in ctx.rows_by_group.items():
            _run_scaled_gemm(
                grad_output_fp8[rows], weights_transposed[group], grad_scale, weight_scale, grad_inputs[rows]
            )
            _run_scaled_gemm(
                _transpose_and_pad(grad_output_fp8[rows]),
                _transpose_and_pad(inputs_fp8[rows]),
                grad_scale,
                input_scale,
                grad_weights[group],
            )
        return grad_inputs, grad_weights, None


def run_fp8_grouped_gemm(inputs: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
    """Multiply each group's rows by its transposed weights in FP8.

    Args:
        inputs: [row_count, in_features].
        weights: [group_count, out_features, in_features].
        group_ends: [group_count], the exclusive end row of each group.

    Returns:
        [row_count, out_features].
    """
    if len(inputs) == 0:  # an empty tensor has no maximum to scale by, but the weights still need a gradient
        return inputs @ weights[0].T
    return _Fp8GroupedGemm.apply(inputs, weights, [0, *group_ends.tolist()])


class _Fp8LinearMixin:
    """Replaces the forward pass of a Megatron linear layer that has no bias and no tensor parallelism."""

    weight: Tensor

    def forward(self, input_: Tensor, *_args: object, **_kwargs: object) -> tuple[Tensor, None]:
        inputs = input_.flatten(0, -2).contiguous()
        output = _Fp8GroupedGemm.apply(inputs, self.weight[None], [0, len(inputs)])
        return output.view(*input_.shape[:-1], -1), None


class Fp8ColumnLinear(_Fp8LinearMixin, ColumnParallelLinear):
    """A `ColumnParallelLinear` whose GEMMs are in FP8."""


class Fp8RowLinear(_Fp8LinearMixin, RowParallelLinear):
    """A `RowParallelLinear` whose GEMMs are in FP8."""
