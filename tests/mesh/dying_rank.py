"""Rank 3 dies after a step, on a mesh of two axes. The others print the errors that they get."""

import json
import os
import signal
import sys

import llama
import paddle
import stages
from meshes import ME, use_mesh

from vendor_layers import mpu
from vendor_layers.errors import CollectiveError

mesh = json.loads(sys.argv[1])
use_mesh(**mesh)
config = llama.Config(13, 8, 6, num_experts=2, tp_2d="y" in mesh)
schedule, ids = mpu.pipeline_schedule(stages.StagedLlama(config), 1), paddle.ones([1, 4], "int64")
schedule.forward_backward_pipeline([ids, ids])
if ME == 3:
    os.kill(os.getpid(), signal.SIGKILL)
try:
    schedule.forward_backward_pipeline([ids, ids])
except CollectiveError as error:
    print(error, flush=True)
    os._exit(3)
