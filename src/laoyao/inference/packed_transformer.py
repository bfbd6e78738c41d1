"""A transformers model as a `PackedModel`."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from laoyao.cpu import onednn
from laoyao.inference.packed import AttentionFunction

# These architectures use full causal attention, and their logits are a single GEMM of the final hidden states.
PACKABLE_MODEL_TYPES = {"qwen2_moe", "qwen2", "qwen3", "qwen3_moe", "llama", "mistral", "mixtral", "olmo2", "olmoe"}
LENGTH_DEPENDENT_ROPE_TYPES = ("dynamic", "longrope")
ATTENTION_IMPLEMENTATION = "laoyao_packed"


def supports_packing(config: PreTrainedConfig) -> bool:
    """Return whether `PackedTransformer` computes the same outputs as the model with this `config`."""
    if config.model_type not in PACKABLE_MODEL_TYPES:
        return False
    if getattr(config, "sliding_window", None):
        return False
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    return rope_parameters.get("rope_type") not in LENGTH_DEPENDENT_ROPE_TYPES


def _call_attention_function(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _attention_mask: Tensor | None,
    attention_function: AttentionFunction,
    **_unused: object,
) -> tuple[Tensor, None]:
    """Adapt an `AttentionFunction` to transformers, which expects [1, token_count, head_count, head_dim]."""
    output = attention_function(cast(int, module.layer_idx), query, key, value)
    return output.transpose(1, 2), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _call_attention_function)


def _convert_linear_to_onednn(module: nn.Linear) -> None:
    (linear,) = onednn.pack_weights(module, "weight")
    module.forward = partial(linear, bias=module.bias)  # type: ignore[method-assign]


def _convert_experts_to_onednn(experts: nn.Module) -> None:
    gate_up_linears = onednn.pack_weights(experts, "gate_up_proj")
    down_linears = onednn.pack_weights(experts, "down_proj")
    activation = cast(Callable[[Tensor], Tensor], experts.act_fn)

    def forward(hidden_states: Tensor, expert_indices: Tensor, routing_weights: Tensor) -> Tensor:
        """Apply the experts to `hidden_states` [token_count, hidden_size]. The others are [token_count, top_k]."""
        top_k = expert_indices.shape[1]
        flat_expert_indices = expert_indices.flatten()
        permutation = flat_expert_indices.argsort()
        group_offsets = flat_expert_indices.bincount(minlength=len(gate_up_linears)).cumsum(0)
        permuted_states = hidden_states[permutation // top_k]
        gate, up = onednn.run_grouped_gemm(permuted_states, gate_up_linears, group_offsets).chunk(2, dim=1)
        permuted_outputs = onednn.run_grouped_gemm(activation(gate) * up, down_linears, group_offsets)
        expert_outputs = permuted_outputs[permutation.argsort()].unflatten(0, expert_indices.shape)
        return (expert_outputs * routing_weights[..., None]).sum(dim=1)

    experts.forward = forward


def _convert_to_onednn(decoder: nn.Module) -> None:
    for module in decoder.modules():
        if isinstance(module, nn.Linear):
            _convert_linear_to_onednn(module)
        elif hasattr(module, "gate_up_proj"):  # the experts module, which is the same in every packable architecture
            _convert_experts_to_onednn(module)


class PackedTransformer:
    """Implements `PackedModel` by modifying `model` in place, after which `model` cannot be called directly."""

    def __init__(self, model: PreTrainedModel) -> None:
        model.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        self.decoder = model.base_model
        self.lm_head_weight = model.get_output_embeddings().weight
        if onednn.supports_tensor(self.lm_head_weight):
            _convert_to_onednn(self.decoder)

    def __call__(self, input_ids: Tensor, position_ids: Tensor, attention_function: AttentionFunction) -> Tensor:
        """Return the final hidden states [token_count, hidden_size] for the ids [token_count]."""
        outputs = self.decoder(
            input_ids[None], position_ids=position_ids[None], use_cache=False, attention_function=attention_function
        )
        batched_hidden_states = outputs[0]
        return batched_hidden_states[0]
