"""What every layer needs: errors, messages, seeds, shards, durable writes and locks.

May import no other layer.
"""
