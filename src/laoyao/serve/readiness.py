"""`laoyao serve --check`: whether the server could start, without loading the model or importing torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from laoyao.checkpoint.directory import find_checkpoint
from laoyao.config import Shape
from laoyao.config.shape import validate_architecture
from laoyao.data.tokenizer import Tokenizer
from laoyao.errors import UserError
from laoyao.inference.source import ModelKind, ModelSource, resolve_model_source
from laoyao.plan.hardware import GIB, get_free_memory
from laoyao.serve.lifecycle import create_listener
from laoyao.utils.formatting import format_bytes

BF16_BYTES = 2
FP32_BYTES = 4
MEMORY_OVERHEAD_BYTES = 2 * GIB  # everything except the weights


@dataclass(frozen=True)
class CheckResult:
    """The result of one readiness check."""

    name: str
    passed: bool
    detail: str  # what was found, or why the check failed


@dataclass(frozen=True)
class _ModelFiles:
    directory: Path
    parameter_count: float


def _inspect_model(source: ModelSource) -> _ModelFiles:
    if source.kind is not ModelKind.CHECKPOINT:
        source.require_model_directory()
        weight_bytes = sum(path.stat().st_size for path in source.path.glob("*.safetensors"))
        return _ModelFiles(source.path, weight_bytes / BF16_BYTES)  # an overestimate for weights in fp32
    checkpoint = find_checkpoint(source.path)
    model_config = checkpoint.read_run_config()["model"]
    validate_architecture(model_config, checkpoint.path)
    return _ModelFiles(checkpoint.path, Shape.from_megatron(model_config, checkpoint.path).count_parameters())


def _check_model(source: ModelSource) -> str:
    return str(_inspect_model(source).directory)


def _find_tokenizer(source: ModelSource, tokenizer_name: str | None) -> Tokenizer | None:
    if tokenizer_name:
        return Tokenizer.from_name(tokenizer_name)
    if Tokenizer.exists_in(source.path):
        return Tokenizer(source.path)
    return Tokenizer.from_checkpoint(_inspect_model(source).directory)


def _check_tokenizer(source: ModelSource, tokenizer_name: str | None) -> str:
    tokenizer = _find_tokenizer(source, tokenizer_name)
    if tokenizer is None:
        raise UserError(f"no tokenizer was saved with {source.path}; pass one in --tokenizer-dir")
    return f"{tokenizer.vocab_size:,} tokens in {tokenizer.directory}"


def _check_memory(source: ModelSource, on_cpu: bool) -> str:
    free_bytes, is_gpu_memory = get_free_memory(on_cpu=on_cpu)
    bytes_per_parameter = BF16_BYTES if is_gpu_memory else FP32_BYTES
    required_bytes = _inspect_model(source).parameter_count * bytes_per_parameter + MEMORY_OVERHEAD_BYTES
    device_name = "GPU" if is_gpu_memory else "host"
    detail = (
        f"about {format_bytes(required_bytes)} are needed, and the {device_name} has {format_bytes(free_bytes)} free"
    )
    if required_bytes > free_bytes:
        raise UserError(detail)
    return detail


def _check_port(host: str, port: int) -> str:
    create_listener(host, port).close()
    return f"{host}:{port} is free"


def _run_check(name: str, check: Callable[[], str]) -> CheckResult:
    try:
        return CheckResult(name, passed=True, detail=check())
    except UserError as error:
        return CheckResult(name, passed=False, detail=str(error))


def check_readiness(
    model_name: str, tokenizer_name: str | None, host: str, port: int, *, on_cpu: bool
) -> list[CheckResult]:
    """Check the model, the tokenizer, the free memory and the port. A failed check does not stop the others."""
    source = resolve_model_source(model_name)
    return [
        _run_check("model", lambda: _check_model(source)),
        _run_check("tokenizer", lambda: _check_tokenizer(source, tokenizer_name)),
        _run_check("memory", lambda: _check_memory(source, on_cpu)),
        _run_check("port", lambda: _check_port(host, port)),
    ]
