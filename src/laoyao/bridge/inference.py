"""Megatron's model of a checkpoint, as a `PackedModel`."""

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from laoyao.bridge.layers.attention import CustomAttentionParams
from laoyao.bridge.layers.moe import GroupedExperts
from laoyao.bridge.model import build_model, create_inference_recipe, load_weights
from laoyao.checkpoint.reader import CheckpointReader
from laoyao.cpu import onednn
from laoyao.inference.packed import AttentionFunction


def _convert_linear_to_onednn(module: ColumnParallelLinear | RowParallelLinear) -> None:
    (linear,) = onednn.pack_weights(module, "weight")

    def forward(hidden_states: Tensor) -> tuple[Tensor, None]:
        """Return the output for `hidden_states` [token_count, 1, in_features], and no bias."""
        return linear(hidden_states[:, 0])[:, None], None

    module.forward = forward


def _convert_experts_to_onednn(experts: GroupedExperts) -> None:
    # Set through `__dict__`, because nn.Module does not allow a list in place of a parameter.
    experts.__dict__.update(
        linear_fc1=onednn.pack_weights(experts, "linear_fc1"),
        linear_fc2=onednn.pack_weights(experts, "linear_fc2"),
        grouped_gemm=onednn.run_grouped_gemm,
    )


def _convert_to_onednn(decoder: torch.nn.Module) -> None:
    for module in decoder.modules():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            _convert_linear_to_onednn(module)
        elif isinstance(module, GroupedExperts):
            _convert_experts_to_onednn(module)


class PackedMegatron:
    """Megatron's GPTModel with a checkpoint's weights. It implements `PackedModel`."""

    def __init__(self, reader: CheckpointReader, vocab_size: int, dtype: torch.dtype) -> None:
        # The token count differs in every step, and a request must not wait for a compilation.
        torch.compiler.set_stance("force_eager")
        precision = "fp32" if dtype == torch.float32 else "bf16"
        recipe = create_inference_recipe(reader, "torch", precision)
        self.model = build_model(recipe, perform_initialization=False, bias_activation_fusion=False).eval()
        load_weights(self.model, reader)
        self.lm_head_weight = self.model.shared_embedding_or_output_weight().detach()[:vocab_size]
        if onednn.supports_tensor(self.lm_head_weight):
            _convert_to_onednn(self.model.decoder)
        self.rope_angles = self.model.rotary_pos_emb(recipe.seq_length)

    def __call__(self, input_ids: Tensor, position_ids: Tensor, attention_function: AttentionFunction) -> Tensor:
        """Return the final hidden states [token_count, hidden_size] for the ids [token_count]."""
        embeddings = self.model.embedding(input_ids[None], position_ids=None)
        hidden_states = self.model.decoder(
            embeddings,
            attention_mask=None,
            rotary_pos_emb=self.rope_angles[position_ids],
            packed_seq_params=CustomAttentionParams(attention_function=attention_function),
        )
        return hidden_states[:, 0]
