"""A language-model job: its choices, its record, its recipe and its exported model."""
