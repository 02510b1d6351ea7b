"""Optimizers, their parameter groups and learning-rate schedules.

May import `runtime` and the layers below it.
"""
