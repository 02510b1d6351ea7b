"""Generating text from a trained model, and chatting with it.

May import `export` and the lower layers.
"""
