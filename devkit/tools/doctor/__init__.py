"""Checks of a machine and of a backend: `devkit doctor` for users, `devkit.check_conformance` for backend authors."""
