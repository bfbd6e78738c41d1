"""Callbacks of Bridge's training loop. `laoyao.bridge.pretrain` lists them in the order in which they run.

Bridge increments `train_state.step` after `on_train_step_end`, so there the finished step is `train_state.step + 1`.
"""
