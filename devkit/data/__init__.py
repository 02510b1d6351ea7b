"""From files to tokens to batches.

May import `models` and the layers below it.
"""
