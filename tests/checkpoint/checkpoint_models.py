"""Small models and training runs that give the same numbers at every degree."""

import zlib

import numpy as np
import paddle
import tiny_llama
from paddle import nn

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.mesh.records import shard_of

# Uneven at every degree, with tied embeddings, and with replicated heads from degree 3 on.
CONFIG = tiny_llama.config(
    vocab_size=35,
    hidden_size=16,
    intermediate_size=23,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
)


class MLP(nn.Layer):
    def __init__(self, width=16):
        super().__init__()
        self.up = vl.ColumnParallelLinear(8, width, has_bias=True, gather_output=False)
        self.down = vl.RowParallelLinear(width, 8, input_is_parallel=True)

    def forward(self, ids, targets):
        x, y = (paddle.sin(t.astype("float32")) for t in (ids, targets))
        return ((self.down(paddle.tanh(self.up(x))) - y) ** 2).mean()


MODELS = {"llama": lambda: vl.models.CausalLM(CONFIG), "mlp": MLP}


def shard(parameter):
    return shard_of(parameter)


def mine(whole, parameter):
    found = shard(parameter)
    return found.layout.take(whole, found.degree, found.rank)


def fill(model, seed=0):
    for name, parameter in model.state_dict().items():
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        whole = random.normal(0, 0.3, shard(parameter).layout.shape).astype("float32")
        if 0 not in parameter.shape:
            parameter.set_value(paddle.to_tensor(mine(whole, parameter)).astype(parameter.dtype))
    return model


def build(kind, seed=0):
    model = fill(MODELS[kind](), seed)
    decay = paddle.optimizer.lr.ExponentialDecay(0.02, 0.8)
    rate = paddle.optimizer.lr.LinearWarmup(decay, 2, 0.005, 0.02)
    optimizer = paddle.optimizer.AdamW if kind == "llama" else paddle.optimizer.Adam
    return model, optimizer(rate, epsilon=1e-4, parameters=model.parameters())


def train(model, optimizer, steps, *, split_batch=True):
    """Data ranks each take their share of a batch of four."""
    reducer = mpu.GradientReducer(model, broadcast=False)
    for step in steps:
        ids = np.random.default_rng(step).integers(0, CONFIG.vocab_size, (4, 9))
        if split_batch:
            ids = np.split(ids, mpu.get_data_parallel_world_size())[mpu.get_data_parallel_rank()]
        model(paddle.to_tensor(ids[:, :-1]), paddle.to_tensor(ids[:, 1:])).backward()
        reducer.finish()
        optimizer.step()
        optimizer.clear_grad()
        optimizer._learning_rate.step()
    reducer.close()


def snapshot(model, optimizer=None):
    """Every tensor on this rank, through Paddle's own state dicts."""
    found = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    state = {} if optimizer is None else optimizer.state_dict()
    for name, parameter in model.named_parameters():
        for key, tensor in state.items():
            if key.startswith(f"{parameter.name}_"):
                slot = key.removeprefix(f"{parameter.name}_").rpartition("_")[0]
                found[f"{name}/{slot.split('fp32_master_')[-1].lstrip('0123456789_')}"] = (
                    tensor.numpy().copy()
                )
        if parameter.name in state.get("master_weights", {}):
            found[f"{name}/master"] = state["master_weights"][parameter.name].numpy().copy()
    return found


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        assert found[name].tobytes() == array.tobytes(), name


def assert_matches(model, optimizer, reference):
    """Compare weights, moments and step counts with the whole ones of an unbroken run."""
    found, parameters = snapshot(model, optimizer), dict(model.named_parameters())
    assert set(found) == set(reference)
    for name, array in found.items():
        whole = reference[name]
        expected = whole if "pow" in name else mine(whole, parameters[name.partition("/")[0]])
        scale = np.abs(whole).max()
        np.testing.assert_allclose(array, expected, rtol=0, atol=5e-5 * scale, err_msg=name)
