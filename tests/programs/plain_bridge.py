"""A Bridge training script as users write it, with Bridge's forward step, layers and blended dataset.

Usage: plain_bridge.py OUTPUT_DIRECTORY TOKENIZER_DIRECTORY SHARD_PREFIX SHARD_PREFIX
It saves the losses to OUTPUT_DIRECTORY/losses.json. laoyao is imported to make Megatron run on a CPU.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from laoyao.bridge.distributed import init_distributed
from laoyao.config import load_recipe

# Megatron can be imported only after laoyao.bridge.
# isort: split
from megatron.bridge.models.gpt_provider import GPTModelProvider
from megatron.bridge.training import config as bridge_config
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.mixed_precision import MixedPrecisionConfig
from megatron.bridge.training.pretrain import pretrain
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

SEQ_LENGTH = 64


class LossRecorder(Callback):
    """Collects each step's loss."""

    def __init__(self):
        self.losses = []

    def on_train_step_end(self, context):
        self.losses.append(float(context.loss_dict["lm loss"]))


def create_model_provider():
    """Return the `tiny` model with Megatron's local layers, token dropping and no fused kernels."""
    shape_options = load_recipe("tiny").model.to_megatron() | {"vocab_size": 2050}
    return GPTModelProvider(
        **shape_options,
        masked_softmax_fusion=False,
        gradient_accumulation_fusion=False,
        apply_rope_fusion=False,
        persist_layer_norm=False,
        bias_dropout_fusion=False,
        cross_entropy_loss_fusion=False,
        should_pad_vocab=True,
        seq_length=SEQ_LENGTH,
        activation_func=torch.nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        moe_aux_loss_coeff=0.02,
        moe_z_loss_coeff=0.001,
        moe_expert_capacity_factor=1.25,
        moe_token_dispatcher_type="alltoall",
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
        transformer_layer_spec=partial(
            get_gpt_decoder_block_spec, use_transformer_engine=False, normalization="RMSNorm"
        ),
    )


def create_config(output_directory, tokenizer_directory, shard_prefixes):
    """Return the configuration of a run of 14 steps that saves every 3."""
    checkpoint_directory = f"{output_directory}/checkpoints"
    return bridge_config.ConfigContainer(
        model=create_model_provider(),
        mixed_precision=MixedPrecisionConfig(params_dtype=torch.float32, pipeline_dtype=torch.float32),
        train=bridge_config.TrainingConfig(train_iters=14, global_batch_size=8, micro_batch_size=4),
        validation=bridge_config.ValidationConfig(eval_interval=100, eval_iters=0),
        optimizer=bridge_config.OptimizerConfig(lr=4e-3, min_lr=1e-3, adam_eps=1e-6, use_distributed_optimizer=True),
        scheduler=bridge_config.SchedulerConfig(
            lr_decay_style="cosine",
            lr_warmup_iters=3,
            lr_decay_iters=12,
            start_weight_decay=0.05,
            end_weight_decay=0.05,
        ),
        ddp=bridge_config.DistributedDataParallelConfig(use_distributed_optimizer=True),
        dataset=bridge_config.GPTDatasetConfig(
            blend=(list(shard_prefixes), [0.7, 0.3]),
            split="90,10,0",
            random_seed=5,
            seq_length=SEQ_LENGTH,
            dataloader_type="single",
            num_workers=0,
            pin_memory=False,
            persistent_workers=False,
            path_to_cache=f"{output_directory}/cache",
            reset_attention_mask=False,
            reset_position_ids=False,
            eod_mask_loss=False,
        ),
        tokenizer=bridge_config.TokenizerConfig(
            tokenizer_type="HuggingFaceTokenizer", tokenizer_model=tokenizer_directory
        ),
        checkpoint=bridge_config.CheckpointConfig(
            save=checkpoint_directory, load=checkpoint_directory, save_interval=3, ckpt_format="torch_dist"
        ),
        logger=bridge_config.LoggerConfig(tensorboard_dir=f"{output_directory}/tb_logs"),
        dist=bridge_config.DistributedInitConfig(distributed_backend="gloo"),
    )


def main(output_directory, tokenizer_directory, *shard_prefixes):
    """Train, and save the losses."""
    config = create_config(output_directory, tokenizer_directory, shard_prefixes)
    init_distributed()
    torch.compiler.set_stance("force_eager")
    recorder = LossRecorder()
    pretrain(config, forward_step, [recorder])
    Path(output_directory, "losses.json").write_text(json.dumps(recorder.losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
