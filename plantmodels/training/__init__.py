"""The training loop, its optimizers and checkpoints, and data-parallel training."""
