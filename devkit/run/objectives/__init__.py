"""What objectives need of a run: preference pairs with their reference's scores, and a teacher.

May import the lower layers.
"""
