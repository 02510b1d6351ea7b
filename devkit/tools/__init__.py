"""What the doctor, plan, compare and plot commands do.

May import `run` and the layers below it.
"""
