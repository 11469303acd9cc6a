"""The checkpoints that other tests resume from. As a script, it is a rank that writes them."""

import os
import shutil
import signal
import sys
from pathlib import Path

import checkpoint_models as models
import numpy as np
import paddle
import ranks
from paddle.distributed import fleet

import vendor_layers as vl
from vendor_layers import checkpoint, mpu

RANK = paddle.distributed.get_rank()


def bfloat16_layer():
    paddle.set_default_dtype("bfloat16")
    try:
        return vl.ColumnParallelLinear(4, 8, has_bias=False)
    finally:
        paddle.set_default_dtype("float32")


# 1.0, -2.5, infinity, and a NaN with a payload
BITS = np.resize(np.array([0x3F80, 0xC020, 0x7F80, 0x7FC1, 1], np.uint16), (4, 8))


def write_all(folder):
    for kind in models.MODELS:
        model, optimizer = models.build(kind)
        models.train(model, optimizer, range(5))
        np.savez(folder / f"{kind}.npz", **models.snapshot(model, optimizer))
    layer = vl.ColumnParallelLinear(256, 1024, has_bias=False)
    layer.weight.set_value(np.arange(256 * 1024, dtype="float32").reshape(256, 1024))
    checkpoint.save(folder / "wide", layer)
    (file,) = shutil.copytree(folder / "wide", folder / "wide-damaged").glob("*/*.safetensors")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    ranks.run(__file__, 2, "cpu", folder)
    ranks.run(__file__, 2, "npu", folder, emulate="npu")


FOLDER = ranks.SHARED / "first-runs"
folder = ranks.once(FOLDER, write_all)


def three_steps(folder):
    for kind in models.MODELS:
        model, optimizer = models.build(kind)
        models.train(model, optimizer, range(3))
        checkpoint.save(folder / kind, model, optimizer)


def cpu(folder):
    three_steps(folder / "cpu")
    layer = bfloat16_layer()
    layer.weight.set_value(np.split(BITS, 2, 1)[RANK].copy())
    checkpoint.save(folder / "bfloat16-2", layer)


def npu(folder):
    assert models.MLP().up.weight.place.is_custom_place()
    three_steps(folder / "npu")
    split_param(folder)


def split_param(folder):
    """Each rank holds a padded run of the parameters. Paddle has this only on accelerators."""
    mpu.destroy_model_parallel()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "sharding_degree": 2}
    strategy.hybrid_configs["sharding_configs"].split_param = True
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
    model, optimizer = models.build("llama", seed=1)
    optimizer = fleet.distributed_optimizer(optimizer)
    checkpoint.load(folder / "cpu" / "llama", model, optimizer)
    for buffer in optimizer._comm_buffer_list:  # which is what the optimizer updates
        assert all(buffer.param_storage._is_shared_buffer_with(p) for p in buffer.params)
    checkpoint.save(folder / "split-3", model, optimizer)
    ids = np.random.default_rng(3).integers(0, models.CONFIG.vocab_size, (4, 9))
    model(paddle.to_tensor(ids[:, :-1]), paddle.to_tensor(ids[:, 1:])).backward()
    optimizer.step()
    checkpoint.save(folder / "split-4", model, optimizer)


def killed(folder):
    """One rank is killed after it has begun to write."""
    checkpoint.save(folder, models.fill(models.MLP(), seed=5))
    if RANK == 2:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    checkpoint.save(folder, models.fill(models.MLP(), seed=6))


if __name__ == "__main__":
    mpu.initialize_model_parallel(paddle.distributed.get_world_size())
    globals()[sys.argv[1]](Path(sys.argv[2]))
