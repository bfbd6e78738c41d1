"""Warnings about loss spikes and dead experts."""

from laoyao.bridge.callbacks.anomaly import WINDOW_STEPS, AnomalyDetector

BALANCED_LOAD = [[0.25, 0.25, 0.5]]
LOAD_WITH_IDLE_EXPERT = [[0.5, 0.5, 0.0]]


def collect_warnings(losses, expert_loads):
    """Return the warnings by step, for the steps that have any."""
    detector = AnomalyDetector(moe_layers=(3,))
    warnings = [detector.check_step(loss, load) for loss, load in zip(losses, expert_loads, strict=True)]
    return {step: step_warnings for step, step_warnings in enumerate(warnings, start=1) if step_warnings}


def test_detector_reports_a_loss_spike_and_a_dead_expert_once():
    losses = [9.0 if step == 70 else 3.0 for step in range(1, 100)]
    assert collect_warnings(losses, [LOAD_WITH_IDLE_EXPERT] * len(losses)) == {
        WINDOW_STEPS: [f"expert 2 of layer 3 has had almost no tokens for {WINDOW_STEPS} steps"],
        70: ["the loss jumped to 9.000 from about 3.000"],
    }


def test_detector_counts_only_consecutive_idle_steps():
    idle_period = [LOAD_WITH_IDLE_EXPERT] * (WINDOW_STEPS - 1)
    expert_loads = [*idle_period, BALANCED_LOAD, *idle_period]
    assert collect_warnings([3.0] * len(expert_loads), expert_loads) == {}
