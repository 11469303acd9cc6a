"""2-D tensor parallelism. Between blocks, x splits the sequence and y the hidden size."""
