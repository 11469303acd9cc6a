"""Makes the groups, with our call or with fleet's, and writes where this rank listens."""

import json
import socket
import sys
from pathlib import Path

import paddle
import psutil
from paddle.distributed import fleet

import vendor_layers as vl


def address(found):
    with socket.fromfd(found.fd, found.family, found.type) as own:
        device = own.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0")
    return found.laddr.ip + (f"%{device.decode()}" if device else "")


if sys.argv[2] == "ours":
    vl.mpu.initialize_model_parallel(2)
else:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"mp_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)
layer = vl.RowParallelLinear(4, 1, paddle.nn.initializer.Constant(1.0))
assert layer(paddle.ones([1, 4])).item() == 4
sockets = psutil.Process().net_connections("inet")
listening = sorted({address(found) for found in sockets if found.status == psutil.CONN_LISTEN})
Path(sys.argv[1], f"{paddle.distributed.get_rank()}.json").write_text(json.dumps(listening))
paddle.distributed.barrier()
