"""A copy of one rank's tensors in host memory, which either the writer process or the rank itself can write.

NVRx would pass GPU tensors by CUDA IPC. With expandable segments that needs `pidfd_getfd`, which Docker's default
seccomp profile denies. A memory file needs no such call, and is not limited by the size of /dev/shm.
"""

import mmap
import os
import pickle
import queue
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from laoyao.utils.processes import create_memory_file

ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class TensorLocation:
    """The position of one contiguous tensor in a `StagingBuffer`. `offset` is in bytes."""

    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def get_tensor(self, memory: mmap.mmap) -> Tensor:
        """Return a view of `memory` with a storage of its own, since torch.save writes a tensor's entire storage."""
        if not self.shape.numel():
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.frombuffer(memory, dtype=self.dtype, count=self.shape.numel(), offset=self.offset).view(self.shape)


@dataclass(frozen=True)
class StagedWrite:
    """One rank's part of a checkpoint. It contains no tensor, so pickling it does not use torch's shared memory."""

    rank: int
    create_buckets: partial[object]
    """NVRx's preload function, with a `TensorLocation` in place of each tensor."""
    write_buckets: Callable[..., None]
    memory_path: Path
    result_path: Path

    def write_files(self, memory: mmap.mmap) -> object:
        """Write the checkpoint's files, and return NVRx's results or the exception that it caught."""
        arguments = tree_map_only(
            TensorLocation, lambda location: location.get_tensor(memory), self.create_buckets.args
        )
        results: queue.Queue[object] = queue.Queue()
        self.write_buckets(self.rank, self.create_buckets.func(*arguments), results)
        return results.get_nowait()

    def write_in_worker(self) -> None:
        """Call `write_files` from the writer process, and pickle its result into `result_path`."""
        with self.memory_path.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        self.result_path.write_bytes(pickle.dumps(self.write_files(memory)))


class StagingBuffer:
    """A memory file for the staged tensors. Every save reuses it, because page faults take longer than the copy."""

    def __init__(self) -> None:
        self._memory_descriptor = create_memory_file("laoyao-checkpoint")
        self._result_descriptor = create_memory_file("laoyao-checkpoint-result")
        self._resize_memory(mmap.PAGESIZE)

    def _resize_memory(self, byte_count: int) -> None:
        os.ftruncate(self._memory_descriptor, byte_count)
        self.memory = mmap.mmap(self._memory_descriptor, byte_count)

    def stage_tensors(
        self, rank: int, create_buckets: partial[object], write_buckets: Callable[..., None]
    ) -> StagedWrite:
        """Copy every tensor among the arguments of `create_buckets` into this buffer."""
        tensors = [leaf for leaf in tree_leaves(create_buckets.args) if isinstance(leaf, Tensor)]
        byte_count = sum(tensor.nbytes + ALIGNMENT_BYTES for tensor in tensors)
        if byte_count > len(self.memory):
            self._resize_memory(byte_count)
        offset = 0

        def copy_tensor(tensor: Tensor) -> TensorLocation:
            nonlocal offset
            location = TensorLocation(offset, tensor.shape, tensor.dtype)
            location.get_tensor(self.memory).copy_(tensor)
            padding_bytes = -tensor.nbytes % ALIGNMENT_BYTES
            offset += tensor.nbytes + padding_bytes
            return location

        arguments = tree_map_only(Tensor, copy_tensor, create_buckets.args)
        descriptor_directory = Path(f"/proc/{os.getpid()}/fd")
        return StagedWrite(
            rank=rank,
            create_buckets=partial(create_buckets.func, *arguments),
            write_buckets=write_buckets,
            memory_path=descriptor_directory / str(self._memory_descriptor),
            result_path=descriptor_directory / str(self._result_descriptor),
        )
