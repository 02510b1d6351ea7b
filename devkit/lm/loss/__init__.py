"""The output head and its loss, computed in chunks so that the logits are never held whole.

May import the lower layers.
"""
