"""fp32 inference on x86 through oneDNN. PyTorch's default, MKL, is 2 to 3 times slower on few rows and on AMD CPUs."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

IS_AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
BATCH_SIZE_HINT = 16  # the row count for which oneDNN chooses the weight layout

# `apply_linear` with a packed weight bound to it. It takes the inputs, and optionally `bias=`.
PackedLinear = Callable[..., Tensor]


def supports_tensor(tensor: Tensor) -> bool:
    """Return whether oneDNN is available for the device and dtype of `tensor`."""
    return IS_AVAILABLE and tensor.is_cpu and tensor.dtype == torch.float32


def apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` of `inputs` [..., row_count, in_features] without gradients, with oneDNN if supported."""
    if not supports_tensor(inputs):
        return F.linear(inputs, weight, bias)
    # oneDNN compiles and caches a kernel for every shape, so pad to one of four row counts per power of 2.
    row_count = inputs.shape[-2]
    row_multiple = 2 ** max(0, row_count.bit_length() - 3)
    padding_row_count = -row_count % row_multiple
    if padding_row_count:
        inputs = F.pad(inputs, (0, 0, 0, padding_row_count))
    outputs = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs[..., :row_count, :]


def pack_weights(module: torch.nn.Module, parameter_name: str) -> list[PackedLinear]:
    """Remove a parameter from `module`, and return a linear function in oneDNN's layout for each of its matrices.

    The parameter is [out_features, in_features], or [expert_count, out_features, in_features].
    """
    weight = getattr(module, parameter_name).detach()
    setattr(module, parameter_name, None)
    matrices = weight.view(-1, *weight.shape[-2:])
    packed_matrices = [torch.ops.mkldnn._reorder_linear_weight(matrix, BATCH_SIZE_HINT) for matrix in matrices]
    return [partial(apply_linear, weight=matrix) for matrix in packed_matrices]


def run_grouped_gemm(inputs: Tensor, expert_linears: Sequence[PackedLinear], group_offsets: Tensor) -> Tensor:
    """Apply each expert's linear function to its rows of `inputs` [row_count, in_features], which are sorted by expert.

    `group_offsets` [expert_count] is the exclusive end index of each expert's rows.
    """
    groups = inputs.tensor_split(group_offsets[:-1].tolist())
    return torch.cat([linear(group) for linear, group in zip(expert_linears, groups, strict=True) if len(group)])
