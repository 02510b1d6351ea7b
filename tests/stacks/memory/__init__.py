"""`devkit plan` against the real CUDA allocator, on the null GPU. Run its tests through tests/stacks/cuda/run.sh."""
