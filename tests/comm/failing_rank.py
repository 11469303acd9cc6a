"""One rank stalls or dies. The others print the errors that they get."""

import json
import os
import signal
import sys
import time

import paddle
from support import rank, variables

from vendor_layers import mpu
from vendor_layers.errors import CollectiveError
from vendor_layers.mesh.parallel_group import ParallelGroup

backend, fate, victim, call = sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4]
mpu.initialize_model_parallel(paddle.distributed.get_world_size())
ParallelGroup().comm.all_reduce(paddle.ones([4]))
with variables(
    VENDOR_LAYERS_BACKEND=backend, VENDOR_LAYERS_TIMEOUT="2" if fate == "stalls" else "300"
):
    comm = ParallelGroup().comm
    comm.all_reduce(paddle.ones([4]))
    if rank() == victim:
        if fate == "stalls":
            time.sleep(300)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        if call == "receive":
            # Of two survivors, one waits in each way.
            if rank() == 0:
                comm.start_transfers(receives=[([4], "float32", victim)])()
            comm.receive([4], "float32", victim)
        else:
            getattr(comm, call)(paddle.ones([12 if call == "all_to_all" else 4]))
    except CollectiveError as error:
        print(json.dumps(str(error)), flush=True)
        os._exit(3)
