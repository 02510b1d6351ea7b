"""--stream: a corpus of any size is read, tokenised and shuffled a block at a time.

May import `formats`, `sampling`, `sources`, `store` and the lower layers.
"""
