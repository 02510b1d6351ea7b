"""--quantize nf4: the frozen matrices of a model that is laid out already, in 4 bits.

May import `moe`, `plans` and the lower layers.
"""
