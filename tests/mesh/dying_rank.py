"""Rank 3 dies after a step, on a mesh of two axes. The others print the errors that they get."""

import json
import os
import signal
import sys

import paddle
from meshes import ME, use_mesh
from tiny_llama import llama

from vendor_layers.errors import CollectiveError

mesh = json.loads(sys.argv[1])
use_mesh(**mesh)
model, ids = llama(13, 8, 6, num_experts=2, router_aux_loss_coef=0.01), paddle.ones([1, 4], "int64")
model.forward_backward([(ids, ids)])
if ME == 3:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    model.forward_backward([(ids, ids)])
except CollectiveError as error:
    print(error, flush=True)
    os._exit(3)
