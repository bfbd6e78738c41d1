"""The MoE layer: experts as grouped GEMMs, and a token permutation that needs no device-to-host synchronization.

A token is routed to `top_k` experts. Each (token, expert) pair is an *assignment*, and becomes one *row* of the
experts' input. `LocalMoE` runs these steps:

1. Route: Megatron's router selects each token's experts, and their routing weights.
2. Permute: copy the tokens into rows that are sorted by expert, so that each expert's rows are contiguous.
3. Compute: `GroupedExperts` applies each expert's SwiGLU MLP to its rows, and scales them by the routing weights.
4. Unpermute: sum each token's `top_k` rows.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor

from laoyao.bridge.layers.fp8 import run_fp8_grouped_gemm
from laoyao.config.backend import ROW_MULTIPLE
from laoyao.utils.autograd import AutogradContext


@torch.compile
def _compute_swiglu(gate_up: Tensor, routing_weights: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (F.silu(gate) * up * routing_weights).to(gate_up.dtype)


@torch.compile
def _compute_swiglu_gradients(gate_up: Tensor, routing_weights: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    grad_swiglu = grad_output.float() * routing_weights
    silu = gate * sigmoid
    grad_gate = grad_swiglu * up * (sigmoid + silu * (1 - sigmoid))  # the last factor is the derivative of SiLU
    grad_up = grad_swiglu * silu
    grad_routing_weights = (grad_output * silu * up).sum(dim=1, keepdim=True)
    grad_gate_up = torch.cat([grad_gate.to(grad_output.dtype), grad_up.to(grad_output.dtype)], dim=1)
    return grad_gate_up, grad_routing_weights.to(routing_weights.dtype)


class _WeightedSwiGLU(torch.autograd.Function):
    """silu(gate) * up * routing_weights, for `gate_up` [row_count, 2 * ffn_size] and `routing_weights` [row_count, 1].

    Unlike Megatron's, its backward pass is a single kernel that writes no fp32 intermediate to memory.
    """

    @staticmethod
    def forward(ctx: AutogradContext, gate_up: Tensor, routing_weights: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up, routing_weights)
        return _compute_swiglu(gate_up.detach(), routing_weights.detach())

    @staticmethod
    def backward(ctx: AutogradContext, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate_up, routing_weights = ctx.saved_tensors
        return _compute_swiglu_gradients(gate_up.detach(), routing_weights.detach(), grad_output)


def _run_grouped_gemm(inputs: Tensor, weights: Tensor, group_ends: Tensor) -> Tensor:
    """Multiply each expert's rows of `inputs` by its `weights` [expert_count, out_features, in_features]."""
    return F.grouped_mm(inputs, weights.transpose(1, 2), offs=group_ends)


class GroupedExperts(MegatronModule):
    """This rank's experts, with their weights stacked. Checkpoints store them under Megatron's names.

    Attributes:
        linear_fc1: [local_expert_count, 2 * ffn_size, hidden_size], the gate and up projections (torchtitan's w1, w3).
        linear_fc2: [local_expert_count, hidden_size, ffn_size], the down projection (w2).
        grouped_gemm: The function (inputs, weights, group_ends) -> outputs. CPU inference overwrites this attribute.
        uses_fused_swiglu: Whether to use `_WeightedSwiGLU` instead of Megatron's `weighted_bias_swiglu_impl`.
        row_multiple: In training, `LocalMoE` adds padding so that each expert's rows start at a multiple of this.
    """

    row_multiple = ROW_MULTIPLE

    def __init__(
        self,
        local_expert_count: int,
        config: TransformerConfig,
        pg_collection: ProcessGroupCollection,
        fused: bool,
        fp8: bool,
        **_: object,
    ) -> None:
        super().__init__(config)
        self.uses_fused_swiglu = fused
        self.grouped_gemm = run_fp8_grouped_gemm if fp8 else _run_grouped_gemm
        self.expert_parallel_group = pg_collection.ep
        self.expert_data_parallel_group = pg_collection.expt_dp
        hidden_size = config.hidden_size
        ffn_size = config.moe_ffn_hidden_size
        self.linear_fc1 = self._create_weight((local_expert_count, 2 * ffn_size, hidden_size), config.init_method)
        self.linear_fc2 = self._create_weight(
            (local_expert_count, hidden_size, ffn_size), config.output_layer_init_method
        )

    def _create_weight(self, shape: tuple[int, ...], init_method: Callable[[Tensor], object]) -> torch.nn.Parameter:
        config = self.config
        device = None if config.use_cpu_initialization or not torch.cuda.is_available() else "cuda"
        weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device))
        if config.perform_initialization:
            # This generator has a different seed on each expert-parallel rank, so that their experts differ.
            rng_name = tensor_parallel.get_expert_parallel_rng_tracker_name()
            expert_rng = tensor_parallel.get_cuda_rng_tracker().fork(rng_name)
            with nullcontext() if config.use_cpu_initialization else expert_rng:
                init_method(weight)
        # Megatron reduces the gradient over the data-parallel group if `weight.allreduce` is true, and over the expert
        # data-parallel group if it is false.
        uses_expert_dp_group = config.expert_model_parallel_size > 1 or config.tensor_model_parallel_size > 1
        vars(weight).update(allreduce=not uses_expert_dp_group)
        # Declares the weight as sharded, so that every rank's experts contribute to the gradient norm.
        tensor_parallel.set_tensor_model_parallel_attributes(weight, is_parallel=True, dim=0, stride=1)
        return weight

    def forward(self, inputs: Tensor, rows_per_expert: Tensor, routing_weights: Tensor) -> tuple[Tensor, None]:
        """Apply each expert to its rows.

        Args:
            inputs: [row_count, hidden_size], sorted by expert.
            rows_per_expert: [local_expert_count], which sums to row_count.
            routing_weights: [row_count].

        Returns:
            The weighted outputs [row_count, hidden_size], and None for the bias that Megatron expects.
        """
        group_ends = rows_per_expert.cumsum(0, dtype=torch.int32).to(inputs.device, non_blocking=True)
        gate_up = self.grouped_gemm(inputs, self.linear_fc1, group_ends)
        routing_weights = routing_weights.unsqueeze(-1)
        if self.uses_fused_swiglu:
            activation = _WeightedSwiGLU.apply(gate_up, routing_weights)
        else:
            activation = weighted_bias_swiglu_impl(gate_up, None, routing_weights)
        return self.grouped_gemm(activation, self.linear_fc2, group_ends), None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple[tuple[int, int, int], ...] = (), metadata: object = None
    ) -> dict[str, ShardedTensor]:
        """Describe each weight as this rank's slice of a checkpoint tensor that stacks all ranks' experts."""
        expert_axis = len(sharded_offsets)
        expert_offset = (expert_axis, self.expert_parallel_group.rank(), self.expert_parallel_group.size())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{name}.weight",
                weight,
                *sharded_offsets,
                expert_offset,
                prepend_axis_num=len(sharded_offsets),
                replica_id=(0, 0, self.expert_data_parallel_group.rank()),
            )
            for name, weight in self.named_parameters()
        }


@torch.compile
def _sum_token_rows(rows: Tensor, row_indices: Tensor) -> Tensor:
    """Sum each token's `rows` [row_count, hidden_size], selected by `row_indices` [token_count, top_k]."""
    return rows[row_indices].sum(dim=1)


class _Permute(torch.autograd.Function):
    """Copies `tokens` [token_count, hidden_size] to rows [row_count, hidden_size]. See `_Permutation` for the indices.

    Its backward pass is `_Unpermute`'s forward pass, and vice versa. Both are gathers, whereas autograd would use a
    scatter with atomic adds, whose order of summation is not deterministic.
    """

    @staticmethod
    def forward(ctx: AutogradContext, tokens: Tensor, token_indices: Tensor, row_indices: Tensor) -> Tensor:
        ctx.save_for_backward(row_indices)
        return tokens.index_select(0, token_indices)

    @staticmethod
    def backward(ctx: AutogradContext, grad_rows: Tensor) -> tuple[Tensor, None, None]:
        (row_indices,) = ctx.saved_tensors
        return _sum_token_rows(grad_rows, row_indices), None, None


class _Unpermute(torch.autograd.Function):
    """Sums each token's `rows` [row_count, hidden_size], which gives [token_count, hidden_size]."""

    @staticmethod
    def forward(ctx: AutogradContext, rows: Tensor, token_indices: Tensor, row_indices: Tensor) -> Tensor:
        ctx.save_for_backward(token_indices)
        return _sum_token_rows(rows.detach(), row_indices)

    @staticmethod
    def backward(ctx: AutogradContext, grad_tokens: Tensor) -> tuple[Tensor, None, None]:
        (token_indices,) = ctx.saved_tensors
        return grad_tokens.index_select(0, token_indices), None, None


class _Permutation(NamedTuple):
    """The mapping between tokens and rows.

    Padding rows are copies of token 0 with a routing weight of 0, so they change no output and no gradient.
    """

    row_indices: Tensor  # [token_count, top_k], the row of each assignment
    token_indices: Tensor  # [row_count], the token of each row
    routing_weights: Tensor  # [row_count]
    rows_per_expert: Tensor  # [expert_count], including padding


def _compute_permutation(routing_probs: Tensor, routing_map: Tensor, top_k: int, row_multiple: int) -> _Permutation:
    """Sort the assignments by expert, and pad so that each expert's rows start at a multiple of `row_multiple`.

    `routing_map` [token_count, expert_count] is true for each token's experts, and `routing_probs` has their weights.
    """
    token_count, expert_count = routing_map.shape
    assignment_count = token_count * top_k
    # An upper bound that is independent of the routing, so that the host allocates without waiting for the device.
    row_count = assignment_count
    if row_multiple > 1:
        row_count += row_multiple * expert_count

    expert_indices = routing_map.float().topk(top_k, dim=1).indices  # [token_count, top_k]
    assignment_experts = expert_indices.flatten()
    tokens_per_expert = routing_map.sum(dim=0)
    padding_per_expert = -tokens_per_expert % row_multiple
    padding_before_expert = padding_per_expert.cumsum(0) - padding_per_expert
    # The second argsort inverts the first: it gives each assignment's position in the sorted order.
    sorted_positions = assignment_experts.argsort(stable=True).argsort()
    row_indices = sorted_positions + padding_before_expert[assignment_experts]

    rows_per_expert = tokens_per_expert + padding_per_expert
    rows_per_expert[-1] += row_count - rows_per_expert.sum()  # the unused rows are more padding for the last expert

    assignment_tokens = torch.arange(assignment_count, device=row_indices.device) // top_k
    assignment_weights = routing_probs.gather(1, expert_indices).flatten()
    return _Permutation(
        row_indices=row_indices.view(token_count, top_k),
        token_indices=row_indices.new_zeros(row_count).scatter(0, row_indices, assignment_tokens),
        routing_weights=routing_probs.new_zeros(row_count).scatter(0, row_indices, assignment_weights),
        rows_per_expert=rows_per_expert,
    )


class LocalMoE(MoELayer):
    """An MoE layer with Megatron's router but without its token dispatcher.

    It requires that every expert is on this rank and that no token is dropped, so all shapes are known in advance.
    """

    def forward(self, hidden_states: Tensor, *_args: object, **_kwargs: object) -> tuple[Tensor, None]:
        """Map `hidden_states` [seq, batch, hidden_size] to an output of that shape, and None for the bias."""
        routing_probs, routing_map = self.router(hidden_states)
        row_multiple = self.experts.row_multiple if self.training else 1
        row_indices, token_indices, routing_weights, rows_per_expert = _compute_permutation(
            routing_probs, routing_map, self.config.moe_router_topk, row_multiple
        )
        rows = _Permute.apply(hidden_states.flatten(0, 1), token_indices, row_indices)
        rows, _bias = self.experts(rows, rows_per_expert, routing_weights)
        output = _Unpermute.apply(rows, token_indices, row_indices)
        return output.view_as(hidden_states), None
