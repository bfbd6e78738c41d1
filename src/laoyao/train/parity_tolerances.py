"""Deciding whether a parity check has passed. The preflight and tuning share these tolerances."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from laoyao.config import Recipe

LOSS_TOLERANCE = 0.01
# Relative to a gradient's norm. Each is a few times the rounding error, which in fp32 may be that of TF32.
GRADIENT_TOLERANCES = {"fp32": 0.02, "bf16": 0.06, "fp8": 0.45}
TOKEN_DROPPING_TOLERANCE = 0.1  # added with a capacity factor, because rounding changes which tokens are dropped


@dataclass(frozen=True)
class ParityResult:
    """One rank's parity check."""

    passed: bool
    gradient_error: float  # the largest relative error
    description: str


def evaluate_parity(relative_errors: Mapping[str, float], recipe: Recipe) -> ParityResult:
    """Compare the result of `parity.compare_with_local_layers` with the tolerances for `recipe`. A NaN fails."""
    errors = {name: math.inf if math.isnan(error) else error for name, error in relative_errors.items()}
    loss_error = errors.pop("loss")
    worst_name = max(errors, key=errors.__getitem__)
    tolerance = GRADIENT_TOLERANCES[recipe.precision]
    if recipe.model.capacity_factor is not None:
        tolerance += TOKEN_DROPPING_TOLERANCE
    passed = loss_error <= LOSS_TOLERANCE and errors[worst_name] <= tolerance
    description = (
        f"the {recipe.layers} layers in {recipe.precision} differ from Megatron's local layers in fp32 "
        f"by {loss_error:.1e} in the loss and {errors[worst_name]:.1e} in {worst_name}"
    )
    if not passed:
        description += f"; the tolerances are {LOSS_TOLERANCE:g} and {tolerance:g}"
    return ParityResult(passed, errors[worst_name], description)
