"""Computing shards in other processes."""
