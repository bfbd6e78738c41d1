"""The server as a process: its listening socket, its PID file, and stopping it. This module does not import torch."""

import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from laoyao.errors import UserError
from laoyao.utils.dependencies import get_cache_directory
from laoyao.utils.files import read_record, write_record

DRAIN_TIMEOUT_SECONDS = 120  # for in-flight requests, after a stop signal
STOP_TIMEOUT_SECONDS = DRAIN_TIMEOUT_SECONDS + 10
STOP_POLL_SECONDS = 0.1
START_TIME_TOLERANCE_SECONDS = 2
LISTEN_BACKLOG = 1024


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost"."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_ipv6(host: str) -> bool:
    return ":" in host


def format_url(host: str, port: int) -> str:
    """Return the base URL of a server."""
    return f"http://[{host}]:{port}" if _is_ipv6(host) else f"http://{host}:{port}"


def create_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. With `port=0`, the kernel selects a free port."""
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        # `create_server` appends the address in parentheses.
        reason = error.strerror.partition(" (")[0] if error.strerror else str(error)
        raise UserError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None


def _get_file_prefix() -> str:
    """Include the host name, because the nodes of a cluster may share the cache directory."""
    return f"server-{socket.gethostname()}-"


def _get_pid_file(port: int) -> Path:
    return get_cache_directory() / f"{_get_file_prefix()}{port}.json"


def get_log_path(port: int) -> Path:
    """Return the file that receives Megatron's output while the server on `port` loads its model."""
    return _get_pid_file(port).with_suffix(".log")


@contextmanager
def register_server(port: int) -> Iterator[None]:
    """Record this process as the server on `port`, for the duration of the block."""
    pid_file = _get_pid_file(port)
    # The start time distinguishes the server from a later process that reuses its PID.
    write_record(pid_file, {"pid": os.getpid(), "started": psutil.Process().create_time()})
    try:
        yield
    finally:
        pid_file.unlink(missing_ok=True)


def _find_server_process(pid_file: Path) -> psutil.Process | None:
    """Return the running process that wrote `pid_file`, or None if the file is absent or stale."""
    try:
        record = read_record(pid_file)
        process = psutil.Process(record["pid"])
        is_same_process = abs(process.create_time() - record["started"]) < START_TIME_TOLERANCE_SECONDS
        if is_same_process and process.status() != psutil.STATUS_ZOMBIE:
            return process
    except (FileNotFoundError, psutil.NoSuchProcess):
        pass
    return None


def find_server_port(pid: int) -> int | None:
    """Return the port that the process `pid` has registered, or None if it has not registered one."""
    for pid_file in get_cache_directory().glob(f"{_get_file_prefix()}*.json"):
        process = _find_server_process(pid_file)
        if process is not None and process.pid == pid:
            return int(pid_file.stem.rpartition("-")[2])
    return None


def stop_server(port: int) -> bool:
    """Send SIGTERM to the server on `port`, and wait until it has drained. Return whether a server was running."""
    pid_file = _get_pid_file(port)
    process = _find_server_process(pid_file)
    if process is None:
        return False
    try:
        process.terminate()
    except psutil.NoSuchProcess:
        return False

    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        _exited, alive = psutil.wait_procs([process], timeout=STOP_POLL_SECONDS)
        if not alive or not pid_file.exists():
            return True
    raise UserError(
        f"the server on port {port} did not stop within {STOP_TIMEOUT_SECONDS} s; kill process {process.pid}"
    )
