"""What --data names: which files or datasets, and which of them train and which validate.

May import `formats` and the lower layers.
"""
