"""Paddle's `group_sharded_parallel`, on every backend's communicator and by each one's record."""
