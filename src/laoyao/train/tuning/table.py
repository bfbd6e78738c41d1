"""The table of a tuning's trials."""

from collections.abc import Sequence

from laoyao.run.tuning import Candidate, Trial, TrialState, Tuning
from laoyao.utils.formatting import format_bytes, format_table

HEADER = ("backend", "precision", "micro-batch", "tokens/s", "speedup", "MFU", "peak memory", "gradient error", "")


def describe_candidate(candidate: Candidate) -> str:
    """Return a name such as "torch + mlp in bf16, micro-batch 7"."""
    return f"{candidate.backend_name} in {candidate.precision}, micro-batch {candidate.micro_batch_size}"


def describe_trial(trial: Trial) -> str:
    """Return one line with the trial's speed, or with the reason that it was dropped."""
    name = describe_candidate(trial.candidate)
    if trial.state is TrialState.PASSED:
        return f"{name}: {trial.speed:,.0f} tokens/s"
    return f"Dropped {name} ({trial.state}): {trial.cause}"


def format_tuning(tuning: Tuning) -> str:
    """Return the table of all trials, the reason for each dropped candidate, and the selection."""
    passed_trials = [trial for trial in tuning.trials if trial.state is TrialState.PASSED]
    baseline_speed = passed_trials[0].speed
    lines = [format_table(HEADER, [_format_row(trial, baseline_speed, tuning.selected) for trial in tuning.trials])]
    lines += [describe_trial(trial) for trial in tuning.trials if trial.state is not TrialState.PASSED]
    lines += _compare_precisions(passed_trials)
    lines.append(f"Selected for {tuning.rank_count} x {tuning.hardware}: {describe_candidate(tuning.selected)}")
    return "\n".join(lines)


def _format_row(trial: Trial, baseline_speed: float, selected: Candidate) -> list[object]:
    candidate = trial.candidate
    row: list[object] = [candidate.backend_name, candidate.precision, candidate.micro_batch_size]
    gradient_error = "" if trial.gradient_error is None else f"{trial.gradient_error:.1e}"
    if trial.state is not TrialState.PASSED:
        return [*row, "", "", "", "", gradient_error, trial.state]
    speedup = f"{trial.speed / baseline_speed:.2f}x"
    row += [f"{trial.speed:,.0f}", speedup, f"{trial.mfu:.0%}", format_bytes(trial.peak_memory or 0), gradient_error]
    return [*row, "selected" if candidate == selected else ""]


def _compare_precisions(passed_trials: Sequence[Trial]) -> list[str]:
    """Return a line that compares FP8 with bf16, if one backend has passed in both."""
    fastest_trials = {}
    for trial in sorted(passed_trials, key=lambda trial: trial.speed):
        fastest_trials[trial.candidate.backend_name, trial.candidate.precision] = trial
    for (backend_name, precision), fp8_trial in fastest_trials.items():
        bf16_trial = fastest_trials.get((backend_name, "bf16"))
        if precision == "fp8" and bf16_trial is not None:
            speedup = fp8_trial.speed / bf16_trial.speed
            return [
                f"On {backend_name}, precision=fp8 runs at {speedup:.2f}x the speed of bf16. "
                f"Its gradient error is {fp8_trial.gradient_error:.1%}, and bf16's is {bf16_trial.gradient_error:.1%}"
            ]
    return []
