"""A language-model job: its resolved settings, its record and its recipe.

May import `lm` and the layers below it.
"""
