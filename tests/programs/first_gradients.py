"""Saves the loss and the reduced gradients of a run's first step to RUN_DIRECTORY/first.pt.

Usage: first_gradients.py RUN_DIRECTORY DATA_DIRECTORY INIT_FROM [KEY=VALUE]...
"""

import os
import sys

import torch
import torch.distributed as dist

from laoyao import api


def save_gradients(context, output_path):
    """Read the gradients from Megatron's DDP buffers. This overwrites the model's weights."""
    from megatron.core.utils import unwrap_model

    from laoyao.bridge.model import gather_full_tensors

    (ddp_model,) = context.model
    for buffer in ddp_model.buffers:
        for bucket in buffer.buckets:  # after the reduce-scatter, each rank has only its shard of the sum
            shards = list(bucket.grad_data.chunk(dist.get_world_size()))
            dist.all_gather(shards, shards[dist.get_rank()].clone())
    for parameter in ddp_model.parameters():
        parameter.data = parameter.main_grad
    if dist.get_rank() == 0:
        gradients = gather_full_tensors(unwrap_model(ddp_model))
        torch.save(gradients | {"loss": context.loss_dict["lm loss"]}, output_path)


def main(run_directory, data_directory, init_from, *overrides):
    """Train for one step, save its gradients and exit."""
    config = api.pretrain_config(
        "tiny", run_dir=run_directory, data=data_directory, init_from=init_from, settings=overrides
    )
    config.optimizer.clip_grad = 0.0

    from megatron.bridge.training.callbacks import Callback  # pretrain_config makes it importable

    class SaveGradientsCallback(Callback):
        def on_train_step_end(self, context):
            save_gradients(context, f"{run_directory}/first.pt")
            dist.barrier()
            os._exit(0)

    api.pretrain(config, [SaveGradientsCallback()])


if __name__ == "__main__":
    main(*sys.argv[1:])
