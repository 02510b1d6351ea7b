"""Estimates what each layout of a model needs, with no accelerator."""
