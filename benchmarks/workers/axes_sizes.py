"""What mesh_axes.py and torch_axes.py both measure, besides the sizes in timing.py."""

EXPERTS, TOP_K, EXPERT_WIDTH = 8, 2, 1408
MESSAGE_FLOATS = 2**16 // 4
