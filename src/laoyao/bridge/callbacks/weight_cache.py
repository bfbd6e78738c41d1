"""Limits the lifetime of the `torch` layers' quantized weights to one step."""

from megatron.bridge.training.callbacks import Callback, CallbackContext

from laoyao.bridge.layers.fp8 import weight_cache


class WeightCacheCallback(Callback):
    """Makes the FP8 layers quantize their weights once in each step. Transformer Engine has a cache of its own."""

    def on_train_step_start(self, context: CallbackContext) -> None:
        """Start with an empty cache."""
        weight_cache.begin_step()

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Discard the cache, because the optimizer has changed the weights."""
        weight_cache.end_step()
