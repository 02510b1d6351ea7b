"""What the user asked for: settings, their flags, and the arithmetic of a layout.

May import `core`.
"""
