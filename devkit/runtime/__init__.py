"""The device layer: a rank's Runtime, and sharding, compile and FP8 for any nn.Module.

May import `launchers` and the layers below it.
"""
