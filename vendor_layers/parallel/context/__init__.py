"""Context parallelism: each rank of the context group has a run of every sequence."""
