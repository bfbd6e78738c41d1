"""Workarounds for running Megatron without a GPU.

Megatron hard-codes CUDA, so each of its modules gets a proxy of `torch` that maps CUDA calls to the CPU. Only Megatron
and nvidia-resiliency-ext are patched: the compiler, the profiler and transformers use the real `torch.cuda`.
"""

import collections
import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any, Self, SupportsInt

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

CPU_DEVICE = torch.device("cpu")
PATCHED_PACKAGES = ("megatron.", "nvidia_resiliency_ext.checkpointing.")
TENSOR_FACTORY_NAMES = ("tensor", "zeros", "ones", "empty", "full", "arange")


def _do_nothing(*_args: object, **_kwargs: object) -> None:
    return None


class _NoOpHandle:
    """A stub for a CUDA stream, a CUDA event or a collective's work handle, since CPU operations are synchronous."""

    __init__ = _do_nothing

    def __getattr__(self, _name: str) -> Callable[..., Self]:
        return lambda *_args, **_kwargs: self


def _create_module_proxy(module: ModuleType, **overrides: object) -> ModuleType:
    """Return a copy of `module` in which `overrides` replace attributes."""
    proxy = ModuleType(f"{module.__name__}_on_cpu")
    attributes = {name: value for name, value in vars(module).items() if name not in ("__name__", "__spec__")}
    vars(proxy).update(attributes)
    vars(proxy)["__getattr__"] = functools.partial(getattr, module)  # for lazily imported submodules
    vars(proxy).update(overrides)
    return proxy


def _is_cuda_device(device: object) -> bool:
    return str(device).startswith("cuda")


def _wrap_tensor_factory(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a function such as `torch.zeros`, so that it maps CUDA to the CPU and ignores `pin_memory`."""

    def create_tensor(*args: object, device: object = None, pin_memory: bool = False, **kwargs: object) -> Tensor:
        return factory(*args, device=CPU_DEVICE if _is_cuda_device(device) else device, **kwargs)

    return create_tensor


class _DeviceMetaclass(type):
    """The metaclass of a replacement for `torch.device` that maps CUDA to the CPU, and still supports `isinstance`."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.device)

    def __call__(cls, device_type: str, *index: int) -> torch.device:
        return CPU_DEVICE if _is_cuda_device(device_type) else torch.device(device_type, *index)


def _convert_split_sizes(split_sizes: Iterable[SupportsInt] | None) -> list[int] | None:
    return None if split_sizes is None else [int(size) for size in split_sizes]


def _all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Iterable[SupportsInt] | None = None,
    input_split_sizes: Iterable[SupportsInt] | None = None,
    **kwargs: Any,
) -> object:
    """Accept split sizes as tensors, which Megatron converts to lists only when it copies them from a GPU."""
    return torch.distributed.all_to_all_single(
        output, input, _convert_split_sizes(output_split_sizes), _convert_split_sizes(input_split_sizes), **kwargs
    )


def _all_gather(
    outputs: list[Tensor], local_tensor: Tensor, group: ProcessGroup | None = None, async_op: bool = False
) -> object:
    """Support tensors of different shapes, which Gloo does not. With Muon, each rank has different layers."""
    if all(output.shape == local_tensor.shape for output in outputs):
        return torch.distributed.all_gather(outputs, local_tensor, group, async_op=async_op)
    outputs[torch.distributed.get_rank(group)].copy_(local_tensor)
    for rank, output in enumerate(outputs):
        torch.distributed.broadcast(output, group=group, group_src=rank)
    return _NoOpHandle()


def _create_cuda_proxy() -> ModuleType:
    return _create_module_proxy(
        torch.cuda,
        current_device=lambda: CPU_DEVICE,
        device_count=lambda: 1,
        set_device=_do_nothing,
        synchronize=_do_nothing,
        nvtx=SimpleNamespace(range_push=_do_nothing, range_pop=_do_nothing),
        # Memory
        memory_stats=lambda *_args: collections.defaultdict(int),
        reset_peak_memory_stats=_do_nothing,
        empty_cache=_do_nothing,
        # Streams
        Stream=_NoOpHandle,
        Event=_NoOpHandle,
        current_stream=_NoOpHandle,
        default_stream=_NoOpHandle,
        stream=lambda _stream: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        # Megatron's RNG trackers swap generator states, which also works with the CPU generator.
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *_args, **_kwargs: torch.get_rng_state(),
        set_rng_state=lambda state, *_args, **_kwargs: torch.set_rng_state(state),
    )


def _create_torch_proxy() -> ModuleType:
    factories = {name: _wrap_tensor_factory(getattr(torch, name)) for name in TENSOR_FACTORY_NAMES}
    return _create_module_proxy(
        torch,
        cuda=_create_cuda_proxy(),
        distributed=_create_module_proxy(
            torch.distributed, all_to_all_single=_all_to_all_single, all_gather=_all_gather
        ),
        device=_DeviceMetaclass("device", (), {}),
        **factories,
    )


def _install_torch_proxy(torch_proxy: ModuleType) -> None:
    """Replace the global `torch` in each module of `PATCHED_PACKAGES`, whether it is imported already or later."""

    def patch_module(module: ModuleType) -> None:
        if vars(module).get("torch") is torch:
            vars(module)["torch"] = torch_proxy

    class PatchingLoader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            patch_module(module)

    class PatchingFinder(PathFinder):
        @classmethod
        def find_spec(
            cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            if not name.startswith(PATCHED_PACKAGES):
                return None
            spec = super().find_spec(name, path, target)
            if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
                spec.loader = PatchingLoader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, PatchingFinder)
    for name, module in list(sys.modules.items()):
        if name.startswith(PATCHED_PACKAGES):
            patch_module(module)


def _patch_cuda_methods() -> None:
    """Patch `Tensor.type`, `Tensor.cuda` and `Module.cuda` for the entire process: a proxy cannot replace methods."""
    original_type: Callable[..., object] = Tensor.type

    def get_type_or_cast(tensor: Tensor, *args: object, **kwargs: object) -> object:
        """Megatron's optimizer compares `tensor.type()` with names such as "torch.cuda.FloatTensor"."""
        is_name_query = not args and not kwargs
        if is_name_query and "megatron" in sys._getframe(1).f_globals["__name__"]:
            return str(original_type(tensor)).replace(".", ".cuda.")
        return original_type(tensor, *args, **kwargs)

    def return_self(self: object, *_args: object, **_kwargs: object) -> object:
        return self

    Tensor.type = get_type_or_cast  # type: ignore[assignment, method-assign]
    Tensor.cuda = return_self  # type: ignore[assignment, method-assign]
    torch.nn.Module.cuda = return_self  # type: ignore[assignment, method-assign]


def redirect_cuda_to_cpu() -> None:
    """Map Megatron's CUDA calls to the CPU, and hide Transformer Engine, which needs a GPU."""
    sys.modules["transformer_engine"] = None  # type: ignore[assignment]
    _install_torch_proxy(_create_torch_proxy())
    _patch_cuda_methods()


def hide_apex() -> None:
    """Make importing Apex fail. Otherwise, Megatron selects its norm and its Adam, which run only on a GPU."""
    sys.modules["apex"] = None  # type: ignore[assignment]


def skip_cuda_setup() -> None:
    """Disable Bridge's CUDA check and its GPU kernel warm-up, and make the RNG trackers use the CPU generator."""
    from megatron.bridge.training import setup
    from megatron.core.tensor_parallel import random as megatron_random

    setup.initialize_megatron = functools.partial(setup.initialize_megatron, allow_no_cuda=True)
    setup.set_jit_fusion_options = _do_nothing
    cuda_proxy = megatron_random.torch.cuda
    megatron_random._get_cuda_rng_state = cuda_proxy.get_rng_state
    megatron_random._set_cuda_rng_state = cuda_proxy.set_rng_state
    random_logger = logging.getLogger(megatron_random.__name__)
    random_logger.addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())
