"""The checkpoint that the survivors write when a rank dies. See docs/reference/rescue.md.

Weights and the optimizer's state do not change between updates, and replicas hold them. What is a
rank's own, such as its random streams, it deposits with other ranks just before each update. No
rank begins an update until all have done that, so any update that has begun can also be finished.
"""
