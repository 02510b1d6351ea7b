"""Mixed precision: weights cast once a step, and gradients summed in fp32 buckets.

May import `plans` and the lower layers.
"""
