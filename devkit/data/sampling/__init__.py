"""From tokens to rows: windows, packing, shuffling and data mixes.

May import `formats` and the lower layers.
"""
