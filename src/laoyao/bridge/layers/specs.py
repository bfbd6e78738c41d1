"""Layer specs, which tell Megatron which module to build for each part of a transformer layer.

All backends store the same tensor names, so a checkpoint's weights load into any of them.
"""

import copy
from collections.abc import Callable
from functools import partial

from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules

from laoyao.bridge.layers.attention import FlashAttention, FusedSelfAttention
from laoyao.bridge.layers.fp8 import Fp8ColumnLinear, Fp8RowLinear
from laoyao.bridge.layers.moe import GroupedExperts, LocalMoE
from laoyao.bridge.layers.norm import FusedRMSNorm, RMSNorm
from laoyao.config import Recipe
from laoyao.config.backend import AttentionBackend, MlpBackend, can_skip_token_dispatcher, select_backends


def select_layer_spec(recipe: Recipe, te_names: bool) -> Callable[..., TransformerBlockSubmodules]:
    """Return the function that builds the recipe's block spec from Megatron's config.

    Bridge's default spec ignores `moe_layer_freq`, and would put experts in every layer.
    """
    backends = select_backends(recipe)
    if backends.attention is AttentionBackend.TRANSFORMER_ENGINE:
        return partial(get_gpt_decoder_block_spec, use_transformer_engine=True)
    if backends.attention is AttentionBackend.TRANSFORMER_ENGINE_TRITON:
        return partial(build_te_triton_layer_spec)
    if backends.attention is AttentionBackend.LOCAL:
        return partial(build_local_layer_spec, te_names=te_names)
    # Bridge writes these arguments to each checkpoint's run_config.yaml, so they are strings instead of enums.
    return partial(
        build_torch_layer_spec,
        te_names=te_names,
        attention=backends.attention.value,
        mlp=backends.mlp.value,
        fp8=recipe.precision == "fp8",
    )


def build_te_triton_layer_spec(config: TransformerConfig, vp_stage: int | None = None) -> TransformerBlockSubmodules:
    """Return the spec of Transformer Engine's layers, with the Triton kernel as their core attention."""
    from laoyao.bridge.layers.triton_modules import TritonCoreAttentionMixin  # imports Triton

    block = get_gpt_decoder_block_spec(config, use_transformer_engine=True, vp_stage=vp_stage)
    block.layer_specs = [copy.deepcopy(layer) for layer in block.layer_specs]  # Megatron shares them between layers
    for layer in block.layer_specs:
        submodules = layer.submodules.self_attention.submodules
        # A subclass of TE's module saves the same checkpoint entries, so a resume can enable or disable the kernel.
        base_classes = (TritonCoreAttentionMixin, submodules.core_attention)
        submodules.core_attention = type("TritonCoreAttention", base_classes, {})
    return block


def build_local_layer_spec(
    config: TransformerConfig, vp_stage: int | None = None, te_names: bool = True
) -> TransformerBlockSubmodules:
    """Return the spec of Megatron's local layers, which do not use Transformer Engine (TE).

    With `te_names`, checkpoints store the norm before the experts under the name that TE's layers use.
    """
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm", vp_stage=vp_stage)
    block.layer_specs = [copy.deepcopy(layer) for layer in block.layer_specs]  # Megatron shares them between layers
    # For the final norm, Core 0.18 would choose Apex's, which has no RMSNorm.
    block.layer_norm = block.layer_specs[0].submodules.input_layernorm
    for layer in block.layer_specs:
        if te_names and _is_moe_layer(layer.submodules):
            del layer.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    return block


def build_torch_layer_spec(
    config: TransformerConfig, vp_stage: int | None = None, *, te_names: bool, attention: str, mlp: str, fp8: bool
) -> TransformerBlockSubmodules:
    """Return the local spec with its norms, attention and MLPs replaced by the modules of this package.

    `attention` and `mlp` are values of `AttentionBackend` and `MlpBackend`: torch, fused or triton.
    """
    attention_backend = AttentionBackend(attention)
    mlp_backend = MlpBackend(mlp)
    norm_class = RMSNorm if attention_backend is AttentionBackend.TORCH else FusedRMSNorm
    block = build_local_layer_spec(config, vp_stage, te_names)
    block.layer_norm = norm_class
    for layer in block.layer_specs:
        submodules = layer.submodules
        submodules.input_layernorm = norm_class
        submodules.pre_mlp_layernorm = norm_class
        # With the Triton MLPs, the projections stay in bf16: quantizing costs more than FP8 saves on them.
        _replace_attention(submodules.self_attention, attention_backend, fp8 and mlp_backend is not MlpBackend.TRITON)
        if not _is_moe_layer(submodules):
            _replace_dense_mlp(submodules, mlp_backend, fp8)
        elif config.moe_grouped_gemm:
            _replace_moe(submodules, config, mlp_backend, fp8)
    return block


def _is_moe_layer(submodules: TransformerLayerSubmodules) -> bool:
    return submodules.mlp.func is MoELayer


def _replace_attention(attention: ModuleSpec, backend: AttentionBackend, fp8: bool) -> None:
    attention.submodules.core_attention = FlashAttention
    if backend is AttentionBackend.TRITON:
        from laoyao.bridge.layers.triton_modules import TritonAttention  # imports Triton

        attention.module = TritonAttention
    elif backend is AttentionBackend.FUSED:
        attention.module = FusedSelfAttention
    if fp8:
        attention.submodules.linear_qkv = Fp8ColumnLinear
        attention.submodules.linear_proj = Fp8RowLinear


def _replace_dense_mlp(submodules: TransformerLayerSubmodules, backend: MlpBackend, fp8: bool) -> None:
    if fp8:
        projections = submodules.mlp.keywords["submodules"]
        projections.linear_fc1 = Fp8ColumnLinear
        projections.linear_fc2 = Fp8RowLinear
    if backend is MlpBackend.TRITON:
        from laoyao.bridge.layers.triton_modules import TritonFp8MLP, TritonMLP  # imports Triton

        mlp_class = TritonFp8MLP if fp8 else TritonMLP
        submodules.mlp = partial(mlp_class.as_mlp_submodule, **submodules.mlp.keywords)


def _replace_moe(
    submodules: TransformerLayerSubmodules, config: TransformerConfig, backend: MlpBackend, fp8: bool
) -> None:
    fused = backend is not MlpBackend.TORCH
    # From Megatron's config instead of the recipe, because a script may edit the config before the model is built.
    is_local = fused and can_skip_token_dispatcher(config.expert_model_parallel_size, config.moe_expert_capacity_factor)
    experts = partial(GroupedExperts, fused=fused, fp8=fp8)
    if backend is MlpBackend.TRITON and is_local:  # the kernels rely on LocalMoE's row padding
        from laoyao.bridge.layers.triton_modules import TritonExperts  # imports Triton

        experts = partial(TritonExperts, fp8=fp8)
    submodules.mlp = partial(LocalMoE if is_local else MoELayer, submodules=MoESubmodules(experts))
