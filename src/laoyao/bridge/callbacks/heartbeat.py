"""Reports progress to the supervisor, which restarts a job whose heartbeat times out."""

from megatron.bridge.training.callbacks import Callback, CallbackContext

from laoyao.run.directory import RunDirectory


class HeartbeatCallback(Callback):
    """Updates the modification time of the run's heartbeat file."""

    def __init__(self, run: RunDirectory) -> None:
        self.heartbeat_path = run.heartbeat

    def on_train_start(self, context: CallbackContext) -> None:
        """Report that the setup has finished."""
        self.heartbeat_path.touch()

    def on_train_step_end(self, context: CallbackContext) -> None:
        """Report that a step has finished."""
        self.heartbeat_path.touch()

    def on_checkpoint_save(self, context: CallbackContext) -> None:
        """Report that a save has finished."""
        self.heartbeat_path.touch()
