"""Prints the relative errors of the Triton MLP's FP8 path against its unquantized path, as JSON.

The interpreter has no bf16 GEMM, so the unquantized tensors are in fp32.
"""

import json

import torch

from laoyao.bridge.layers.triton_modules import _GroupedMlp

torch.manual_seed(0)
torch.compiler.set_stance("force_eager")
group_ends = torch.tensor([128, 128, 300], dtype=torch.int32)  # an empty group, and a ragged last block
tensors = {
    "inputs": torch.randn(300, 144),
    "routing_weights": torch.rand(300),
    "fc1": 0.1 * torch.randn(3, 2 * 272, 144),
    "fc2": 0.1 * torch.randn(3, 144, 272),
}
grad_output = torch.randn(300, 144)


def compute_output_and_gradients(fp8):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors.values()]
    output = _GroupedMlp.apply(*leaves, group_ends, fp8)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output)]


pairs = zip(compute_output_and_gradients(fp8=True), compute_output_and_gradients(fp8=False), strict=True)
errors = [float((actual - expected).norm() / expected.norm()) for actual, expected in pairs]
print(json.dumps(dict(zip(["output", *tensors], errors, strict=True))))
