"""Shows the progress of training on the terminal."""

import statistics
from collections import deque
from contextlib import ExitStack

from megatron.bridge.training.callbacks import Callback, CallbackContext

from laoyao.bridge.callbacks.state import LoopState
from laoyao.utils.formatting import format_count, format_duration
from laoyao.utils.logging import logger
from laoyao.utils.progress import ProgressBar

ETA_WINDOW_STEPS = 50  # the remaining time is estimated from the median duration of this many steps


class ProgressCallback(Callback):
    """Shows the progress bar, the warnings and the validation losses. `exit_stack` closes the bar."""

    def __init__(self, loop_state: LoopState, exit_stack: ExitStack) -> None:
        self.loop_state = loop_state
        self.exit_stack = exit_stack
        self.recent_step_seconds: deque[float] = deque(maxlen=ETA_WINDOW_STEPS)

    def on_train_start(self, context: CallbackContext) -> None:
        """Start the progress bar at the step that training resumes from."""
        progress_bar = ProgressBar("step", context.state.cfg.train.train_iters, self.loop_state.step)
        self.progress_bar = self.exit_stack.enter_context(progress_bar)

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Log the step's warnings, and update the progress bar."""
        row = self.loop_state.metrics
        step = self.loop_state.step
        for warning in row.get("warnings", ()):
            logger.warning(f"step {step}: {warning}")
        total_steps = context.state.cfg.train.train_iters
        self.recent_step_seconds.append(self.loop_state.step_seconds)
        remaining_seconds = (total_steps - step) * statistics.median(self.recent_step_seconds)
        fields = [
            f"{step}/{total_steps}",
            f"loss {row['loss']:.3f}",
            f"balance {row['load_balancing_loss']:.2f}",
            f"z {row['z_loss']:.2f}",
            f"{format_count(row['tokens_per_second'])} tokens/s",
            f"MFU {row['mfu']:.0%}",
            f"{format_duration(remaining_seconds)} left",
        ]
        self.progress_bar.update(step, "  ".join(fields))

    def on_eval_end(self, context: CallbackContext) -> None:
        """Log the overall loss of each validation set, and that of each of its categories."""
        row = self.loop_state.metrics
        for label, scores in (("Held-out", row.get("validation")), ("Validation split", row.get("split_validation"))):
            if scores:
                overall = scores["overall"]
                categories = [f"{name} {score['loss']:.3f}" for name, score in scores.items() if name != "overall"]
                logger.info(
                    f"{label} loss at step {self.loop_state.step}: {overall['loss']:.4f} "
                    f"(perplexity {overall['ppl']:.1f}); {', '.join(categories)}"
                )
