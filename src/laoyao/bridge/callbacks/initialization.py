"""Checks the model that Bridge built, and loads the initial weights of a new run."""

from pathlib import Path

from megatron.bridge.training.callbacks import Callback, CallbackContext
from megatron.core.models.gpt import GPTModel
from megatron.core.utils import unwrap_model

from laoyao.bridge.model import load_weights
from laoyao.checkpoint.directory import Checkpoint
from laoyao.checkpoint.reader import CheckpointReader
from laoyao.errors import UserError
from laoyao.run.record import RunRecord


class InitializationCallback(Callback):
    """Prepares the model before the first step."""

    def __init__(self, record: RunRecord) -> None:
        self.recipe = record.recipe
        self.init_from = record.init_from

    def on_train_start(self, context: CallbackContext) -> None:
        """Check the parameter count, and load the weights of `--init-from` unless the run is resuming."""
        model = unwrap_model(context.model)[0]
        self._validate_parameter_count(model, context.state.cfg.model.vocab_size)
        if self.init_from and context.state.train_state.step == 0:
            self._load_initial_weights(model, self.init_from)
            context.optimizer.reload_model_params()  # updates the fp32 master weights

    def _validate_parameter_count(self, model: GPTModel, padded_vocab_size: int) -> None:
        recipe = self.recipe
        if recipe.pipeline_parallel * recipe.tensor_parallel * recipe.expert_parallel > 1:
            return  # this rank has only a shard of the model
        actual_count = sum(parameter.numel() for parameter in model.parameters())
        expected_count = recipe.model.with_values({"vocab_size": padded_vocab_size}).count_parameters()
        if actual_count != expected_count:
            raise UserError(
                f"Megatron built {actual_count:,} parameters, but the recipe's model has {expected_count:,}; "
                "set the model's shape in the recipe, not in config.model"
            )

    def _load_initial_weights(self, model: GPTModel, checkpoint_directory: Path) -> None:
        reader = CheckpointReader(Checkpoint(checkpoint_directory))
        if reader.shape.vocab_size < self.recipe.model.vocab_size:
            raise UserError(
                f"--init-from {checkpoint_directory} has a smaller vocabulary ({reader.shape.vocab_size:,}) than the "
                f"data's tokenizer ({self.recipe.model.vocab_size:,}); retokenize with the checkpoint's tokenizer"
            )
        load_weights(model, reader)
