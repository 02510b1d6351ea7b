"""`prepare_model`: from a model's description to a laid-out model on its fast paths.

May import `amp`, `attention`, `engine`, `lora`, `loss`, `moe`, `nf4`, `parallel`, `plans`, `verify` and the lower
layers.
"""
