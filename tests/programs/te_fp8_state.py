"""Splits the FP8 state of Transformer Engine's (TE) grouped experts as a save does, and prints the parts' sizes.

TE cannot create the module's weights without a GPU, so only the attributes that a save reads are set.
"""

import importlib
import os

import torch

# These two workarounds hide TE and Apex where there is no GPU.
os.environ["LAOYAO_WITHOUT_WORKAROUND"] = f"redirect_cuda_to_cpu,hide_apex,{os.getenv('LAOYAO_WITHOUT_WORKAROUND')}"
importlib.import_module("laoyao.bridge")

grouped_linear_class = importlib.import_module("megatron.core.extensions.transformer_engine").TEGroupedLinear
experts = object.__new__(grouped_linear_class)
vars(experts).update(fp8_meta={"fp8_checkpoint": True}, num_gemms=3)
current_scaling_state = torch.empty(0, dtype=torch.uint8)
print([state.numel() for state in experts._split_extra_state(current_scaling_state)])
