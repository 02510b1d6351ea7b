"""Causal attention on the backend's kernel or SDPA, with packing and context parallelism.

May import the lower layers.
"""
