"""Workarounds that let Bridge's wheel import and exit without the other packages of the NeMo image."""

import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

# These modules check once, at import, whether Transformer Engine (TE) is installed.
TE_DETECTING_MODULES = (
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.training",
    "modelopt.torch.distill.plugins.megatron",
)


def _can_import(module_name: str) -> bool:
    try:
        importlib.import_module(module_name)
    except (ImportError, OSError, RuntimeError):  # a build for another CUDA version raises the last two
        return False
    return True


def _register_uninitialized_package(name: str) -> ModuleType:
    """Add a package to `sys.modules` without running its __init__.py, so that its submodules can be imported."""
    spec = importlib.util.find_spec(name)
    assert spec is not None
    package = importlib.util.module_from_spec(spec)
    sys.modules[name] = package
    parent_name, _, child_name = name.rpartition(".")
    setattr(sys.modules[parent_name], child_name, package)
    return package


def _create_module_stubs() -> dict[str, MagicMock]:
    """Return a stub, by module name, for each missing module that Bridge imports unconditionally."""
    stubs = {}
    if not _can_import("transformer_engine.pytorch"):
        for module_name in TE_DETECTING_MODULES:  # they must not mistake the stub for TE
            importlib.import_module(module_name)
        te_stub = MagicMock()
        stubs["transformer_engine"] = te_stub
        stubs["transformer_engine.pytorch"] = te_stub.pytorch
    if not _can_import("nvidia_resiliency_ext"):
        stubs["nvidia_resiliency_ext.inprocess"] = MagicMock()  # Bridge 0.5 imports it for a type hint
    return stubs


@contextmanager
def _install_module_stubs(stubs: dict[str, MagicMock]) -> Iterator[None]:
    """`mock.patch.dict` is unsuitable, because on exit it would also remove the modules imported in the block."""
    original_modules = {name: sys.modules[name] for name in stubs if name in sys.modules}
    sys.modules.update(stubs)
    try:
        yield
    finally:
        for name in stubs:
            del sys.modules[name]
        sys.modules.update(original_modules)


def _initialize_on_demand(packages: list[ModuleType]) -> None:
    """Run the packages' __init__.py files when a user's script imports one of their classes, such as `AutoBridge`."""

    def get_attribute(package: ModuleType, name: str) -> object:
        is_class_name = name[0].isupper()
        if not is_class_name:
            raise AttributeError(f"module {package.__name__!r} has no attribute {name!r}")
        for uninitialized_package in packages:
            del vars(uninitialized_package)["__getattr__"]
        for uninitialized_package in packages:
            assert uninitialized_package.__loader__ is not None
            uninitialized_package.__loader__.exec_module(uninitialized_package)  # type: ignore[attr-defined]
        return getattr(package, name)

    for package in packages:
        vars(package)["__getattr__"] = partial(get_attribute, package)


def import_without_model_families() -> None:
    """Import Bridge's training code without running the __init__.py of `megatron.bridge` and of its `models`.

    Those two files import every model family, and the families need packages that training does not.
    """
    if "megatron.bridge" in sys.modules:
        return
    stubs = _create_module_stubs()
    importlib.import_module("megatron")
    bridge_package = _register_uninitialized_package("megatron.bridge")
    models_package = _register_uninitialized_package("megatron.bridge.models")
    # Bridge logs a traceback for each TE module that it does not find.
    import_logger = logging.getLogger("megatron.bridge.utils.import_utils")
    import_logger.addFilter(lambda record: "Traceback" not in record.getMessage())
    with _install_module_stubs(stubs):
        importlib.import_module("megatron.bridge.models.conversion")  # first, to avoid a circular import
        for module_name, class_name in (("gpt_provider", "GPTModelProvider"), ("t5_provider", "T5ModelProvider")):
            module = importlib.import_module(f"megatron.bridge.models.{module_name}")
            setattr(models_package, class_name, getattr(module, class_name))
        importlib.import_module("megatron.bridge.training.pretrain")
    _initialize_on_demand([models_package, bridge_package])


def import_released_muon() -> None:
    """Alias `emerging_optimizers.legacy_soap`, which no release has. If its import fails, Core 0.21 disables Muon."""
    if importlib.util.find_spec("emerging_optimizers") and not _can_import("emerging_optimizers.legacy_soap"):
        sys.modules["emerging_optimizers.legacy_soap"] = importlib.import_module("emerging_optimizers.soap")


def use_prebuilt_dataset_helpers() -> None:
    """Skip the `make` that Bridge runs at each start, in a wheel (which has no Makefile) or a read-only image."""
    from megatron.bridge.training import initialize
    from megatron.core import datasets

    directory = Path(datasets.__path__[0])
    if not (directory / "Makefile").exists() or not os.access(directory, os.W_OK):
        initialize.compile_helpers = lambda: None


def suppress_exit_tracebacks() -> None:
    """Filter out Bridge 0.8's tracebacks for a requested exit, and for missing packages that its cleanup imports."""

    def should_log(record: logging.LogRecord) -> bool:
        exception = record.exc_info[1] if record.exc_info else None
        return not isinstance(exception, SystemExit | ImportError)

    for module_name in ("pretrain", "train", "initialize"):
        logging.getLogger(f"megatron.bridge.training.{module_name}").addFilter(should_log)
