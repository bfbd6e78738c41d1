"""`laoyao doctor`: checks that this machine can train a run, before the run starts."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from laoyao.config import Recipe
from laoyao.data.manifest import read_manifest
from laoyao.errors import UserError
from laoyao.plan.estimate import estimate_run
from laoyao.plan.hardware import GIB, Hardware, detect_hardware, has_compiler
from laoyao.train.preflight import CheckResult, CheckState, run_preflight
from laoyao.train.prepare import TrainRequest, check_writable, load_node_request, load_requested_recipe
from laoyao.train.worker_environment import get_node_layout
from laoyao.utils import dependencies
from laoyao.utils.formatting import format_bytes, format_count
from laoyao.utils.subprocess_call import call_in_subprocess

type CheckOutcome = tuple[CheckState, str]
"""A check's state and its detail."""


def count_usable_gpus() -> int:
    """Run a kernel on each GPU that torch detects, and return their number. This creates CUDA contexts."""
    import torch

    for device_index in range(torch.cuda.device_count()):
        torch.ones(8, 8, device=device_index).square().sum().item()
    return torch.cuda.device_count()


def _check_gpus() -> CheckOutcome:
    hardware = detect_hardware()
    if not hardware.gpu_count:
        return CheckState.WARNING, "none is visible, so training runs on the CPU"
    usable_count = call_in_subprocess(f"{__name__}:{count_usable_gpus.__name__}")
    if usable_count != hardware.gpu_count:
        return CheckState.FAILED, f"the driver shows {hardware.gpu_count}, but torch can use {usable_count}"
    return CheckState.OK, f"{hardware.gpu_count} x {hardware.name}, {format_bytes(hardware.memory_bytes)} each"


def _check_versions() -> CheckOutcome:
    dependencies.ensure_bridge()
    return CheckState.OK, ", ".join(f"{name} {version}" for name, version in dependencies.get_versions().items())


def _check_compiler() -> CheckOutcome:
    if has_compiler():
        return CheckState.OK, "torch.compile can build"
    return CheckState.WARNING, "without g++, training is slower"


def _check_shared_memory() -> CheckOutcome:
    free_bytes = shutil.disk_usage("/dev/shm").free
    if free_bytes >= GIB:
        return CheckState.OK, f"{format_bytes(free_bytes)} free"
    return CheckState.WARNING, f"only {format_bytes(free_bytes)}; give Docker --ipc host"


def _find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, and otherwise its closest parent that does."""
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


@dataclass(frozen=True)
class _RequestChecks:
    """The checks that depend on the requested run."""

    request: TrainRequest
    recipe: Recipe
    hardware: Hardware
    world_size: int

    def _estimate_run(self) -> Mapping[str, Any]:
        return estimate_run(self.recipe, self.request.data, self.hardware, self.world_size)

    def check_data(self) -> CheckOutcome:
        """Check that the shards can be listed."""
        if self.request.data is None:
            return CheckState.WARNING, "no --data was given"
        manifest = read_manifest(self.request.data)
        token_count = sum(manifest.category_tokens.values())
        return CheckState.OK, f"{format_count(token_count)} tokens in {len(manifest.shards):,} shards"

    def check_memory(self) -> CheckOutcome:
        """Check that each rank's estimated memory is available."""
        estimate = self._estimate_run()
        required_size = format_bytes(estimate["needed_bytes"])
        available_size = format_bytes(estimate["available_bytes"])
        detail = f"the recipe needs {required_size} of {available_size} for each rank"
        if estimate["fits"]:
            return CheckState.OK, detail
        return CheckState.WARNING, f"{detail}: {estimate['advice']}"

    def check_disk(self) -> CheckOutcome:
        """Check that the run directory is writable, and has space for the checkpoints."""
        check_writable(self.request.run)
        directory = _find_existing_ancestor(self.request.run.path)
        free_bytes = shutil.disk_usage(directory).free
        required_bytes = self._estimate_run()["disk_bytes"]
        state = CheckState.OK if free_bytes >= required_bytes else CheckState.WARNING
        free_space = f"{format_bytes(free_bytes)} free in {directory}"
        return state, f"{free_space}; checkpoints take up to {format_bytes(required_bytes)}"


def run_checks(request: TrainRequest, nproc: int | None) -> Iterator[CheckResult]:
    """Yield the result of each check, for the run that `request` would start or resume with `nproc` local ranks."""
    hardware = detect_hardware()
    layout = get_node_layout()
    requested_world_size = layout.get_requested_world_size(nproc)
    default_world_size = max(hardware.gpu_count, 1) * layout.node_count
    request_checks = _RequestChecks(
        request, load_requested_recipe(request), hardware, requested_world_size or default_world_size
    )
    checks: dict[str, Callable[[], CheckOutcome]] = {
        "GPUs": _check_gpus,
        "versions": _check_versions,
        "compiler": _check_compiler,
        "shared memory": _check_shared_memory,
        "data": request_checks.check_data,
        "memory": request_checks.check_memory,
        "disk": request_checks.check_disk,
    }
    for name, check in checks.items():
        try:
            state, detail = check()
        except (UserError, OSError) as error:
            state = CheckState.FAILED
            detail = str(error)
        yield CheckResult(name, state, detail)

    try:
        node_request = load_node_request(request, requested_world_size, layout.node_count)
        recipe = node_request.resolve_settings().recipe
        preflight_results = run_preflight(recipe, node_request.local_rank_count, hardware)
    except UserError as error:
        preflight_results = [CheckResult("training", CheckState.FAILED, str(error))]
    yield from preflight_results
