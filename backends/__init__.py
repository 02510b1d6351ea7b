"""All that is vendor-specific. This package imports torch and the standard library, nothing else."""
