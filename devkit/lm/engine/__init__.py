"""What runs a training step: the model that a recipe calls, its pipeline and its graphs.

May import `amp`, `attention`, `lora`, `loss`, `moe`, `parallel`, `plans` and the lower layers.
"""
