"""LoRA adapters on a model that is laid out already.

May import `plans` and the lower layers.
"""
