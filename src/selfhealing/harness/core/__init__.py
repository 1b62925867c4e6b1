"""Storage, content hashes, statistics, and guards on the caller's state."""
