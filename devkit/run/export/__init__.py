"""From a checkpoint to a transformers folder or a peft adapter.

May import the lower layers.
"""
