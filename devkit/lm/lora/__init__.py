"""LoRA adapters on a model that is laid out already.

May import `plans`, `moe` and the lower layers.
"""
