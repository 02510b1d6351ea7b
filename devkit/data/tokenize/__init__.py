"""From documents and conversations to tokens and loss masks; training a tokenizer.

May import `formats`, `sources` and the lower layers.
"""
