"""The watchdog: heartbeats, and finding the rank at fault when a job stalls.

May import the files of launchers itself, and the lower layers.
"""
