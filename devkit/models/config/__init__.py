"""What a model is, without building it: presets, overrides, its size, its tokenizer and its MoE facts.

May import the lower layers.
"""
