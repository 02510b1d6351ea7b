"""MoE layers: routers, grouped multiplies, load balancing and expert parallelism.

May import `parallel` and the lower layers.
"""
