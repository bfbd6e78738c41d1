"""The type of the `ctx` argument of a `torch.autograd.Function`."""

from typing import Protocol

from torch import Tensor


class AutogradContext(Protocol):
    """PyTorch's `FunctionCtx` does not declare `saved_tensors`. Extend this to declare further attributes."""

    saved_tensors: tuple[Tensor, ...]

    def save_for_backward(self, *tensors: Tensor) -> None:
        """Store `tensors`, which the backward pass reads from `saved_tensors`."""

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Declare that `outputs` have no gradient."""
