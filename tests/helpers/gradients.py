"""The gradients of a run's first step, computed by real ranks."""

import torch

from helpers.support import PROGRAMS, run_torchrun


def compute_first_gradients(run_directory, rank_count, data_directory, init_from, overrides, environment=None):
    """Return the first step's gradients by checkpoint key, and its loss as `loss`."""
    program = [PROGRAMS / "first_gradients.py"]
    run_torchrun(rank_count, program, run_directory, data_directory, init_from, *overrides, env=environment)
    return torch.load(run_directory / "first.pt")
