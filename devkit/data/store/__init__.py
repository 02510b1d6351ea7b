"""Tokens on disk: the token cache, and the user's own files of token ids.

May import `formats`, `sampling`, `sources`, `tokenize` and the lower layers.
"""
