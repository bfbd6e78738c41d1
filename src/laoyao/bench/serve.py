"""`laoyao bench serve`: one client against transformers' cached `generate`, and concurrent clients against one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from laoyao.errors import UserError
from laoyao.inference.loading import LoadedModel, load_model
from laoyao.serve.client import is_server_healthy, stream_completion
from laoyao.serve.lifecycle import find_server_port, format_url

PROMPT_LENGTH = 32
MAX_NEW_TOKENS = 64
CLIENT_COUNT = 16
ROUND_COUNT = 3
SEQUENTIAL_PROMPTS_PER_ROUND = 4
STARTUP_POLL_SECONDS = 0.1


class ServeBenchmarkResult(TypedDict):
    """The `--json` result. Throughputs and latencies are medians."""

    tokens_per_second: dict[str, float]
    seconds_to_first_token: dict[str, float]
    ratios: dict[str, float]


@dataclass(frozen=True)
class ServerProcess:
    """A `laoyao serve` subprocess that is ready for requests."""

    url: str
    process: subprocess.Popen[bytes]


def _wait_for_server(process: subprocess.Popen[bytes], log_path: Path) -> str:
    """Return the server's URL once it is healthy. If it exits first, raise with the last line of `log_path`."""
    while process.poll() is None:
        port = find_server_port(process.pid)
        if port is not None:
            url = format_url("127.0.0.1", port)
            if is_server_healthy(url):
                return url
        time.sleep(STARTUP_POLL_SECONDS)
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    raise UserError(f"the server did not start: {last_line}")


@contextmanager
def start_server(
    model_name: str, *arguments: str, extra_environment: Mapping[str, str] | None = None
) -> Iterator[ServerProcess]:
    """Run `laoyao serve` on a free port, and kill it when the block ends.

    The port is read from the server's PID file, so `extra_environment` must not change the cache directory.
    """
    command = [sys.executable, "-P", "-m", "laoyao", "serve", model_name, "--port", "0", *arguments]
    environment = {**os.environ, **(extra_environment or {})}
    with (
        tempfile.NamedTemporaryFile() as log_file,
        subprocess.Popen(command, stderr=log_file, env=environment) as process,
    ):
        try:
            yield ServerProcess(_wait_for_server(process, Path(log_file.name)), process)
        finally:
            process.kill()


@dataclass(frozen=True)
class _RequestTiming:
    token_count: int
    first_token_seconds: float


def _time_request(url: str, prompt_ids: list[int]) -> _RequestTiming:
    body = {"prompt": prompt_ids, "max_tokens": MAX_NEW_TOKENS, "temperature": 0}
    start_time = time.perf_counter()
    arrival_times = [time.perf_counter() for _ in stream_completion(url, body)]
    return _RequestTiming(len(arrival_times), arrival_times[0] - start_time)


@dataclass
class _ServerMeasurements:
    """The throughput of each round, and the latency of each request."""

    tokens_per_second: list[float] = field(default_factory=list)
    first_token_seconds: list[float] = field(default_factory=list)

    def record_round(self, request_timings: Iterable[_RequestTiming], start_time: float) -> None:
        """Wait for the requests of one round, which began at `start_time` on `time.perf_counter`."""
        timings = list(request_timings)
        elapsed_seconds = time.perf_counter() - start_time
        self.tokens_per_second.append(sum(timing.token_count for timing in timings) / elapsed_seconds)
        self.first_token_seconds += [timing.first_token_seconds for timing in timings]


def _measure_transformers_throughput(loaded_model: LoadedModel, prompts: Tensor) -> float:
    """Return the tokens per second of `generate` on one row of `prompts` [prompt_count, PROMPT_LENGTH] at a time."""
    model = loaded_model.model
    start_time = time.perf_counter()
    token_count = 0
    for input_ids in prompts.to(model.device).split(1):
        output_ids = model.generate(
            input_ids, attention_mask=torch.ones_like(input_ids), do_sample=False, max_new_tokens=MAX_NEW_TOKENS
        )
        token_count += output_ids.shape[1] - PROMPT_LENGTH
    return token_count / (time.perf_counter() - start_time)


def run_benchmark(model_name: str, device_name: str, dtype_name: str) -> ServeBenchmarkResult:
    """Measure transformers, sequential requests and concurrent requests in interleaved rounds, on random prompts."""
    loaded_model = load_model(model_name, device_name, dtype_name)
    vocab_size = len(loaded_model.prompt_tokenizer.tokenizer)
    prompts = torch.randint(vocab_size, (CLIENT_COUNT, PROMPT_LENGTH), generator=torch.Generator())

    transformers_throughputs = []
    sequential = _ServerMeasurements()
    concurrent = _ServerMeasurements()
    with (
        start_server(model_name, "--device", device_name, "--dtype", dtype_name) as server,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        time_request = partial(_time_request, server.url)
        for round_prompts in prompts.split(SEQUENTIAL_PROMPTS_PER_ROUND)[:ROUND_COUNT]:
            transformers_throughputs.append(_measure_transformers_throughput(loaded_model, round_prompts))
            start_time = time.perf_counter()
            sequential.record_round(map(time_request, round_prompts.tolist()), start_time)
            start_time = time.perf_counter()
            concurrent.record_round(pool.map(time_request, prompts.tolist()), start_time)

    transformers_throughput = statistics.median(transformers_throughputs)
    sequential_throughput = statistics.median(sequential.tokens_per_second)
    concurrent_throughput = statistics.median(concurrent.tokens_per_second)
    return {
        "tokens_per_second": {
            "transformers": transformers_throughput,
            "one_at_a_time": sequential_throughput,
            "all_at_once": concurrent_throughput,
        },
        "seconds_to_first_token": {
            "one_at_a_time": statistics.median(sequential.first_token_seconds),
            "all_at_once": statistics.median(concurrent.first_token_seconds),
        },
        "ratios": {
            "transformers": sequential_throughput / transformers_throughput,
            "one_at_a_time": concurrent_throughput / sequential_throughput,
        },
    }
