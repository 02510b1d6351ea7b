"""Device meshes and tensor parallelism.

May import `amp`, `plans` and the lower layers.
"""
