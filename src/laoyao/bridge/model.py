"""Building Megatron's model outside a training run, and copying weights between it and a checkpoint's tensors."""

import os
from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import apply_factories
from megatron.core.models.gpt import GPTModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from laoyao.bridge.config import create_model_provider, create_precision_config
from laoyao.bridge.distributed import init_distributed
from laoyao.checkpoint.reader import CheckpointReader
from laoyao.config import Recipe, Shape
from laoyao.utils.device import get_device

TensorIndex = tuple[int | slice, ...]


def _clear_attention_variables() -> None:
    """Each model sets these variables, and asserts that no earlier model set them to other values."""
    for variable in ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"):
        os.environ.pop(variable, None)


def reset_megatron_state() -> None:
    """Discard the global state of the models from `build_model`, so that this process can call `pretrain()`."""
    _clear_attention_variables()
    get_moe_metrics_tracker().metrics.clear()
    MoEAuxLossAutoScaler.main_loss_backward_scale = None
    parallel_state.destroy_model_parallel()


def build_model(recipe: Recipe, **provider_overrides: object) -> GPTModel:
    """Build the recipe's model in this process, without model parallelism.

    `provider_overrides` are set as attributes of Bridge's `GPTModelProvider`.
    """
    _clear_attention_variables()
    init_distributed()
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(recipe.seed)

    provider = create_model_provider(recipe)
    precision = create_precision_config(recipe)
    for name in ("params_dtype", "bf16", "fp8", "fp8_recipe"):
        setattr(provider, name, getattr(precision, name))
    for name, value in provider_overrides.items():
        setattr(provider, name, value)
    provider.finalize()
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    model = provider.provide(pre_process=True, post_process=True)
    return model.to(get_device(), precision.params_dtype)


def create_inference_recipe(reader: CheckpointReader, layers: str, precision: str) -> Recipe:
    """Return a recipe for the checkpoint's model shape, with no vocabulary padding, router losses or recompute."""
    shape = reader.shape.model_dump(include=set(Shape.model_fields))
    model_settings = {"pad_vocab_to": 1, "aux_loss": 0.0, "z_loss": 0.0, "grouped_gemm": layers != "stock"}
    settings = {
        "seq_length": reader.provider["seq_length"],
        "global_batch_size": 1,
        "train_iters": 1,
        "recompute": "none",
        "layers": layers,
        "precision": precision,
        "model": shape | model_settings,
    }
    return Recipe.from_dict(settings, reader.checkpoint.path)


def _iterate_shards(model: GPTModel) -> Iterator[tuple[ShardedTensor, TensorIndex]]:
    """Yield each shard of the model's parameters with its index in the full tensor `shard.key`, sorted by key."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state_dict = model.sharded_state_dict(metadata={"dp_cp_group": group})
    apply_factories(state_dict)
    shards = [value for value in nested_values(state_dict) if isinstance(value, ShardedTensor)]
    for shard in sorted(shards, key=lambda shard: shard.key):
        # The full tensor has leading axes, such as the expert index, that the shard does not have.
        leading_indices = shard.global_offset[: shard.prepend_axis_num]
        offsets = shard.global_offset[shard.prepend_axis_num :]
        slices = [slice(offset, offset + size) for offset, size in zip(offsets, shard.local_shape, strict=True)]
        yield shard, (*leading_indices, *slices)


@torch.no_grad()
def copy_weights_into(model: GPTModel, read_tensor: Callable[[str], Tensor]) -> None:
    """Fill the model's parameters from `read_tensor`, which maps a checkpoint key to the full tensor.

    The model and the source may have different numbers of vocabulary padding rows.
    """
    read_cached_tensor = lru_cache(maxsize=1)(read_tensor)  # shards of one tensor are consecutive
    for shard, index in _iterate_shards(model):
        source = read_cached_tensor(shard.key)[index]
        shard.data[: len(source)] = source


@torch.no_grad()
def gather_full_tensors(model: GPTModel) -> dict[str, Tensor]:
    """Return the tensors that a checkpoint of this model would contain, by key. Other ranks' shards are zero."""
    tensors: dict[str, Tensor] = {}
    for shard, index in _iterate_shards(model):
        if shard.key not in tensors:
            tensors[shard.key] = shard.data.new_zeros(shard.global_shape)
        tensors[shard.key][index] = shard.data
    return tensors


def load_weights(model: GPTModel, reader: CheckpointReader, rounding_dtype: torch.dtype | None = None) -> None:
    """Load a checkpoint's weights into `model`, first rounding them to `rounding_dtype` if it is given.

    Megatron's loader is not used, because it would unpickle arbitrary objects from the checkpoint.
    """
    copy_weights_into(model, lambda key: reader.read_tensor(key).to(rounding_dtype or reader.dtype))
