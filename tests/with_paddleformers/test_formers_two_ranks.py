"""A PaddleFormers Llama at tensor degree 2 against the same model, unpatched, in one process."""

import importlib
import tempfile
import zlib

import numpy as np
import paddle
import pytest
import snapshots
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddleformers.nn.linear import Linear
from paddleformers.nn.mlp import MLP
from paddleformers.peft import LoRAConfig, LoRAModel
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM, Phi3Config
from paddleformers.transformers.phi3.modeling import Phi3MLP
from safetensors.numpy import save_file

import vendor_layers
from vendor_layers.errors import CheckpointError, UsageError

pytestmark = pytest.mark.ranks(2, initialize=False)

FAMILIES = "ernie4_5", "ernie4_5_moe", "gemma3_text", "gpt_oss"
PATCHED_MODULES = ["cli.train.dpo.dpo_trainer", *(f"transformers.{f}.modeling" for f in FAMILIES)]
RANK = paddle.distributed.get_rank()
IDS = np.random.default_rng(0).integers(48, size=(2, 9))
SIZES = {
    "vocab_size": 48,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_sequence_length": 8,
    "attention_bias": True,
    "use_cache": False,
}


def share(parameter, whole):
    if list(whole.shape) == list(parameter.shape):
        return whole
    return np.split(whole, 2, parameter.split_axis)[RANK]


def build(degree, lora=False, **options):
    parallel = {"tensor_model_parallel_size": degree, "tensor_parallel_rank": RANK % degree}
    config = LlamaConfig(**SIZES | parallel | options)
    model = LlamaForCausalLM(config)
    if lora:
        settings = {"r": 4, "dtype": "float32", "tensor_model_parallel_size": degree}
        adapters = LoRAConfig(target_modules=[".*_proj"], trainable_bias="all", **settings)
        model = LoRAModel(model, adapters)
        model.mark_only_lora_as_trainable()
    for name, parameter in model.named_parameters():
        shape = list(parameter.shape)
        if degree > 1 and parameter.is_distributed:
            shape[parameter.split_axis] *= degree
        whole = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape) / 5
        parameter.set_value(share(parameter, (whole + ("norm" in name)).astype("float32")))
    if config.sequence_parallel:
        sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(model, 1, False)
    model.train()
    return model


def step(model):
    loss = model(paddle.to_tensor(IDS[:, :-1]), labels=paddle.to_tensor(IDS[:, 1:]))[0]
    loss.backward()
    named = model.named_parameters()
    return float(loss), {name: p.grad.numpy() for name, p in named if p.grad is not None}


def calls(operation):
    return vendor_layers.explain().to_dict()["operations"][operation]["calls"]


def compare(degree, lora=False, **options):
    model = build(degree, lora, **options)
    before = calls("matmul"), calls("rms_norm")
    loss, gradients = step(model)
    expected_loss, expected = EXPECTED[lora]
    np.testing.assert_allclose(loss, expected_loss, rtol=2e-6)
    assert gradients.keys() == expected.keys() and len(expected) > 20
    scale = max(np.abs(whole).max() for whole in expected.values())
    for name, parameter in model.named_parameters():
        if name in expected:
            wanted = share(parameter, expected[name])
            np.testing.assert_allclose(gradients[name], wanted, atol=1e-5 * scale, err_msg=name)
    assert calls("matmul") - before[0] >= 3 * 15 and calls("rms_norm") - before[1] == 5
    return model


def test_one_process():
    assert type(compare(1).model.layers[0].mlp.up_proj) is vendor_layers.Linear


def test_tensor_parallel():
    mlp = compare(2).model.layers[0].mlp
    assert type(mlp.up_proj) is vendor_layers.ColumnParallelLinear
    assert type(mlp.down_proj) is vendor_layers.RowParallelLinear


def test_sequence_parallel():
    mlp = compare(2, sequence_parallel=True).model.layers[0].mlp
    assert type(mlp.up_proj) is vendor_layers.ColumnSequenceParallelLinear
    assert type(mlp.down_proj) is vendor_layers.RowSequenceParallelLinear


def test_lora():
    compare(1, lora=True)
    compare(2, lora=True)
    compare(2, lora=True, sequence_parallel=True)


def test_uneven_shards_are_refused():
    with pytest.raises(UsageError, match=r"uneven.*\[21, 20\]"):
        build(2, intermediate_size=41)


def test_a_checkpoint_fills_both_halves_of_a_fused_mlp():
    config = LlamaConfig(**SIZES, tensor_model_parallel_size=2, tensor_parallel_rank=RANK)
    mlp, random = MLP(config, fuse_up_gate=True), np.random.default_rng(0)
    x, fused, down = (random.normal(size=s) / 5 for s in ((3, 32), (32, 80), (40, 32)))
    with tempfile.TemporaryDirectory() as folder:
        weights = {"up_gate_proj.weight": fused, "down_proj.weight": down}
        save_file(weights, f"{folder}/model.safetensors", {"format": "np"})
        vendor_layers.checkpoint.load(folder, mlp)
    gate, up = np.split(x @ fused, 2, 1)
    expected = (gate / (1 + np.exp(-gate)) * up) @ down
    np.testing.assert_allclose(mlp(paddle.to_tensor(x, "float32")).numpy(), expected, atol=1e-5)


def test_a_fused_layer_of_unknown_order_is_not_guessed():
    config = Phi3Config(**SIZES, tensor_model_parallel_size=2, tensor_parallel_rank=RANK)
    mlp = Phi3MLP(config, fuse_up_gate=True, gate_up_proj_name="gate_up_proj")
    fused = np.arange(32 * 80, dtype="float32").reshape(32, 80)
    with tempfile.TemporaryDirectory() as folder:
        weights = {"gate_up_proj.weight": fused, "down_proj.weight": np.ones((40, 32), "float32")}
        save_file(weights, f"{folder}/model.safetensors", {"format": "np"})
        with pytest.raises(CheckpointError, match="set_tensor_model_parallel_attributes"):
            vendor_layers.checkpoint.load(folder, mlp)
        vendor_layers.mpu.set_tensor_model_parallel_attributes(mlp.gate_up_proj.weight, True, -1, 2)
        vendor_layers.checkpoint.load(folder, mlp)
    mine = fused.reshape(32, 2, 2, 20)[:, :, RANK].reshape(32, 40)
    np.testing.assert_array_equal(mlp.gate_up_proj.weight.numpy(), mine)


def test_every_patch_found_its_target():
    patches = vendor_layers.explain().to_dict()["patches"]
    targets = [p["target"] for p in patches if p["status"] != "applied"]
    assert [target for target in targets if target.startswith("paddleformers.")] == []


def test_undo_restores_every_attribute():
    assert snapshots.changed(UNPATCHED)
    HANDLE.undo()
    vendor_layers.patching.installed()["training"].undo()  # it reaches copies of Paddle's dropouts
    vendor_layers.patching.installed()["group_sharded_parallel"].undo()
    assert snapshots.changed(UNPATCHED) == []
    assert Linear._global_mapping == STOCK


def test_a_class_that_the_user_registered_stays():
    own = type("Own", (paddle.nn.Linear,), {})
    Linear.register("default", own)
    with vendor_layers.retrofit():
        assert Linear()["default"] is own
        assert Linear()["colwise"] is vendor_layers.ColumnParallelLinear


# PaddleFormers' fused norm has no CPU kernel.
@pytest.fixture(scope="module", autouse=True)
def unpatched_results_and_then_fleet():
    global EXPECTED, STOCK, UNPATCHED, HANDLE
    for module in PATCHED_MODULES:
        importlib.import_module(f"paddleformers.{module}")
    EXPECTED = {lora: step(build(1, lora, fuse_rms_norm=False)) for lora in (False, True)}
    STOCK, UNPATCHED = dict(Linear._global_mapping), snapshots.take("paddleformers")
    HANDLE = vendor_layers.retrofit()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
