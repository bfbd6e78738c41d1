"""Conversion of Megatron's tensors and configuration to Qwen2-MoE's.

docs/megatron_to_hf_export_notes.md explains the mapping.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from laoyao.checkpoint.reader import EMBEDDING, CheckpointReader
from laoyao.config import Shape
from laoyao.data.tokenizer import Tokenizer
from laoyao.errors import UserError

CONFIG_CLASS = "configuration_laoyao.LaoyaoMoeConfig"
MODEL_CLASS = "modeling_laoyao.LaoyaoMoeForCausalLM"
# The tensors of a layer that are copied unchanged, from Megatron's name to Qwen2-MoE's.
LAYER_TENSOR_NAMES = {
    "self_attention.linear_qkv.layer_norm_weight": "input_layernorm.weight",
    "self_attention.linear_proj.weight": "self_attn.o_proj.weight",
    "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm.weight",
    "pre_mlp_layernorm.weight": "post_attention_layernorm.weight",
    "mlp.linear_fc2.weight": "mlp.down_proj.weight",
    "mlp.router.weight": "mlp.gate.weight",
}
MAX_VOCAB_PADDING = 1024  # if more embedding rows than this are unused, the tokenizer belongs to another model
DEFAULT_ROUTER_AUX_LOSS_COEFFICIENT = 0.02  # for checkpoints whose load balancing type is not "aux_loss"

NamedTensors = Iterator[tuple[str, Tensor]]


def silence_transformers() -> None:
    """Disable transformers' warnings and progress bars."""
    from transformers import logging  # imported here because the conversion does not need transformers

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def format_dtype(dtype: torch.dtype) -> str:
    """Return the name of `dtype` without its module, such as "bfloat16"."""
    return str(dtype).removeprefix("torch.")


def resolve_tokenizer(reader: CheckpointReader, tokenizer_name: str | Path | None) -> Tokenizer:
    """Return the tokenizer `tokenizer_name`, or else the checkpoint's, after validating it against the checkpoint."""
    checkpoint_path = reader.checkpoint.path
    saved_tokenizer = Tokenizer.from_checkpoint(checkpoint_path)
    tokenizer = Tokenizer.from_name(tokenizer_name) if tokenizer_name else saved_tokenizer
    if tokenizer is None:
        raise UserError(f"{checkpoint_path} has no tokenizer; pass the one that it was trained with in --tokenizer-dir")
    if saved_tokenizer and not saved_tokenizer.has_same_vocabulary(tokenizer):
        raise UserError(
            f"{checkpoint_path} was trained with the tokenizer in {saved_tokenizer.directory}, "
            f"but --tokenizer-dir {tokenizer_name} has another vocabulary; omit --tokenizer-dir"
        )

    embedding_row_count = reader.shape.vocab_size
    padding_row_count = embedding_row_count - tokenizer.vocab_size
    has_excess_padding = saved_tokenizer is None and padding_row_count > MAX_VOCAB_PADDING
    if padding_row_count < 0 or has_excess_padding:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but the embedding of {checkpoint_path} has "
            f"{embedding_row_count:,} rows; pass the tokenizer that it was trained with in --tokenizer-dir"
        )
    return tokenizer


def split_qkv(qkv_weight: Tensor, shape: Shape) -> list[Tensor]:
    """Split Megatron's fused `qkv_weight` [qkv_size, hidden_size] into the query, key and value weights.

    Megatron orders the rows by query group: the group's query heads, then its key head, then its value head.
    """
    groups = qkv_weight.view(shape.query_groups, -1, shape.hidden_size)
    query_rows_per_group = shape.hidden_size // shape.query_groups
    weights = groups.split([query_rows_per_group, shape.head_dim, shape.head_dim], dim=1)
    return [weight.flatten(0, 1).contiguous() for weight in weights]


def split_gate_and_up(fc1_weight: Tensor) -> dict[str, Tensor]:
    """Split SwiGLU's fused `fc1_weight` [2 * intermediate_size, hidden_size] into its two projections, by name."""
    gate_weight, up_weight = fc1_weight.chunk(2)
    return {"gate_proj.weight": gate_weight, "up_proj.weight": up_weight}


def _convert_qkv(qkv_weight: Tensor, shape: Shape) -> NamedTensors:
    for projection, weight in zip(("q_proj", "k_proj", "v_proj"), split_qkv(qkv_weight, shape), strict=True):
        yield f"self_attn.{projection}.weight", weight
        yield f"self_attn.{projection}.bias", weight.new_zeros(len(weight))  # vLLM's Qwen2-MoE requires the biases


def _convert_fc1(prefix: str, fc1_weight: Tensor) -> NamedTensors:
    for name, weight in split_gate_and_up(fc1_weight).items():
        yield f"{prefix}.{name}", weight


def _create_zero_shared_expert(shape: Shape, dtype: torch.dtype) -> NamedTensors:
    """Qwen2-MoE requires a shared expert. One with zero weights adds nothing to the output."""
    intermediate_size = shape.to_transformers()["shared_expert_intermediate_size"]
    hidden_size = shape.hidden_size
    yield "mlp.shared_expert_gate.weight", torch.zeros(1, hidden_size, dtype=dtype)
    yield "mlp.shared_expert.gate_proj.weight", torch.zeros(intermediate_size, hidden_size, dtype=dtype)
    yield "mlp.shared_expert.up_proj.weight", torch.zeros(intermediate_size, hidden_size, dtype=dtype)
    yield "mlp.shared_expert.down_proj.weight", torch.zeros(hidden_size, intermediate_size, dtype=dtype)


def _convert_layer_tensor(name: str, tensor: Tensor, shape: Shape) -> NamedTensors:
    """Yield the Qwen2-MoE tensors for one Megatron tensor. All names are relative to the layer."""
    if name in LAYER_TENSOR_NAMES:
        yield LAYER_TENSOR_NAMES[name], tensor
    match name:
        case "self_attention.linear_qkv.weight":
            yield from _convert_qkv(tensor, shape)
        case "mlp.linear_fc1.weight":
            yield from _convert_fc1("mlp", tensor)
        case "mlp.experts.experts.linear_fc1.weight":
            for expert_index, weight in enumerate(tensor):
                yield from _convert_fc1(f"mlp.experts.{expert_index}", weight)
        case "mlp.experts.experts.linear_fc2.weight":
            for expert_index, weight in enumerate(tensor):
                yield f"mlp.experts.{expert_index}.down_proj.weight", weight
        case "mlp.router.weight":  # occurs once in each MoE layer
            yield from _create_zero_shared_expert(shape, tensor.dtype)


def convert_tensors(reader: CheckpointReader, vocab_size: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the checkpoint as a Qwen2-MoE state dict in `dtype`, without the embedding rows beyond `vocab_size`."""
    state_dict: dict[str, Tensor] = {}
    for name in reader.tensor_shapes:
        tensor = reader.read_tensor(name).to(dtype)
        if name == EMBEDDING:
            tensor = tensor[:vocab_size]
        if not all(extremum.isfinite() for extremum in tensor.aminmax()):
            raise UserError(
                f"{reader.checkpoint.path}: {name} has values that are not finite in {format_dtype(dtype)}; "
                "use a --dtype with a wider range, or an earlier checkpoint"
            )

        if name.startswith("decoder.layers."):
            layer_index, _, name_in_layer = name.removeprefix("decoder.layers.").partition(".")
            for converted_name, converted_tensor in _convert_layer_tensor(name_in_layer, tensor, reader.shape):
                state_dict[f"model.layers.{layer_index}.{converted_name}"] = converted_tensor
        elif name == EMBEDDING:
            state_dict["model.embed_tokens.weight"] = tensor
        else:
            state_dict["model.norm.weight"] = tensor
    return state_dict


def _get_router_aux_loss_coefficient(reader: CheckpointReader) -> float:
    if reader.provider.get("moe_router_load_balancing_type") != "aux_loss":
        return DEFAULT_ROUTER_AUX_LOSS_COEFFICIENT
    return float(reader.provider.get("moe_aux_loss_coeff") or 0)


def convert_config(reader: CheckpointReader, tokenizer: Tokenizer, dtype: torch.dtype) -> dict[str, object]:
    """Return the contents of config.json.

    It has no `pad_token_id`: transformers would freeze that row of the embedding, and the pad token is the EOS token.
    """
    return {
        **reader.shape.to_transformers(),
        "architectures": ["Qwen2MoeForCausalLM"],
        "model_type": "qwen2_moe",
        "auto_map": {"AutoConfig": CONFIG_CLASS, "AutoModelForCausalLM": MODEL_CLASS},
        "vocab_size": tokenizer.vocab_size,
        "max_position_embeddings": reader.provider["seq_length"],
        "eos_token_id": tokenizer.eos_token_id,
        "router_aux_loss_coef": _get_router_aux_loss_coefficient(reader),
        "moe_capacity_factor": None,
        "dtype": format_dtype(dtype),
    }
