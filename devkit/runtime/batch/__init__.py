"""One batch on many ranks: how it is read and cut, and how its loss and statistics become the whole batch's.

May import nothing else of its layer.
"""
