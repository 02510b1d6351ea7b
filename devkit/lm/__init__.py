"""A causal language model laid out over the ranks.

May import `data` and the layers below it.
"""
