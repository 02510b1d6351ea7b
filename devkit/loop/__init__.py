"""Everything around a training loop, for any model: checkpoints, resuming, reporting and stopping."""
