"""Device meshes and tensor parallelism.

May import `plans` and the lower layers.
"""
