"""Initialization of torch.distributed."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def get_distributed_backend() -> str:
    """Return the torch.distributed backend for this machine."""
    return "nccl" if torch.cuda.is_available() else "gloo"


def init_distributed() -> None:
    """Create the default process group from torchrun's environment variables, or with one rank if RANK is unset."""
    if dist.is_initialized():
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    backend = get_distributed_backend()
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
