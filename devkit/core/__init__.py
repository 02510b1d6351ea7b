"""What every layer needs: errors, seeds, shards and durable writes."""
