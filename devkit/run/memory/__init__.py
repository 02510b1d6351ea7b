"""Estimating a run's memory, and refusing one that cannot fit.

May import `objectives` and the lower layers.
"""
