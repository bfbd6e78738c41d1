"""The software stacks that the parts run on, and Docker's restriction on system calls.

A stack is a combination of installed packages, which a dict of environment variables selects.
"""

import ctypes
import errno
import os
import sysconfig
from pathlib import Path

from laoyao.utils.subprocess_call import call_in_subprocess

INSTALLED_STACK = "installed"
NEWEST_STACK = "newest"
OLDEST_STACK = "oldest"
STACK_WITHOUT_APEX = "without apex"
STACK_WITHOUT_TE = "without te"

# From the Linux headers.
PR_SET_SECCOMP = 22
PR_SET_NO_NEW_PRIVS = 38
SECCOMP_MODE_FILTER = 2
SECCOMP_RET_ERRNO = 0x00050000
SECCOMP_RET_ALLOW = 0x7FFF0000
SYS_PIDFD_GETFD = 438
BPF_LD_W_ABS = 0x20
BPF_JMP_JEQ_K = 0x15
BPF_RET_K = 0x06


def list_stacks(site_directory):
    """Return the environment of each stack, by name, with the default stack first.

    `site_directory` is where scripts/gpu_check.sh installed the wheels. If it is None, the only stack is the current
    environment.
    """
    if site_directory is None:
        return {INSTALLED_STACK: dict(os.environ)}

    def create_environment(*subdirectories):
        python_path = [str(site_directory / name) for name in subdirectories]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([*python_path, os.environ["PYTHONPATH"]])}
        if "te" in subdirectories:
            environment |= _get_te_library_variables()
        return environment

    if not (site_directory / "te").exists():
        return {NEWEST_STACK: create_environment("newest"), OLDEST_STACK: create_environment("oldest")}
    return {
        NEWEST_STACK: create_environment("newest", "te", "apex"),
        OLDEST_STACK: create_environment("oldest", "te", "apex"),
        STACK_WITHOUT_APEX: create_environment("oldest", "te"),
        STACK_WITHOUT_TE: create_environment("newest"),
    }


def _get_te_library_variables():
    """Return the variables with which Transformer Engine finds the CUDA and cuDNN libraries of NVIDIA's wheels."""
    nvidia_directory = Path(sysconfig.get_path("purelib")) / "nvidia"
    library_path = [str(nvidia_directory / "cu13/lib"), str(nvidia_directory / "cudnn/lib")]
    if os.environ.get("LD_LIBRARY_PATH"):
        library_path.append(os.environ["LD_LIBRARY_PATH"])
    return {"CUDNN_HOME": str(nvidia_directory / "cudnn"), "LD_LIBRARY_PATH": os.pathsep.join(library_path)}


def get_default_stack(stacks):
    """Return the name of the first stack."""
    return next(iter(stacks))


def has_transformer_engine(stacks):
    """Return whether the default stack has Transformer Engine."""
    if STACK_WITHOUT_TE in stacks:  # this stack exists only if the others were given Transformer Engine
        return True
    environment = stacks[get_default_stack(stacks)]
    return call_in_subprocess("laoyao.utils.dependencies:can_import_transformer_engine", environment)


class _SockFilter(ctypes.Structure):
    """One BPF instruction: the opcode, the jump offsets for true and false, and the operand."""

    _fields_ = (("code", ctypes.c_uint16), ("jt", ctypes.c_uint8), ("jf", ctypes.c_uint8), ("k", ctypes.c_uint32))


class _SockFprog(ctypes.Structure):
    """A BPF program."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.POINTER(_SockFilter)))


def deny_pidfd_getfd():
    """Make `pidfd_getfd` fail with EPERM, as Docker's default seccomp profile does.

    The filter is permanent. It applies to the calling thread, and to the threads and processes that it starts.
    """
    instructions = (_SockFilter * 4)(
        _SockFilter(code=BPF_LD_W_ABS, k=0),  # load the system call's number
        _SockFilter(code=BPF_JMP_JEQ_K, k=SYS_PIDFD_GETFD, jt=1),
        _SockFilter(code=BPF_RET_K, k=SECCOMP_RET_ALLOW),
        _SockFilter(code=BPF_RET_K, k=SECCOMP_RET_ERRNO | errno.EPERM),
    )
    program = _SockFprog(len(instructions), instructions)
    _call_prctl(PR_SET_NO_NEW_PRIVS, 1, 0)  # without this, only root can install a filter
    _call_prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.byref(program))


def _call_prctl(option, first_argument, second_argument):
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(option, first_argument, second_argument, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "the seccomp filter could not be installed")
