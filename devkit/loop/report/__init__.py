"""Log lines, metrics, trackers and profiles.

May import the lower layers.
"""
