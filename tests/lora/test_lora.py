"""Adapters, against Paddle's own layers in float64 with the adapters added to their weights."""

import copy
import json

import numpy as np
import paddle
import plain_models as plain
import pytest
from adapted_models import WHOLE, adapted, factors, rounded_model
from paddle import nn
from safetensors.numpy import load_file, save_file
from support import close, draw, fill, from_all, on_both_cpu_backends, rank, tensor, whole

import vendor_layers as vl
from vendor_layers import checkpoint, lora, mpu
from vendor_layers.errors import CheckpointError, UnsupportedError, UsageError

PARTS = ["q_proj", "v_proj", "down"]
WEIGHTS = "adapter_model.safetensors"
COLUMNS = {"": slice(None), "_q_proj": slice(0, 12), "_v_proj": slice(16, 20)}


def expected_step(dense, model):
    """The logits, and each factor's gradient by the chain rule from its merged weight's."""
    values = {name: whole(p).astype("float64") for name, p in factors(model).items()}
    weights, pairs, gradients = dict(dense.astype("float64").named_parameters()), [], {}
    for down in (name for name in values if "lora_A" in name):
        layer, _, part = down.partition("lora_A")
        pairs.append((down, f"{layer}lora_B{part}", weights[f"{layer}weight"], COLUMNS[part]))
    for down, up, weight, columns in pairs:
        merged = weight.numpy()
        merged[:, columns] += 2 * values[down] @ values[up]
        weight.set_value(merged)
    out = plain.backward(dense)
    for down, up, weight, columns in pairs:
        grad = 2 * weight.grad.numpy()[:, columns]
        gradients |= {down: grad @ values[up].T, up: values[down].T @ grad}
    return out, gradients


def assert_step(model, dense, finish=lambda: None):
    out, gradients = expected_step(dense, model)
    close(plain.backward(model), out, 3e-5)
    finish()
    trained = {name: p for name, p in model.named_parameters() if not p.stop_gradient}
    assert trained.keys() == gradients.keys()
    for name, parameter in trained.items():
        close(whole(parameter, parameter.grad), gradients[name], 3e-5)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("targets", [WHOLE, PARTS], ids=["whole", "parts"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("has_reducer", [False, True])
def test_gradients_are_complete_with_no_marks(targets, sequence_parallel, has_reducer):
    options = {"tied": False, "padding": 3}
    model = adapted(plain.split(sequence_parallel, **options), targets)
    finish = mpu.GradientReducer(model).finish if has_reducer else lambda: None
    assert_step(model, plain.build(**options), finish)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", ["bfloat16", "int8", "nf4"])
@on_both_cpu_backends
@pytest.mark.exhaustive(where="ranks3-(bfloat16|int8)")
def test_on_a_quantised_base_and_merged_into_it(kind):
    model = adapted(vl.quantize(plain.split(True, tied=False), kind))
    assert_step(model, rounded_model(kind, tied=False))
    before = plain.logits(model).numpy()
    close(plain.logits(lora.merge(model)), before)
    assert list(model.state_dict()) == list(plain.build(tied=False).state_dict())


def test_on_paddles_own_layers_and_in_a_copy():
    model = adapted(plain.build(tied=False, padding=3))
    twin = copy.deepcopy(model)
    lora.merge(model)
    assert_step(twin, plain.build(tied=False, padding=3))
    close(plain.logits(model), plain.logits(twin).numpy())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("tokens", [2, 5])
def test_whole_inputs_and_ranks_with_no_features_or_tokens(tokens):
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.embed = vl.VocabParallelEmbedding(2, 5)
            self.row = vl.RowSequenceParallelLinear(5, 4)
            self.column = vl.ColumnSequenceParallelLinear(4, 2, gather_output=True)
            self.last = vl.RowParallelLinear(2, 3)

        def forward(self, ids):
            return self.last(self.column(self.row(self.embed(ids))))

    vl.testing.assert_matches_dense(
        lambda: adapted(Model(), ["embed", "row", "column", "last"]), paddle.arange(tokens) % 2
    )


@pytest.mark.ranks(3)
def test_adapters_start_alike_at_every_degree_and_change_nothing():
    models = plain.split(tied=False), plain.build(tied=False)
    expected = plain.logits(models[1]).numpy()
    for model in models:
        paddle.seed(5)
        close(plain.logits(lora.attach(model, WHOLE, dropout=0.5)), expected)
    for ours, theirs in zip(*(factors(model).values() for model in models), strict=True):
        np.testing.assert_array_equal(whole(ours), theirs.numpy())
    paddle.seed(paddle.distributed.get_rank())
    layer = lora.attach(nn.Sequential(vl.ColumnParallelLinear(4, 6)), ["0"])[0]
    close(mpu.reduce_from_tensor_model_parallel_region(layer.lora_A), 3 * layer.lora_A.numpy())


def test_dropout_acts_on_the_adapter_alone_and_only_in_training():
    model = nn.Sequential(nn.Linear(64, 64, nn.initializer.Constant(0.0)))
    layer = lora.attach(model, ["0"], rank=64, alpha=64, dropout=0.5)[0]
    layer.lora_A.set_value(paddle.eye(64)), layer.lora_B.set_value(paddle.eye(64))
    assert set(model(paddle.ones([4, 64])).numpy().flat) == {0, 2}
    model.eval()
    assert set(model(paddle.ones([4, 64])).numpy().flat) == {1}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("targets", [WHOLE, PARTS], ids=["whole", "parts"])
def test_save_and_load(targets, shared_path):
    model = adapted(plain.split(tied=False), targets)
    lora.save(folder := shared_path / "adapter", model)
    stored = load_file(folder / "adapter_model.safetensors")
    name = "base_model.model.blocks.1.{}.lora_{}.weight".format
    up = factors(model)["blocks.1.qkv_proj.lora_B" + "_v_proj" * (targets is PARTS)]
    np.testing.assert_array_equal(stored[name("v_proj", "B")], whole(up)[:, -4:].T)
    assert stored[name("down", "A")].shape == (3, plain.INNER) and all("lora" in n for n in stored)
    attached = lora.attach(plain.split(tied=False), targets, rank=3)
    before = factors(attached)
    for other in (plain.split(True, tied=False), attached):
        close(plain.logits(lora.load(folder, other)), plain.logits(model).numpy())
        assert factors(other).keys() == factors(model).keys()
    assert all(before[name] is parameter for name, parameter in factors(attached).items())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "unfrozen", ["bias", "norm.weight", "embed.weight", "qkv_proj.weight", "o_proj.weight"]
)
def test_what_was_trained_is_saved_even_if_it_is_frozen_again(tied, unfrozen, shared_path):
    model = adapted(plain.split(tied=tied), PARTS)
    chosen = [p for name, p in model.named_parameters() if name.endswith(unfrozen)]
    for parameter in chosen:
        parameter.stop_gradient = False
    plain.backward(model)
    paddle.optimizer.SGD(0.01, chosen).step()
    for parameter in chosen:
        parameter.stop_gradient = True
    for name in "ab":  # what was loaded is saved again
        lora.save(shared_path / name, model, keep_fused=False)
        again = lora.load(shared_path / name, plain.split(tied=tied))
        close(plain.logits(again), plain.logits(model).numpy())
        model = again
    assert not any("up.weight" in key for key in load_file(shared_path / "b" / WEIGHTS))


@pytest.mark.ranks(3)
def test_one_part_of_a_fused_bias_loads_and_the_others_stay(shared_path):
    model = adapted(plain.split(), ["down"])
    fill(bias := model.blocks[0].qkv_proj.bias, expected := draw(sum(plain.SIZES)))
    lora.save(shared_path / "a", model)
    expected[12:16] = part = np.arange(4, dtype="float32")
    if rank() == 0:
        file = shared_path / "a" / WEIGHTS
        save_file(load_file(file) | {"base_model.model.blocks.0.k_proj.bias": part}, file)
    from_all(None)
    lora.load(shared_path / "a", model)
    close(whole(bias), expected)


def test_saving_again_keeps_the_files_private(tmp_path):
    lora.save(tmp_path, model := adapted(plain.split(), ["down"]))
    for file in tmp_path.iterdir():
        file.chmod(0o600)
    lora.save(tmp_path, model)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 2


def test_statistics_and_merged_adapters_are_saved_too(tmp_path):
    def build():
        paddle.seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.Linear(4, 4))

    model, x = adapted(lora.merge(adapted(build(), ["0"])), ["2"]), tensor(draw(5, 4))
    model(x)
    lora.save(tmp_path, model)
    assert "base_model.model.1.running_var" in load_file(tmp_path / WEIGHTS)
    again = lora.load(tmp_path, build())
    again.eval(), model.eval()
    close(again(x), model(x).numpy())


def test_a_table_that_peft_replaced_is_no_plain_head(tmp_path):
    model = adapted(plain.split(tied=False), ["down"])
    model.embed.weight.stop_gradient = False
    model.lm_head = model.head
    lora.save(tmp_path, model)
    del (other := plain.split(tied=False)).head
    other.head = lambda x: x @ other.embed.weight.T
    with pytest.raises(UsageError, match="a head of its own"):
        plain.logits(lora.load(tmp_path, other))


@pytest.mark.ranks(3)
def test_a_checkpoint_resumes_qlora(shared_path):
    def start(alpha=6):
        model = lora.attach(vl.quantize(plain.split(tied=False), "nf4"), PARTS, 3, alpha)
        optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
        return model, optimizer, mpu.GradientReducer(model)

    def step(model, optimizer, reducer):
        out = plain.backward(model)
        reducer.step(optimizer, max_norm=1.0)
        optimizer.clear_grad()
        return out

    first, second = start(), start()
    untrained = step(*first)
    checkpoint.save(shared_path, *first[:2])
    checkpoint.load(shared_path, *second[:2])
    for _ in range(2):
        np.testing.assert_array_equal(trained := step(*first), step(*second))
    assert np.abs(trained - untrained).max() > 0.01
    with pytest.raises(CheckpointError, match="alpha that was saved"):
        checkpoint.load(shared_path, start(alpha=3)[0])
    with pytest.raises(CheckpointError, match="an adapter that the model lacks"):
        checkpoint.load(shared_path, plain.split(tied=False))


@pytest.mark.ranks(3)
def test_merging_an_embeddings_adapter_unties_its_head():
    model = adapted(plain.split(tied=True), ["embed"])
    before = plain.logits(model).numpy()
    close(plain.logits(lora.merge(model)), before)
    assert model.embed.weight is not model.head.weight


def test_a_weight_that_is_used_past_its_layer_is_refused():
    model = nn.LayerDict({"embed": vl.VocabParallelEmbedding(5, 4), "head": vl.Linear(4, 5)})
    lora.attach(model, ["embed", "head"])
    with pytest.raises(UnsupportedError, match="would leave out the adapter"):
        mpu.parallel_matmul(tensor(draw(2, 4)), model["head"].weight)
    mpu.parallel_matmul(tensor(draw(2, 4)), model["embed"].weight)
    with pytest.raises(UnsupportedError, match="also the output head"):
        lora.merge(model)
    unused = lora.merge(lora.attach(nn.Sequential(vl.VocabParallelEmbedding(5, 4)), ["0"]))
    with pytest.raises(UnsupportedError, match="which the head did not have"):
        mpu.parallel_matmul(tensor(draw(2, 4)), unused[0].weight)


def test_a_layer_or_model_that_would_compute_something_else_is_refused():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    for layer in (Scaled(4, 4), nn.utils.weight_norm(nn.Linear(4, 4))):
        with pytest.raises(UnsupportedError, match="of its own making"):
            lora.attach(nn.Sequential(layer), ["0"])
    model = adapted(nn.Sequential(nn.Linear(4, 4)), ["0"])
    expected = model(x := tensor(draw(2, 4))).numpy()
    close(paddle.jit.to_static(model)(x), expected)
    for change in (lora.merge, lambda model: vl.quantize(model, "int8")):
        with pytest.raises(UsageError, match="has been through to_static"):
            change(model)
    with pytest.raises(Exception, match="cannot be in a static graph"):
        paddle.jit.to_static(vl.quantize(nn.Linear(4, 4), "bfloat16"), full_graph=True)(x)


def test_on_a_bfloat16_model():
    model = adapted(nn.Sequential(vl.Linear(8, 8)), ["0"])
    expected = model(x := tensor(draw(2, 8))).numpy()
    model[0].weight, model[0].bias = (
        paddle.base.framework.EagerParamBase.from_tensor(p.astype("bfloat16"), trainable=False)
        for p in (model[0].weight, model[0].bias)
    )
    close(model(x.astype("bfloat16")).astype("float32"), expected, 2e-2)


def test_files_that_would_give_another_model_are_refused(tmp_path):
    lora.save(tmp_path, adapted(plain.split(), ["down"]))
    with pytest.raises(CheckpointError, match="would add up"):
        lora.load(tmp_path, adapted(plain.split(), PARTS))
    model = adapted(plain.split(tied=False), ["down"])
    model.embed.weight.stop_gradient = model.head.weight.stop_gradient = False
    lora.save(tmp_path, model, rename={"head": "lm_head"})
    with pytest.raises(CheckpointError, match="which peft unties"):
        lora.load(tmp_path, plain.split(tied=True), rename={"lm_head": "head"})
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(UsageError, match="a folder of its own"):
        lora.save(tmp_path, adapted(plain.split(), PARTS))


@pytest.mark.parametrize(
    ("targets", "count"),
    [(["up"], 2), (["blocks.1.up"], 1), (r".*\.0\.(k_proj|up)", 2), ("all-linear", 13)],
)
def test_targets_match_as_in_peft(targets, count):
    assert len(factors(lora.attach(plain.split(tied=False), targets))) == 2 * count


def test_mistakes_in_targets():
    model = plain.split()
    for targets in (["proj"], "up"):  # neither a whole ending, nor a pattern for a whole name
        with pytest.raises(UsageError, match="in targets matches no layer"):
            lora.attach(model, targets)
    with pytest.raises(UnsupportedError, match="is a LayerNorm"):
        lora.attach(model, ["up", "norm"])
    assert not factors(model) and not model.embed.weight.stop_gradient
    with pytest.warns(UserWarning, match=r"'dwon' .* are: blocks\.\*\.down"):
        lora.attach(model, ["q_proj", "dwon"])
    with pytest.raises(UsageError, match="has an adapter already"):
        lora.attach(model, ["qkv_proj"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"peft_type": "IA3"}, "only plain LoRA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"init_lora_weights": "astra"}, "init_lora_weights='astra'"),
        ({"a_later_variant": {"on": 1}}, "has a_later_variant="),
        ({"use_rslora": "false"}, "use_rslora='false'"),
        ({"r": 4}, "should have rank 4"),
        ({"lora_alpha": "many"}, "malformed"),
        ({"alpha_pattern": {"(": 1}}, "malformed"),
        (lambda name: name.replace("0.down", "7.down"), r"no place for blocks\.7\.down"),
        (lambda name: name.replace("0.down", "0.up"), r"for a linear layer of \[21, 12\]"),
    ],
)
def test_an_adapter_that_would_load_wrongly_changes_nothing(tmp_path, change, message):
    lora.save(tmp_path, adapted(plain.split(), PARTS))
    config, weights = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors"
    if callable(change):
        save_file({change(name): array for name, array in load_file(weights).items()}, weights)
    else:
        config.write_text(json.dumps(json.loads(config.read_text()) | change), "utf-8-sig")
    with pytest.raises(CheckpointError, match=message):
        lora.load(tmp_path, model := plain.split())
    assert not factors(model)
    with pytest.raises(CheckpointError, match="only an adapter"):
        checkpoint.load(tmp_path, model)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("history", ["resumed", "trained before attach"])
def test_save_writes_what_was_trained_before_this_adapter_was_attached(history, shared_path):
    def build():
        return nn.Sequential(("up", nn.Linear(2, 2)), ("head", nn.Linear(2, 2)))

    model = build()
    if history == "resumed":
        lora.attach(model, ["up"]).head.weight.stop_gradient = False
        checkpoint.save(shared_path / "run", model)
        checkpoint.load(shared_path / "run", model := lora.attach(build(), ["up"]))
    else:
        model.head(paddle.ones([2])).sum().backward()
        lora.attach(model, ["up"])
    lora.save(shared_path / "adapter", model)
    lora.load(shared_path / "adapter", other := build())
    assert other.head.weight.tolist() == model.head.weight.tolist()
