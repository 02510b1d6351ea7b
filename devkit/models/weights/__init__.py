"""Building a model, and initialising or loading its weights.

May import `config` and the lower layers.
"""
