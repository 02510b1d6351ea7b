"""Start-up checks: a plan or a fast path must give the plain model's numbers before it trains.

May import `engine`, `loss`, `parallel`, `plans` and the lower layers.
"""
