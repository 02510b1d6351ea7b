"""Everything around a training loop, for any model: checkpoints, resuming, reporting and stopping.

May import `optim` and the layers below it.
"""
