"""The order of tuning's trials and the selection, with simulated speeds."""

import math

import pytest
from helpers.tuning import create_gpu_search_space, simulate_tuning

from laoyao.run.tuning import TrialState


def create_speed_model(torch_speed=100, **kernel_gains):
    def get_speed(candidate):
        speed = torch_speed if candidate.layers == "torch" else 100
        return speed * math.prod(kernel_gains.get(kernel, 1) for kernel in candidate.kernels)

    return get_speed


@pytest.mark.parametrize(
    ("speed_model", "expected_backend"),
    [
        (create_speed_model(), "te"),
        (create_speed_model(109), "te"),
        (create_speed_model(111), "torch"),
        (create_speed_model(loss=1.005), "te"),
        (create_speed_model(loss=1.05, attention=1.02, mlp=1.09), "te + loss + attention"),
        (create_speed_model(95, mlp=1.2, loss=1.05, attention=0.9), "torch + mlp + loss"),
    ],
)
def test_fastest_backend_wins_and_te_has_a_margin(speed_model, expected_backend):
    assert simulate_tuning(create_gpu_search_space(), speed_model).selected.backend_name == expected_backend


@pytest.mark.parametrize("state", [TrialState.INCORRECT, TrialState.CRASHED, TrialState.TIMED_OUT])
def test_failed_te_is_never_selected(state):
    tuning = simulate_tuning(create_gpu_search_space(), lambda candidate: state if candidate.layers == "te" else 1)
    assert tuning.selected.backend_name == "torch"


def test_kernel_can_replace_the_faulty_part_of_te():
    def get_outcome(candidate):
        return TrialState.INCORRECT if candidate.layers == "te" and "attention" not in candidate.kernels else 100

    assert simulate_tuning(create_gpu_search_space(), get_outcome).selected.backend_name == "te + attention"


def test_nothing_is_selected_if_every_candidate_fails():
    assert simulate_tuning(create_gpu_search_space(), lambda _candidate: TrialState.CRASHED) is None


@pytest.mark.parametrize(
    ("speeds", "expected_size"),
    [
        ({14: 110, 7: 100}, 14),
        ({14: TrialState.OUT_OF_MEMORY, 7: 100, 2: 90}, 7),
        ({14: 90, 7: 100, 2: 105, 1: 104}, 2),
        ({14: TrialState.OUT_OF_MEMORY, 7: TrialState.OUT_OF_MEMORY, 2: 80, 1: 70}, 2),
    ],
)
def test_fastest_fitting_micro_batch_size_wins(speeds, expected_size):
    tuning = simulate_tuning(create_gpu_search_space(gpu="B300"), lambda candidate: speeds[candidate.micro_batch_size])
    assert tuning.selected.micro_batch_size == expected_size


def test_fp8_is_measured_but_never_selected():
    tuning = simulate_tuning(create_gpu_search_space(), lambda candidate: 200 if candidate.precision == "fp8" else 100)
    assert [trial.candidate.precision for trial in tuning.trials].count("fp8") == 1
    assert tuning.selected.precision == "bf16"


def test_explicit_settings_are_the_same_in_every_trial():
    search_space = create_gpu_search_space("layers=torch", "own_kernels=loss", "micro_batch_size=2")
    candidates = [trial.candidate for trial in simulate_tuning(search_space, create_speed_model(mlp=2)).trials]
    assert {(candidate.backend_name, candidate.micro_batch_size) for candidate in candidates} == {("torch + loss", 2)}
