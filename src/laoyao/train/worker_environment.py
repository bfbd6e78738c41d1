"""The layout of a job's nodes, and the environment variables of a node's workers."""

import os
import socket
from dataclasses import dataclass

from laoyao.errors import UserError
from laoyao.plan.hardware import detect_hardware
from laoyao.utils.processes import get_core_count

# Page faults are slow, so freed tensors stay in one heap of huge pages, without small caches that would fragment it.
MALLOC_TUNABLES = {
    "hugetlb": 1,
    "mmap_max": 0,
    "trim_threshold": 2**40,
    "tcache_count": 0,
    "mxfast": 0,
    "arena_max": 1,
}
JOB_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "NNODES", "NODE_RANK"}


@dataclass(frozen=True)
class NodeLayout:
    """The number of nodes in the job, and the index of this one."""

    node_count: int
    node_rank: int

    def get_requested_world_size(self, nproc: int | None) -> int | None:
        """Return the world size that `--nproc` requests, or None if the flag was not given."""
        return nproc * self.node_count if nproc else None


def get_node_layout() -> NodeLayout:
    """Return the layout from NNODES and NODE_RANK, which default to a single node."""
    node_count = os.environ.get("NNODES") or "1"
    node_rank = os.environ.get("NODE_RANK") or "0"
    if not (node_count.isdigit() and node_rank.isdigit() and int(node_rank) < int(node_count)):
        raise UserError(f"NODE_RANK={node_rank} must be an integer below NNODES={node_count}")
    if int(node_count) > 1 and "MASTER_ADDR" not in os.environ:
        raise UserError(f"NNODES={node_count} needs MASTER_ADDR; set it to the address of node 0")
    return NodeLayout(int(node_count), int(node_rank))


def find_free_port() -> int:
    """Return a TCP port that is unused at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def create_worker_environments(local_world_size: int, node_count: int = 1, node_rank: int = 0) -> list[dict[str, str]]:
    """Return the complete environment of each of this node's workers, indexed by local rank."""
    defaults = {
        "OMP_NUM_THREADS": str(max(1, get_core_count() // local_world_size)),
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",  # dropless experts allocate different sizes in every step
        "CUDA_DEVICE_MAX_CONNECTIONS": "1",  # Megatron relies on it to order communication before compute
        "MASTER_PORT": "29500",
    }
    if not detect_hardware().gpu_count:
        tunables = [f"glibc.malloc.{name}={value}" for name, value in MALLOC_TUNABLES.items()]
        defaults["GLIBC_TUNABLES"] = ":".join(tunables)
    rendezvous = {"WORLD_SIZE": str(node_count * local_world_size), "LOCAL_WORLD_SIZE": str(local_world_size)}
    if node_count == 1:
        rendezvous |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    common_environment = defaults | get_standalone_environment() | rendezvous
    first_rank = node_rank * local_world_size
    return [
        common_environment | {"RANK": str(first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
        for local_rank in range(local_world_size)
    ]


def get_standalone_environment() -> dict[str, str]:
    """Return this process's environment without the variables that would make a child join its job."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in JOB_VARIABLES and not name.startswith("TORCHELASTIC_")
    }
