"""`record()` and `compare()`: where do two runs of a script first differ?

Each rank writes fingerprints of what it holds, and never communicates. Fingerprints add up, so
`merging` makes those of whole tensors from the ranks' files. Only the modules that record import
Paddle: `session`, `recorder`, `models` and `positions`.
"""
