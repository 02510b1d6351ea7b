"""All that is vendor-specific. This package imports torch, its Triton and the standard library, nothing else."""
