"""A run's folder, and the checkpoints in it.

May import the lower layers.
"""
