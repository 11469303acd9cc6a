import numpy as np
import torch
from support import close, draw, tensor

from vendor_layers import ops


def test_the_log_sum_exp_is_that_of_pytorchs_flash_attention():
    heads = [draw(2, 9, 4, 8, seed=seed) for seed in range(3)]
    out, lse = ops.attention(*map(tensor, heads), causal=True, return_lse=True)
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    theirs = flash(*(torch.tensor(x).transpose(1, 2) for x in heads), 0.0, True)
    close(out, np.asarray(theirs[0].transpose(1, 2)))
    close(lse, np.asarray(theirs[1]))
