"""The levels of `group_sharded_parallel`, by what the ranks share out."""

# The optimizer's state; the gradients too; and the parameters as well.
STATE, GRADIENTS, PARAMETERS = LEVELS = "os", "os_g", "p_g_os"
# The most elements in a parameter that the last level leaves whole. Paddle's default of 2**20 would
# leave most matrices of a small model whole.
SEGMENT_SIZE = 2**14
# The elements of whole gradients that a rank collects in backward before it reduces them.
BUCKET_SIZE = 2**23
