"""Running the server. After a stop signal, in-flight requests finish before it exits."""

import os
import signal
from multiprocessing.pool import ThreadPool

from laoyao.errors import UserError
from laoyao.serve import lifecycle
from laoyao.serve.client import API_KEY_VARIABLE
from laoyao.utils.logging import logger
from laoyao.utils.processes import suspend_gc_for_imports


def _configure_environment(device_name: str) -> None:
    """Set the variables that torch and Megatron read. This must happen before they are imported."""
    device_type, _, device_index = device_name.lower().partition(":")
    if device_type == "cpu":  # Megatron uses a GPU whenever one is visible
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # nothing is compiled, and Dynamo's wrappers cost time in every step
    os.environ.pop("RANK", None)  # the server is not a rank of a distributed job
    os.environ["LOCAL_RANK"] = device_index if device_index.isdigit() else "0"


def _ignore_stop_signals() -> None:
    """uvicorn handles these signals while it runs, and raises them again after draining, which must be harmless."""
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: None)


def run_server(
    model_name: str,
    host: str,
    port: int,
    *,
    device_name: str,
    dtype_name: str,
    tokenizer_name: str | None,
    slot_count: int,
    queue_size: int,
    allow_unauthenticated: bool,
) -> None:
    """Load the model and serve it until SIGTERM or SIGINT. With `port=0`, the kernel selects a free port."""
    api_key = os.environ.get(API_KEY_VARIABLE) or None
    listens_on_loopback = lifecycle.is_loopback(host)
    if not (listens_on_loopback or api_key or allow_unauthenticated):
        raise UserError(
            f"--host {host} is reachable from other machines: set {API_KEY_VARIABLE}, "
            "or pass --no-api-key to allow unauthenticated requests"
        )
    _configure_environment(device_name)

    listener = lifecycle.create_listener(host, port)
    bound_port = listener.getsockname()[1]
    with listener, lifecycle.register_server(bound_port):
        with suspend_gc_for_imports():
            import uvicorn

            from laoyao.serve.app import create_app
            from laoyao.serve.model import load_served_model
            from laoyao.serve.scheduler import Scheduler

        # Load on a thread that then exits. While two threads have OpenMP teams, OpenMP's workers sleep between GEMMs.
        with ThreadPool(1) as pool:
            arguments = (model_name, device_name, dtype_name, tokenizer_name, lifecycle.get_log_path(bound_port))
            served_model = pool.apply(load_served_model, arguments)

        scheduler = Scheduler(served_model, slot_count, queue_size)
        uvicorn_config = uvicorn.Config(
            create_app(scheduler, api_key, listens_on_loopback),
            log_level="error",
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=lifecycle.DRAIN_TIMEOUT_SECONDS,
        )
        _ignore_stop_signals()
        logger.info(f"Serving {served_model.name} at {lifecycle.format_url(host, bound_port)}")
        uvicorn.Server(uvicorn_config).run([listener])
