"""Readers of text, JSON, CSV and Arrow, and the schemas of conversations in them.

May import the lower layers.
"""
