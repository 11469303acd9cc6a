"""Our own format: a manifest, and a file of shards for each rank."""
