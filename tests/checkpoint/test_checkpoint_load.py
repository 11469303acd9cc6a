"""What one process saves and loads, and what it refuses."""

import json

import checkpoint_models as models
import numpy as np
import paddle
import pytest
from checkpoint_files import edit_manifest, succeeds, tree
from paddle import nn
from safetensors.numpy import load_file

import vendor_layers as vl
from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats.dtypes import convert
from vendor_layers.checkpoint.formats.transaction import locked
from vendor_layers.errors import CheckpointError, UnsupportedError, UsageError


@pytest.fixture
def saved(tmp_path):
    model, optimizer = models.build("mlp")
    models.train(model, optimizer, range(2))
    checkpoint.save(tmp_path / "saved", model, optimizer)
    return tmp_path / "saved"


def refuses(path, message, model=None, optimizer=None):
    if model is None:
        model, optimizer = models.build("mlp", seed=1)
    before = models.snapshot(model, optimizer)
    with pytest.raises(CheckpointError, match=message):
        checkpoint.load(path, model, optimizer)
    models.assert_same_bits(models.snapshot(model, optimizer), before)


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index:][1:]


@pytest.mark.parametrize("stem", ["model", "optimizer"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "is missing"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data + b"\0", "has been altered"),
        (lambda data: flip(data, 20), "has been altered: its header"),
        (lambda data: flip(data, -1), "has been altered: down.bias.* fails its checksum"),
    ],
)
def test_a_damaged_file_is_named_and_nothing_changes(saved, stem, damage, message):
    (file,) = saved.glob(f"*/{stem}-*")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    refuses(saved, f"{file.name} {message}")


def test_a_damaged_manifest_is_named(saved):
    text = (saved / "manifest.json").read_text()
    (saved / "manifest.json").write_text(text.replace('"last_epoch":2', '"last_epoch":3'))
    refuses(saved, r"manifest\.json has been altered")
    (saved / "manifest.json").write_text(text[:100])
    refuses(saved, r"manifest\.json is truncated")
    (saved / "manifest.json").write_text(json.dumps(json.loads(text), indent=8, sort_keys=True))
    checkpoint.load(saved, *models.build("mlp"))


def weight(data):
    return data["tensors"]["model"]["up.weight"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=4, files=None), "format version 4.*Upgrade"),
        (lambda data: data.pop("mesh"), "malformed: it lacks 'mesh'"),
        (lambda data: weight(data).update(pieces=[]), "up.weight lacks the shard of rank 0"),
        (lambda data: weight(data).update(dtype="float3"), "unknown dtype"),
        (lambda data: weight(data)["pieces"][0].update(offset=10**9), "does not fit"),
        (lambda data: weight(data)["pieces"][0].update(file="../x"), "outside its folder"),
        (lambda data: data["tensors"]["model"].pop("up.bias"), "no tensor for up.bias"),
        (lambda data: data["tensors"]["optimizer"].pop("up.bias/moment2"), "up.bias/moment2"),
    ],
)
def test_a_manifest_that_does_not_add_up_is_refused(saved, change, message):
    edit_manifest(saved, change)
    refuses(saved, message)


@pytest.mark.parametrize("name", ["../outside", "a/../../outside", "{}/outside", "link", "..\\o"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(saved, tmp_path, name):
    (file,) = saved.glob("*/model-*")
    file.rename(tmp_path / "outside")
    (saved / "link").symlink_to(tmp_path / "outside")

    def rename(data):
        old, new = json.dumps(str(file.relative_to(saved))), json.dumps(name.format(tmp_path))
        data.update(json.loads(json.dumps(data).replace(old, new)))

    edit_manifest(saved, rename)
    refuses(saved, "outside its folder")
    with pytest.raises(CheckpointError, match="outside its folder"):
        checkpoint.save(saved, models.MLP())
    assert (tmp_path / "outside").exists()


def test_a_model_that_differs_is_refused(saved):
    refuses(saved, r"up.weight .* shape \[8, 16\], but the model needs \[8, 12\]", models.MLP(12))
    refuses(saved, "no tensor for weight, bias.*Unmatched.*down.bias", nn.Linear(8, 16))
    model = models.MLP()
    model.up = vl.ColumnParallelLinear(8, 16, has_bias=True, output_sizes=(8, 8))
    refuses(saved, r"fused parts \[16\], but the model declares \[8, 8\]", model)
    del model.up
    refuses(saved, "no place for up.bias, up.weight.*strict=False", model)
    with pytest.warns(UserWarning, match="no place for .* up.bias, up.weight"):
        checkpoint.load(saved, model, strict=False)


def test_an_optimizer_that_differs_is_refused(saved, tmp_path):
    model, optimizer = models.build("mlp")
    rate, parameters = optimizer._learning_rate, model.parameters()
    refuses(saved, "is Adam, not SGD", model, paddle.optimizer.SGD(rate, parameters))
    refuses(saved, "LinearWarmup, but", model, paddle.optimizer.Adam(parameters=parameters))
    other = paddle.optimizer.Adam(rate, parameters=parameters, amsgrad=True)
    refuses(saved, "Only the optimizer has up.weight/moment2_max", model, other)
    checkpoint.save(tmp_path / "weights", model)
    refuses(tmp_path / "weights", "no optimizer state")


def test_wrong_arguments_are_explained(saved, tmp_path):
    model = models.MLP()
    refuses(tmp_path / "absent", "does not exist")
    refuses(tmp_path, "not a checkpoint.*one of its folders: saved")
    with pytest.raises(UsageError, match="state dict does not say"):
        checkpoint.save(saved, model.state_dict())
    with pytest.raises(UsageError, match="must name a folder"):
        checkpoint.save(model, saved)
    with pytest.raises(UsageError, match="not in the model"):
        checkpoint.save(saved, model.up, paddle.optimizer.SGD(parameters=model.parameters()))
    with pytest.raises(UnsupportedError, match="LBFGS"):
        checkpoint.save(saved, model, paddle.optimizer.LBFGS(parameters=model.parameters()))
    with pytest.raises(CheckpointError, match="Cannot save"):
        checkpoint.save(saved / "manifest.json", model)


def test_a_save_touches_only_its_own_files(saved, tmp_path):
    (saved / "shards-of-mine").mkdir()
    (saved / "shards-of-mine" / "notes").write_text("keep")
    before = tree(saved)
    with locked(saved), pytest.raises(CheckpointError, match="Another process is writing"):
        checkpoint.save(saved, models.MLP())
    assert tree(saved) == before
    checkpoint.save(saved, models.MLP())
    assert set(tree(saved)) & set(before) == {"manifest.json", "shards-of-mine/notes"}
    (tmp_path / "manifest.json").write_text('{"name": "another tool"}')
    with pytest.raises(CheckpointError, match="Will not save over"):
        checkpoint.save(tmp_path, models.MLP())


def step(model, optimizer):
    sum((p.astype("float32") ** 2).sum() for p in model.parameters() if p.trainable).backward()
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("SGD", "Momentum", "Adagrad", "Adamax", "RMSProp", "Lamb")),
        *((name, {}) for name in ("Adadelta", "NAdam", "RAdam")),
        ("ASGD", {"batch_num": 3}),
        ("Adam", {"use_multi_tensor": True}),
        ("AdamW", {"name": "named", "amsgrad": True}),
    ],
)
@pytest.mark.parametrize("has_stepped", [False, True])
def test_every_optimizer_resumes_bit_for_bit(tmp_path, name, options, has_stepped):
    def build(seed, rate):
        model = models.fill(models.MLP(), seed)
        model.down.bias.trainable = False
        groups = [{"params": layer.parameters()} for layer in (model.up, model.down)]
        return model, getattr(paddle.optimizer, name)(rate, parameters=groups, **options)

    first, second = build(0, 0.1), build(1, 0.5)
    step(*first)
    checkpoint.save(tmp_path, *first)
    if has_stepped:
        step(*second)
    checkpoint.load(tmp_path, *second)
    for run in (first, second):
        step(*run)
    models.assert_same_bits(models.snapshot(*second), models.snapshot(*first))


@pytest.mark.parametrize("multi", [False, True])
def test_loading_a_save_from_before_the_first_step_resets_the_optimizer(tmp_path, multi):
    model = models.fill(models.MLP())
    optimizer = paddle.optimizer.Adam(parameters=model.parameters(), use_multi_tensor=multi)
    checkpoint.save(tmp_path, model, optimizer)
    step(model, optimizer)
    expected = models.snapshot(model, optimizer)
    checkpoint.load(tmp_path, model, optimizer)
    step(model, optimizer)
    models.assert_same_bits(models.snapshot(model, optimizer), expected)


def test_state_that_set_state_dict_has_only_queued_is_saved(tmp_path):
    def build():
        model = models.fill(models.MLP())
        return model, paddle.optimizer.Adam(parameters=model.parameters())

    with paddle.utils.unique_name.guard():
        first = build()
        step(*first)
    with paddle.utils.unique_name.guard():
        second = build()
        second[0].set_state_dict(first[0].state_dict())
        second[1].set_state_dict(first[1].state_dict())
        checkpoint.save(tmp_path, *second)
    third = build()
    checkpoint.load(tmp_path, *third)
    models.assert_same_bits(models.snapshot(*third), models.snapshot(*first))


def test_master_weights_move_between_degrees_and_precisions(tmp_path):
    def build(dtype, seed):
        model = models.fill(models.MLP(), seed).to(dtype=dtype)
        return model, paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)

    first = build("bfloat16", 0)
    # The CPU has no bfloat16 AdamW kernel, so the state is made without a step.
    block = paddle.base.framework.default_main_program().global_block()
    first[1]._create_accumulators(block, first[0].parameters())
    state = first[1].state_dict()
    for tensor in (*state.pop("master_weights").values(), *state.values()):
        tensor.set_value(paddle.rand(tensor.shape))
    expected = models.snapshot(*first)
    checkpoint.save(tmp_path / "a", *first)
    succeeds("reshard", tmp_path / "a", tmp_path / "b", "--degree", 3)
    same, wide = build("bfloat16", 1), build("float32", 2)
    checkpoint.load(tmp_path / "b", *same)
    models.assert_same_bits(models.snapshot(*same), expected)
    checkpoint.load(tmp_path / "b", *wide)
    np.testing.assert_array_equal(wide[0].up.weight.numpy(), expected["up.weight/master"])
    checkpoint.save(tmp_path / "c", *wide)
    checkpoint.load(tmp_path / "c", *(back := build("bfloat16", 3)))
    np.testing.assert_array_equal(models.snapshot(*back)["up.weight/master"], wide[0].up.weight)


def test_rounding_to_bfloat16_is_to_nearest_even():
    bits = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0xFFFFFFFF], np.uint32)
    found = convert(bits.view(np.float32), "float32", "bfloat16")
    assert found.tolist() == [0x3F80, 0x3F82, 0x3F81, 0x7F80, 0x7FC0]


def test_buffers_of_every_kind_keep_their_bits(tmp_path):
    def build(value):
        layer = nn.Layer()
        for dtype in ("bool", "uint8", "int8", "int64", "float16", "float64", "float8_e4m3fn"):
            layer.register_buffer(dtype + "_", paddle.full([2, 3], value).astype(dtype))
        layer.register_buffer("scalar", paddle.to_tensor(value))
        return layer

    checkpoint.save(tmp_path, build(3.0))
    checkpoint.load(tmp_path, other := build(0.0))
    models.assert_same_bits(models.snapshot(other), models.snapshot(build(3.0)))
    other.int64_ = paddle.zeros([2, 3])
    refuses(tmp_path, "int64_ .* is int64, but the model needs float32", other)


def test_tied_weights_are_stored_once_and_answer_to_either_name(tmp_path):
    def build(tied, seed):
        model = nn.LayerDict({name: vl.VocabParallelEmbedding(5, 2) for name in "ab"})
        if tied:
            model["b"].weight = model["a"].weight
        return models.fill(model, seed)

    tied, untied = build(True, 0), build(False, 1)
    checkpoint.save(tmp_path / "untied", untied)
    refuses(tmp_path / "untied", "ties a.weight to b.weight", tied)
    checkpoint.save(tmp_path / "tied", tied)
    assert [list(load_file(file)) for file in tmp_path.glob("tied/*/*.safetensors")] == [
        ["a.weight"]
    ]
    checkpoint.load(tmp_path / "tied", untied)
    models.assert_same_bits(models.snapshot(untied), models.snapshot(tied))
    checkpoint.save(tmp_path / "equal", untied)
    checkpoint.load(tmp_path / "equal", again := build(True, 2))
    models.assert_same_bits(models.snapshot(again), models.snapshot(tied))


def test_an_excerpt_of_a_model_loads_unless_it_lacks_part_of_a_layer():
    stored = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))).state_dict()
    with pytest.warns(UserWarning, match="no place for"):
        checkpoint.load(stored, model := nn.Sequential(nn.Linear(2, 2)))
    assert model[0].weight.tolist() == stored["0.weight"].tolist()
    with pytest.raises(CheckpointError, match=r"no place for 0\.bias of"):
        checkpoint.load(stored, nn.Sequential(nn.Linear(2, 2, bias_attr=False)))


def test_loading_a_model_alone_renews_its_optimizers_master_weights():
    layer = nn.Linear(2, 2, bias_attr=False).to(dtype="bfloat16")
    optimizer = paddle.optimizer.SGD(1.0, layer.parameters(), multi_precision=True)
    master = optimizer._create_master_weight(layer.weight)
    checkpoint.load({"weight": paddle.full([2, 2], 3.0)}, layer)
    assert master.tolist() == [[3, 3], [3, 3]]
