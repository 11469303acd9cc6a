"""A package for each kind of parallelism."""
