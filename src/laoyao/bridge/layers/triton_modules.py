"""Attention, dense MLPs and experts that train on the Triton kernels, for Hopper and later GPUs."""

from typing import NamedTuple, Protocol

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from laoyao.bridge.layers.attention import FusedSelfAttention
from laoyao.bridge.layers.fp8 import FORWARD_DTYPE, quantize_tensor, weight_cache
from laoyao.bridge.layers.moe import GroupedExperts
from laoyao.kernels.attention import compute_document_attention
from laoyao.kernels.gemm_tiles import ROW_BLOCK_SIZE, Operand
from laoyao.kernels.grouped_gemm import accumulate_weight_gradient, run_grouped_gemm
from laoyao.kernels.grouped_swiglu import run_swiglu_backward, run_swiglu_forward


@torch.compile(dynamic=False)
def _quantize_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    return quantize_tensor(rows, FORWARD_DTYPE, dim=1)


def _create_row_operand(rows: Tensor, fp8: bool) -> Operand:
    return Operand(*_quantize_rows(rows)) if fp8 else Operand(rows)


def _view_as_groups(weights: Tensor) -> Tensor:
    """Return `weights` as [group_count, out_features, in_features]. A dense layer's matrix is a single group."""
    return weights.detach().view(-1, *weights.shape[-2:])


def _create_weight_operands(weights: Tensor, fp8: bool) -> tuple[Operand, Operand]:
    """Return the operand of the forward pass, and its transpose for the backward pass."""
    weights = _view_as_groups(weights)
    if not fp8:
        return Operand(weights), Operand(weights.mT)
    quantized, quantized_transposed, scale = weight_cache.quantize_weights(weights)
    return Operand(quantized, scale), Operand(quantized_transposed, scale)


def _compute_weight_gradient(weights: Tensor, grad_output: Tensor, inputs: Tensor, group_ends: Tensor) -> Tensor:
    """Return the gradient of `weights` for autograd.

    If Megatron has attached an fp32 gradient buffer, `main_grad`, the kernel adds to that directly. The returned tensor
    is then an uninitialized placeholder, which Megatron's DDP hook ignores because of `grad_added_to_main_grad`.
    """
    main_grad = getattr(weights, "main_grad", None)
    if main_grad is not None and main_grad.dtype == torch.float32:
        accumulate_weight_gradient(_view_as_groups(main_grad), grad_output, inputs, group_ends)
        vars(weights).update(grad_added_to_main_grad=True)
        return torch.empty_like(weights)

    grad_weights = torch.zeros_like(weights, dtype=torch.float32)
    accumulate_weight_gradient(_view_as_groups(grad_weights), grad_output, inputs, group_ends)
    vars(weights).update(grad_added_to_main_grad=False)
    return grad_weights.to(weights.dtype)


class _SavedWeights(NamedTuple):
    """One projection's parameter, and its operand for the backward pass."""

    parameter: Tensor
    transposed: Operand


class _GroupedMlpContext(Protocol):
    """Attributes instead of `save_for_backward`, so that the backward pass can free each tensor after its last use."""

    inputs: Tensor
    routing_weights: Tensor
    gate_up: Tensor
    activation: Tensor
    fc1: _SavedWeights
    fc2: _SavedWeights
    group_ends: Tensor
    fp8: bool


class _GroupedMlp(torch.autograd.Function):
    """One SwiGLU MLP for each group of rows of `inputs` [row_count, hidden_size]; see `kernels.grouped_swiglu`.

    With `fp8`, the forward GEMMs and the input gradients are in FP8. The weight gradients never are.
    """

    @staticmethod
    def forward(
        ctx: _GroupedMlpContext,
        inputs: Tensor,
        routing_weights: Tensor,
        fc1: Tensor,
        fc2: Tensor,
        group_ends: Tensor,
        fp8: bool,
    ) -> Tensor:
        inputs = inputs.detach()
        fc1_operand, fc1_transposed = _create_weight_operands(fc1, fp8)
        fc2_operand, fc2_transposed = _create_weight_operands(fc2, fp8)
        gate_up, activation = run_swiglu_forward(
            _create_row_operand(inputs, fp8), fc1_operand, group_ends, routing_weights, inputs.dtype
        )
        ctx.inputs = inputs
        ctx.routing_weights = routing_weights.detach()
        ctx.gate_up = gate_up
        ctx.activation = activation
        ctx.fc1 = _SavedWeights(fc1, fc1_transposed)
        ctx.fc2 = _SavedWeights(fc2, fc2_transposed)
        ctx.group_ends = group_ends
        ctx.fp8 = fp8
        return run_grouped_gemm(_create_row_operand(activation, fp8), fc2_operand, group_ends, inputs.dtype)

    @staticmethod
    def backward(ctx: _GroupedMlpContext, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, None, None]:
        grad_output = grad_output.contiguous()
        grad_fc2 = _compute_weight_gradient(ctx.fc2.parameter, grad_output, ctx.activation, ctx.group_ends)
        del ctx.activation

        grad_gate_up, grad_routing_weights = run_swiglu_backward(
            _create_row_operand(grad_output, ctx.fp8),
            ctx.fc2.transposed,
            ctx.group_ends,
            ctx.routing_weights,
            ctx.gate_up,
        )
        grad_routing_weights = grad_routing_weights.to(ctx.routing_weights.dtype)
        del ctx.gate_up, ctx.fc2, ctx.routing_weights

        grad_inputs = run_grouped_gemm(
            _create_row_operand(grad_gate_up, ctx.fp8), ctx.fc1.transposed, ctx.group_ends, ctx.inputs.dtype
        )
        grad_fc1 = _compute_weight_gradient(ctx.fc1.parameter, grad_gate_up, ctx.inputs, ctx.group_ends)
        del ctx.inputs, ctx.fc1, ctx.group_ends
        return grad_inputs, grad_routing_weights, grad_fc1, grad_fc2, None, None


class TritonExperts(GroupedExperts):
    """`GroupedExperts` that train on the Triton kernels.

    Those need padded rows, which `LocalMoE` creates only in training. Evaluation uses `F.grouped_mm`, without FP8.
    """

    row_multiple = ROW_BLOCK_SIZE

    def __init__(
        self,
        local_expert_count: int,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        fp8: bool,
        **_: object,
    ) -> None:
        super().__init__(local_expert_count, config, pg_collection, fused=True, fp8=False)
        self.fp8 = fp8

    def forward(self, inputs: Tensor, rows_per_expert: Tensor, routing_weights: Tensor) -> tuple[Tensor, None]:
        """Apply each expert to its rows, with the shapes of `GroupedExperts.forward`."""
        if not self.training:
            return super().forward(inputs, rows_per_expert, routing_weights)
        group_ends = rows_per_expert.cumsum(0, dtype=torch.int32)
        return _GroupedMlp.apply(inputs, routing_weights, self.linear_fc1, self.linear_fc2, group_ends, self.fp8), None


class TritonMLP(MLP):
    """A dense MLP that trains on the experts' kernels, as a single group whose routing weights are 1."""

    fp8 = False

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, None]:
        """Map `hidden_states` [seq, batch, hidden_size] to an output of that shape, and None for the bias."""
        if not self.training:
            return super().forward(hidden_states, *args, **kwargs)
        # The linear modules are never called, but Megatron waits for the parameter all-gather in their pre-hooks.
        for linear in (self.linear_fc1, self.linear_fc2):
            for hook in linear._forward_pre_hooks.values():
                hook(linear, ())
        inputs = hidden_states.flatten(0, 1).contiguous()
        routing_weights = inputs.new_ones(len(inputs))
        group_ends = inputs.new_full([1], len(inputs), dtype=torch.int32)
        output = _GroupedMlp.apply(
            inputs, routing_weights, self.linear_fc1.weight, self.linear_fc2.weight, group_ends, self.fp8
        )
        return output.view_as(hidden_states), None


class TritonFp8MLP(TritonMLP):
    """A `TritonMLP` whose forward GEMMs and input gradients are in FP8."""

    fp8 = True


class TritonAttention(FusedSelfAttention):
    """Self-attention that uses the Triton kernel for packed documents, and PyTorch's for full sequences."""

    def compute_core_attention(
        self, query: Tensor, key: Tensor, value: Tensor, packed_seq_params: PackedSeqParams | None
    ) -> Tensor:
        """Map `query`, `key` and `value` [batch, seq, heads, head_dim] to [seq, batch, hidden_size]."""
        if packed_seq_params is None:
            return super().compute_core_attention(query, key, value, packed_seq_params)
        batch_size, seq_length = query.shape[:2]
        output = compute_document_attention(
            query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), packed_seq_params.cu_seqlens_q
        )
        return output.view(batch_size, seq_length, -1).transpose(0, 1).contiguous()


class TritonCoreAttentionMixin:
    """Replaces the forward pass of Transformer Engine's core attention, for documents in its packed format."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _attention_mask: None,
        packed_seq_params: PackedSeqParams,
        **_: object,
    ) -> Tensor:
        """Map `query`, `key` and `value` [token_count, heads, head_dim] to [token_count, hidden_size]."""
        return compute_document_attention(query, key, value, packed_seq_params.cu_seqlens_q).flatten(1)
