"""The current process's device, its peak memory usage and its GEMM throughput."""

import resource
import time

import torch

GEMM_REPETITIONS = 6


def get_device() -> torch.device:
    """Return the current CUDA device, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def get_peak_memory() -> int:
    """Return the peak memory usage in bytes: allocated CUDA memory, or the resident set size without a GPU."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_matmul_flops(precision: str) -> float:
    """Return the best FLOP/s of a large GEMM, in fp32 if that is the `precision` and otherwise in bf16.

    This is the denominator of MFU on hardware without a published peak.
    """
    device = get_device()
    size = 8192 if device.type == "cuda" else 768
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16
    matrix = torch.empty((size, size), dtype=dtype, device=device)
    matrix.uniform_(generator=torch.Generator(device))  # a separate generator preserves the global RNG state
    durations = []
    for _ in range(GEMM_REPETITIONS):
        start_time = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # synchronizes with the GPU
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)
