"""What is particular to a model family: the layers that parallelism cuts, written or derived.

May import `attention` and the lower layers.
"""
