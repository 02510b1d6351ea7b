"""From files to tokens to batches."""
