"""A causal language model laid out over the ranks."""
