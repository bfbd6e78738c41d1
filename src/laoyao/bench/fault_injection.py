"""`laoyao drill`: kill a run at random times, and compare its losses with those of an uninterrupted run."""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import TypedDict

import psutil

from laoyao.checkpoint.directory import IN_PROGRESS_MARKER_PATTERN
from laoyao.data.synthetic import write_documents
from laoyao.errors import UserError
from laoyao.run.directory import RunDirectory
from laoyao.utils.files import read_rows
from laoyao.utils.logging import logger


class RunPhase(StrEnum):
    """What the run is doing when it is killed. The values are keys of the result's `kills`."""

    SAVE = "a save"
    STEP = "a step"
    STARTUP = "start-up"


class KillTarget(Enum):
    """The process that is killed."""

    SUPERVISOR = auto()
    """Its workers must die with it."""
    WORKER = auto()
    """The supervisor must end the other workers and exit with an error."""


class FaultInjectionResult(TypedDict):
    """The fields of `laoyao drill --json`."""

    kills: dict[str, int]
    """The number of kills in each phase, and the number that interrupted a save."""
    steps: int
    equal: bool
    largest_difference: float


PHASE_CYCLE = (RunPhase.SAVE, RunPhase.STEP, RunPhase.SAVE, RunPhase.STEP, RunPhase.STARTUP)
INTERRUPTED_SAVES_KEY = "left a save unfinished"
KILLED_RUN_OVERRIDES = ("save_interval=2", "keep_last_checkpoints=1", "max_restarts=0")
STEPS_PER_KILL = 6
EXTRA_STEPS = 8
VOCAB_SIZE = 512
TOKEN_COUNT = 2**18
POLL_INTERVAL_SECONDS = 0.002
MAX_STARTUP_DELAY_SECONDS = 4
MAX_JITTER_SECONDS = 0.15
EXIT_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class _TrainCommand:
    """`laoyao train` with the arguments that both runs have in common."""

    arguments: Sequence[str]
    log_path: Path

    def start_run(self, run: RunDirectory, overrides: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        """Start or resume `run`, and return its supervisor process."""
        command = [sys.executable, "-P", "-m", "laoyao", "train", *self.arguments, *overrides]
        with self.log_path.open("w") as log:
            return subprocess.Popen([*command, "--run-dir", str(run.path)], stdout=log, stderr=log)

    def wait_for_success(self, supervisor: subprocess.Popen[bytes]) -> None:
        """Wait for `supervisor`, and raise `UserError` with its last line of output if it fails."""
        if supervisor.wait():
            last_line = self.log_path.read_text().strip().rpartition("\n")[2]
            raise UserError(f"a training run of the fault injection failed: {last_line}")


def _wait_until(condition: Callable[[], bool], supervisor: subprocess.Popen[bytes]) -> None:
    """Wait until `condition` is true or `supervisor` exits."""
    while supervisor.poll() is None and not condition():
        time.sleep(POLL_INTERVAL_SECONDS)


def _count_completed_steps(run: RunDirectory) -> int:
    return run.metrics.read_bytes().count(b"\n")


def _has_save_in_progress(run: RunDirectory) -> bool:
    return any(run.checkpoints.glob(IN_PROGRESS_MARKER_PATTERN))


def _wait_for_phase(
    supervisor: subprocess.Popen[bytes], run: RunDirectory, phase: RunPhase, rng: random.Random
) -> None:
    start_time = time.time()
    if phase is RunPhase.STARTUP:
        time.sleep(rng.uniform(0, MAX_STARTUP_DELAY_SECONDS))
        return
    _wait_until(lambda: run.get_heartbeat_time() > start_time, supervisor)
    # The delay is a number of steps, so that the run also makes progress on a slow machine.
    target_step = _count_completed_steps(run) + rng.randint(1, 4)
    _wait_until(lambda: _count_completed_steps(run) >= target_step, supervisor)
    time.sleep(rng.uniform(0, MAX_JITTER_SECONDS))
    if phase is RunPhase.SAVE:
        _wait_until(lambda: _has_save_in_progress(run), supervisor)
        time.sleep(rng.uniform(0, MAX_JITTER_SECONDS))


def _kill_random_process(supervisor: subprocess.Popen[bytes], rng: random.Random) -> KillTarget | None:
    """Kill the supervisor or one worker, and wait for all workers to exit. Return None if the target had exited."""
    target = None
    with suppress(psutil.NoSuchProcess):
        workers = psutil.Process(supervisor.pid).children()
        if workers and rng.random() < 0.5:
            rng.choice(workers).kill()
            target = KillTarget.WORKER
        else:
            supervisor.kill()
            target = KillTarget.SUPERVISOR
        _, surviving_workers = psutil.wait_procs(workers, timeout=EXIT_TIMEOUT_SECONDS)
        if surviving_workers:
            raise UserError(f"a worker was still running {EXIT_TIMEOUT_SECONDS} s after its job was killed")
    return target


def _resume_and_kill(command: _TrainCommand, run: RunDirectory, phase: RunPhase, rng: random.Random) -> bool:
    """Start or resume `run`, and kill it during `phase`. Return False if it finished before the kill."""
    supervisor = command.start_run(run, KILLED_RUN_OVERRIDES)
    try:
        _wait_for_phase(supervisor, run, phase, rng)
        target = _kill_random_process(supervisor, rng)
        exit_status = supervisor.wait(EXIT_TIMEOUT_SECONDS)
    finally:
        supervisor.kill()
    if exit_status > 0 and target is not KillTarget.WORKER:  # the kill did not cause this error
        command.wait_for_success(supervisor)
    return exit_status != 0


def _read_losses(run: RunDirectory) -> list[tuple[int, float]]:
    """Return the step and the loss of every row of the run's metrics."""
    return [(row["step"], row["loss"]) for row in read_rows(run.metrics)]


def run_fault_injection(kill_count: int, nproc: int, seed: int, overrides: Sequence[str] = ()) -> FaultInjectionResult:
    """Train `tiny` with `overrides` on `nproc` ranks twice, once with `kill_count` kills, and compare the losses."""
    rng = random.Random(seed)
    step_count = STEPS_PER_KILL * kill_count + EXTRA_STEPS
    kill_counts = Counter[str]()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        data_directory = write_documents(root / "data", VOCAB_SIZE, TOKEN_COUNT, mean_length=60)
        arguments = ["tiny", "--data", str(data_directory), "--nproc", str(nproc), f"train_iters={step_count}"]
        command = _TrainCommand([*arguments, *overrides], root / "log")
        uninterrupted_run = RunDirectory(root / "uninterrupted")
        killed_run = RunDirectory(root / "killed")

        command.wait_for_success(command.start_run(uninterrupted_run))
        for kill_index in range(kill_count):
            phase = PHASE_CYCLE[kill_index % len(PHASE_CYCLE)]
            was_killed = _resume_and_kill(command, killed_run, phase, rng)
            # Adding 0 still creates the key, so that the result lists it.
            kill_counts[phase.value] += 1 if was_killed else 0
            kill_counts[INTERRUPTED_SAVES_KEY] += 1 if _has_save_in_progress(killed_run) else 0
            completed_steps = len(_read_losses(killed_run))
            logger.info(f"Kill {kill_index + 1} of {kill_count}, during {phase}, after step {completed_steps}")
        command.wait_for_success(command.start_run(killed_run))

        expected_losses = _read_losses(uninterrupted_run)
        actual_losses = _read_losses(killed_run)
    differences = [
        abs(actual - expected) for (_, actual), (_, expected) in zip(actual_losses, expected_losses, strict=False)
    ]
    return FaultInjectionResult(
        kills=dict(kill_counts),
        steps=step_count,
        equal=actual_losses == expected_losses,
        largest_difference=max(differences),
    )
