"""`devkit plan`: what each layout of a model needs, estimated with no accelerator.

May import the lower layers.
"""
