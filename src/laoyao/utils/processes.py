"""Process-level utilities: CPU affinity, garbage collection, the C heap, and termination with the parent."""

import atexit
import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

PR_SET_PDEATHSIG = 1
MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl  # resolved at import, because `set_parent_death_signal` may run between fork and exec

atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks


def get_core_count() -> int:
    """Return the number of CPU cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0))


@contextmanager
def suspend_gc_for_imports() -> Iterator[None]:
    """Disable garbage collection in the block. If it imports a module, exclude all live objects from later passes.

    Importing torch or Megatron creates millions of permanent objects, and scanning them takes 40% of the import time.
    """
    was_enabled = gc.isenabled()
    initial_module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > initial_module_count:
            gc.freeze()
        if was_enabled:
            gc.enable()


def trim_heap() -> None:
    """Return free heap memory to the kernel. Until then, glibc reserves it for the arena of the thread that used it."""
    _libc.malloc_trim(0)


def create_memory_file(name: str) -> int:
    """Return the descriptor of a new memfd. Conda's Python has no `os.memfd_create`."""
    descriptor = _libc.memfd_create(name.encode(), MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create failed for {name}")
    return descriptor


def set_parent_death_signal(parent_pid: int) -> None:
    """Make the kernel send SIGKILL to this process when its parent, `parent_pid`, exits or is killed."""
    _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # the parent exited before the signal was set
        os._exit(1)
