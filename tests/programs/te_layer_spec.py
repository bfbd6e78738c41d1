"""Builds the default recipe's layer spec with the real Transformer Engine (TE), and prints a summary as JSON.

TE can be imported without a GPU.
"""

import importlib
import json
import os
import sys

from laoyao.config import load_recipe

# These two workarounds hide TE and Apex where there is no GPU.
os.environ["LAOYAO_WITHOUT_WORKAROUND"] = f"redirect_cuda_to_cpu,hide_apex,{os.getenv('LAOYAO_WITHOUT_WORKAROUND')}"

from laoyao.bridge.config import create_model_provider
from laoyao.bridge.distributed import init_distributed
from laoyao.bridge.layers.specs import build_local_layer_spec


def create_provider(layers, *overrides):
    """Return the finalized model provider of the default recipe with the given `layers` setting."""
    recipe = load_recipe("laoyao-2b", [f"layers={layers}", "recompute=none", "precision=bf16", *overrides])
    provider = create_model_provider(recipe)
    provider.finalize()
    return provider


init_distributed()
importlib.import_module("megatron.core.parallel_state").initialize_model_parallel()
te_provider = create_provider("te")
layer_specs = te_provider.transformer_layer_spec(te_provider).layer_specs
attention_submodules = layer_specs[0].submodules.self_attention.submodules
triton_provider = create_provider("te", "own_kernels=attention")
triton_layer = triton_provider.transformer_layer_spec(triton_provider).layer_specs[-1]
triton_attention = triton_layer.submodules.self_attention.submodules.core_attention
summary = {
    "triton_attention_bases": [base.__name__ for base in triton_attention.__bases__],
    "core_attention": attention_submodules.core_attention.__name__,
    "moe_layers": [index for index, spec in enumerate(layer_specs) if spec.submodules.mlp.func.__name__ == "MoELayer"],
    "gradient_accumulation_fusion": te_provider.gradient_accumulation_fusion,
    "stock_final_norm": build_local_layer_spec(create_provider("stock")).layer_norm.__name__,
    "imports_model_families": "megatron.bridge.models.llama" in sys.modules,
}
print(json.dumps(summary))
