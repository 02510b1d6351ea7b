"""Checks of a machine and of a backend: `devkit doctor` for users, `check_conformance` for backend authors.

May import the lower layers.
"""
