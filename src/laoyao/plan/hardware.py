"""The hardware that a run trains on: a GPU model given by name, or what this machine has."""

import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import pynvml

from laoyao.config.backend import DeviceTraits
from laoyao.errors import UserError, suggest_match

GIB = 2**30
GPUS_PER_NODE = 8  # assumed for a GPU model that is given by name
MIN_BF16_CAPABILITY = (8, 0)
MIN_FP8_CAPABILITY = (8, 9)
CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")


class GpuSpec(NamedTuple):
    """A GPU model's usable memory, its dense bf16 throughput from NVIDIA's data sheet, and its architecture."""

    memory_gib: float
    peak_tflops: float
    compute_capability: tuple[int, int]

    @property
    def peak_flops(self) -> float:
        return self.peak_tflops * 1e12


# The first entry that matches a name is used, so a variant must precede its base model.
GPU_SPECS = {
    "H100 PCIe": GpuSpec(79.1, 756.0, (9, 0)),
    "H100 NVL": GpuSpec(93.0, 835.0, (9, 0)),
    "H100": GpuSpec(79.1, 989.0, (9, 0)),
    "H200 NVL": GpuSpec(139.7, 835.0, (9, 0)),
    "H200": GpuSpec(139.7, 989.0, (9, 0)),
    "A100 40GB": GpuSpec(39.4, 312.0, (8, 0)),
    "A100": GpuSpec(79.1, 312.0, (8, 0)),
    "B200": GpuSpec(178.3, 2250.0, (10, 0)),
    "B300": GpuSpec(267.6, 2250.0, (10, 3)),
    "GB200": GpuSpec(184.0, 2500.0, (10, 0)),
    "GB300": GpuSpec(276.5, 2500.0, (10, 3)),
    "L40S": GpuSpec(44.4, 362.0, (8, 9)),
    "RTX 4090": GpuSpec(23.5, 165.0, (8, 9)),
}


@dataclass(frozen=True)
class Hardware:
    """One node's GPUs, or its CPU if `gpu_count` is 0."""

    name: str
    memory_bytes: float  # of one GPU, or of the host for CPU ranks
    gpu_count: int
    native_bf16: bool
    peak_flops: float | None = None  # dense bf16 FLOP/s of one GPU, if known
    used_bytes: float = 0.0  # GPU memory that other processes have allocated
    compute_capability: tuple[int, int] | None = None
    driver_version: str | None = None
    is_local: bool = True  # false for a GPU model that is given by name

    @property
    def supports_fp8(self) -> bool:
        """Whether FP8 GEMMs run. A CPU emulates them, slowly."""
        return self.compute_capability is None or self.compute_capability >= MIN_FP8_CAPABILITY

    @property
    def traits(self) -> DeviceTraits:
        """The properties that decide which Triton kernels can run."""
        if not self.is_local:  # a login node may lack the compiler that the GPU nodes have
            return DeviceTraits(self.compute_capability)
        interprets_triton = os.environ.get("TRITON_INTERPRET") == "1"
        return DeviceTraits(self.compute_capability, has_compiler(), interprets_triton)

    def get_memory_per_rank(self, local_rank_count: int) -> float:
        """Return the bytes available to one rank: a GPU's memory, or an equal fraction of the host's."""
        return self.memory_bytes if self.gpu_count else self.memory_bytes / local_rank_count


def get_gpu_by_name(name: str) -> Hardware:
    """Return a node of 8 GPUs of the model that `name` identifies, such as "h100" or "NVIDIA H200 NVL"."""
    gpu_model = _match_gpu_model(name)
    if gpu_model is None:
        raise UserError(f"no GPU is named '{name}' (known: {', '.join(GPU_SPECS)}){suggest_match(name, GPU_SPECS)}")
    spec = GPU_SPECS[gpu_model]
    return Hardware(
        name=gpu_model,
        memory_bytes=spec.memory_gib * GIB,
        gpu_count=GPUS_PER_NODE,
        native_bf16=True,
        peak_flops=spec.peak_flops,
        compute_capability=spec.compute_capability,
        is_local=False,
    )


def detect_hardware() -> Hardware:
    """Return this machine's visible GPUs, or its CPU if there are none."""
    gpus = _detect_gpus()
    if gpus is not None:
        return gpus
    return Hardware("CPU", _get_host_memory_bytes(), gpu_count=0, native_bf16=_has_cpu_bf16())


def get_free_memory(*, on_cpu: bool) -> tuple[float, bool]:
    """Return the free bytes of the first GPU, or of the host with `on_cpu` or no GPU, and whether they are a GPU's."""
    gpus = None if on_cpu else _detect_gpus()
    if gpus is not None:
        return gpus.memory_bytes - gpus.used_bytes, True
    return min(psutil.virtual_memory().available, _get_host_memory_bytes()), False


def has_compiler() -> bool:
    """Return whether a C++ compiler is installed. torch.compile needs one on a CPU, and Triton for its launchers."""
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def _match_gpu_model(name: str) -> str | None:
    """Return the first key of GPU_SPECS whose words all occur in `name`."""
    words = set(re.split(r"[\s_-]+", name.upper()))
    return next((gpu_model for gpu_model in GPU_SPECS if set(gpu_model.upper().split()) <= words), None)


def _list_visible_devices() -> list[str]:
    """Return the indices or UUIDs of the GPUs that CUDA_VISIBLE_DEVICES allows."""
    try:
        pynvml.nvmlInit()
        device_count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return []
    if device_count == 0:
        return []
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return [str(index) for index in range(device_count)]
    device_ids = [device_id.strip() for device_id in visible_devices.split(",")]
    return [device_id for device_id in device_ids if device_id not in ("", "-1")]


def _detect_gpus() -> Hardware | None:
    """Describe the visible GPUs by the properties of the first."""
    device_ids = _list_visible_devices()
    if not device_ids:
        return None
    first_index = int(device_ids[0]) if device_ids[0].isdigit() else 0
    handle = pynvml.nvmlDeviceGetHandleByIndex(first_index)
    name = pynvml.nvmlDeviceGetName(handle)
    gpu_model = _match_gpu_model(name)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    compute_capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    return Hardware(
        name=name,
        memory_bytes=memory.total,
        gpu_count=len(device_ids),
        native_bf16=compute_capability >= MIN_BF16_CAPABILITY,
        peak_flops=GPU_SPECS[gpu_model].peak_flops if gpu_model else None,
        used_bytes=memory.used,
        compute_capability=compute_capability,
        driver_version=pynvml.nvmlSystemGetDriverVersion(),
    )


def _get_host_memory_bytes() -> int:
    """Return the physical memory, or the container's limit if that is lower."""
    physical_bytes = psutil.virtual_memory().total
    limit = CGROUP_MEMORY_LIMIT_PATH.read_text().strip() if CGROUP_MEMORY_LIMIT_PATH.exists() else ""
    return min(physical_bytes, int(limit)) if limit.isdigit() else physical_bytes


def _has_cpu_bf16() -> bool:
    """Without these instructions, a bf16 GEMM is 3 to 50 times slower than an fp32 one."""
    return re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()) is not None
