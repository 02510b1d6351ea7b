"""LoRA adapters on a model that is laid out already.

May import `moe`, `plans` and the lower layers.
"""
