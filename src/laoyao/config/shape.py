"""The model's dimensions, from which the parameter count, Megatron's provider and `config.json` are derived."""

import re
from typing import NamedTuple, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from laoyao.config.schema import ConfigDict, Schema
from laoyao.errors import UserError


class ExternalNames(NamedTuple):
    """The names of one field of `Shape` in other libraries' configurations."""

    megatron: str
    transformers: str


EXTERNAL_NAMES = {
    "layers": ExternalNames("num_layers", "num_hidden_layers"),
    "hidden_size": ExternalNames("hidden_size", "hidden_size"),
    "attention_heads": ExternalNames("num_attention_heads", "num_attention_heads"),
    "query_groups": ExternalNames("num_query_groups", "num_key_value_heads"),
    "mlp_size": ExternalNames("ffn_hidden_size", "intermediate_size"),
    "experts": ExternalNames("num_moe_experts", "num_experts"),
    "expert_size": ExternalNames("moe_ffn_hidden_size", "moe_intermediate_size"),
    "top_k": ExternalNames("moe_router_topk", "num_experts_per_tok"),
    "norm_eps": ExternalNames("layernorm_epsilon", "rms_norm_eps"),
    "rope_base": ExternalNames("rotary_base", "rope_theta"),
    "vocab_size": ExternalNames("vocab_size", "vocab_size"),
}

# The Megatron settings that are fixed for every Laoyao model. Several differ from Megatron's defaults.
ARCHITECTURE = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "position_embedding_type": "rope",
    "rotary_interleaved": False,
    "rotary_percent": 1.0,
    "share_embeddings_and_output_weights": True,
    "moe_router_score_function": "softmax",
    "moe_router_pre_softmax": False,
}

# Megatron settings that must be disabled: None, False or 0.
UNSUPPORTED_FEATURES = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "apply_residual_connection_post_layernorm",
    "attention_output_gate",
    "attn_logit_softcapping",
    "enable_mhc_connections",
    "experimental_attention_variant",
    "glu_linear_offset",
    "layernorm_zero_centered_gamma",
    "moe_apply_probs_on_input",
    "moe_latent_size",
    "moe_mlp_glu_interleave_size",
    "moe_num_hash_layers",
    "moe_router_enable_expert_bias",
    "moe_router_force_biased",
    "moe_router_force_load_balancing",
    "moe_router_group_topk",
    "moe_router_topk_scaling_factor",
    "moe_shared_expert_intermediate_size",
    "moe_shortcut_connection",
    "mtp_num_layers",
    "multi_latent_attention",
    "no_rope_freq",
    "qk_l2_norm",
    "qk_layernorm",
    "rope_scaling",
    "seq_len_interpolation_factor",
    "softmax_scale",
    "use_mup",
    "wide_residual",
    "window_size",
)

# The only supported value of each Megatron setting that can change the model's output without changing the names or
# shapes of a checkpoint's tensors.
REQUIRED_SETTINGS = {
    **ARCHITECTURE,
    "activation_func": "torch.nn.functional.silu",
    "softmax_type": "vanilla",
    **dict.fromkeys(UNSUPPORTED_FEATURES),
}


def validate_architecture(provider: ConfigDict, origin: object) -> None:
    """Raise a `UserError` that names `origin` if Laoyao does not implement the model that `provider` describes.

    `provider` is the `model` section of a checkpoint's `run_config.yaml`.
    """
    for key, required_value in REQUIRED_SETTINGS.items():
        value = provider.get(key, required_value)
        if isinstance(value, dict):  # Bridge serializes a function as {"_target_": its qualified name}
            value = value.get("_target_")
        is_supported = value == required_value if required_value else not value
        if not is_supported:
            raise UserError(f"{origin} was trained with {key} = {value}, which laoyao cannot represent")
    balancing_type = str(provider.get("moe_router_load_balancing_type"))
    if re.search("sinkhorn|quantile", balancing_type):
        raise UserError(f"{origin} was trained with {balancing_type} routing, which laoyao cannot represent")


class Shape(Schema):
    """The dimensions of a decoder-only transformer with dense and mixture-of-experts (MoE) layers."""

    layers: PositiveInt
    """Number of transformer layers."""
    hidden_size: PositiveInt
    """Dimension of the residual stream."""
    attention_heads: PositiveInt
    """Number of query heads."""
    query_groups: PositiveInt
    """Number of key/value heads in grouped-query attention."""
    mlp_size: PositiveInt
    """Intermediate size of the dense SwiGLU MLPs."""
    moe_layers: tuple[NonNegativeInt, ...]
    """Zero-based indices of the mixture-of-experts (MoE) layers."""
    experts: PositiveInt
    """Experts per MoE layer."""
    expert_size: PositiveInt
    """Intermediate size of each expert's SwiGLU MLP."""
    top_k: PositiveInt
    """Number of experts that each token is routed to."""
    norm_eps: PositiveFloat = 1e-5
    """Epsilon of RMSNorm."""
    rope_base: PositiveInt = 10000
    """Base (theta) of the rotary position embedding."""
    vocab_size: PositiveInt = 154856
    """Vocabulary size. Training overrides it with that of the data's tokenizer."""

    @model_validator(mode="after")
    def _validate_dimensions(self) -> Self:
        if self.hidden_size % (8 * self.attention_heads) != 0:
            raise ValueError(
                f"hidden_size={self.hidden_size} must be a multiple of 8 x attention_heads={self.attention_heads}"
            )
        if self.attention_heads % self.query_groups != 0:
            raise ValueError(
                f"attention_heads={self.attention_heads} must be a multiple of query_groups={self.query_groups}"
            )
        if self.expert_size % 8 != 0:
            raise ValueError(f"expert_size={self.expert_size} must be a multiple of 8")
        if not 2 <= self.top_k <= self.experts:
            raise ValueError(f"top_k={self.top_k} must be between 2 and experts={self.experts}")
        has_duplicates = len(set(self.moe_layers)) < len(self.moe_layers)
        if not self.moe_layers or has_duplicates or max(self.moe_layers) >= self.layers:
            raise ValueError(
                f"moe_layers={list(self.moe_layers)} must list one or more distinct indices from 0 to {self.layers - 1}"
            )
        return self

    @property
    def head_dim(self) -> int:
        """The dimension of one attention head."""
        return self.hidden_size // self.attention_heads

    @property
    def qkv_size(self) -> int:
        """The output dimension of the fused query, key and value projection."""
        return (self.attention_heads + 2 * self.query_groups) * self.head_dim

    @property
    def dense_layers(self) -> list[int]:
        """The indices of the layers that have a dense MLP."""
        return [index for index in range(self.layers) if index not in self.moe_layers]

    def count_expert_parameters(self, experts_per_layer: int) -> int:
        """Return the parameter count of `experts_per_layer` experts in every MoE layer."""
        parameters_per_expert = 3 * self.hidden_size * self.expert_size  # the gate, up and down projections
        return len(self.moe_layers) * experts_per_layer * parameters_per_expert

    def count_parameters(self, *, active: bool = False) -> int:
        """Return the parameter count. With `active`, count only the `top_k` experts that one token uses."""
        embedding = self.vocab_size * self.hidden_size  # tied to the output layer
        attention = self.layers * self.hidden_size * (self.qkv_size + self.hidden_size)
        norms = (2 * self.layers + 1) * self.hidden_size
        dense_mlps = len(self.dense_layers) * 3 * self.hidden_size * self.mlp_size
        routers = len(self.moe_layers) * self.experts * self.hidden_size
        experts = self.count_expert_parameters(self.top_k if active else self.experts)
        return embedding + attention + norms + dense_mlps + routers + experts

    def compute_flops_per_token(self, mean_context_length: float) -> float:
        """Return the forward and backward FLOPs per token, without recomputation.

        `mean_context_length` is the mean number of keys that a query attends to.
        """
        linear_flops = 6 * self.count_parameters(active=True)
        attention_flops = 12 * self.layers * self.hidden_size * mean_context_length
        return linear_flops + attention_flops

    def to_megatron(self) -> ConfigDict:
        """Return the keyword arguments that give Bridge's `GPTModelProvider` this architecture."""
        dimensions = {names.megatron: getattr(self, field) for field, names in EXTERNAL_NAMES.items()}
        moe_pattern = [1 if index in self.moe_layers else 0 for index in range(self.layers)]
        return ARCHITECTURE | dimensions | {"moe_layer_freq": moe_pattern}

    @staticmethod
    def from_megatron(provider: ConfigDict, origin: object) -> "Shape":
        """Return the shape in the `model` section of a `run_config.yaml`. Errors begin with `origin`."""
        dimensions = {field: provider.get(names.megatron) for field, names in EXTERNAL_NAMES.items()}
        moe_pattern = provider.get("moe_layer_freq") or []
        if isinstance(moe_pattern, int):  # every nth layer, instead of a flag for each layer
            moe_layers = [index for index in range(provider["num_layers"]) if index % moe_pattern == 0]
        else:
            moe_layers = [index for index, is_moe in enumerate(moe_pattern) if is_moe]
        return Shape.from_dict(dimensions | {"moe_layers": moe_layers}, origin)

    def to_transformers(self) -> ConfigDict:
        """Return the `Qwen2MoeConfig` arguments with which transformers computes the same function as this model."""
        dimensions = {names.transformers: getattr(self, field) for field, names in EXTERNAL_NAMES.items()}
        return dimensions | {
            "mlp_only_layers": self.dense_layers,
            "decoder_sparse_step": 1,
            "norm_topk_prob": True,
            "hidden_act": "silu",
            "tie_word_embeddings": True,
            # Qwen2-MoE requires a shared expert, so exports have one with zero weights. vLLM can shard a size of 128
            # over 8 GPUs.
            "shared_expert_intermediate_size": min(128, self.expert_size),
        }
