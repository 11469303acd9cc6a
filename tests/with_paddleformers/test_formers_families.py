"""Every family that needs no `paddlefleet`, split in two, against one rank of the plain library."""

import formers_models as tiny
import formers_recipes as recipes
import numpy as np
import paddle
import pytest
from formers_trainer import arguments_for, assert_like_one_plain_rank, on_ranks, train
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddleformers import transformers
from paddleformers.transformers.cache_utils import DynamicCache
from safetensors.numpy import load_file

import vendor_layers as vl
from vendor_layers.errors import CheckpointError, UnsupportedError, UsageError

on_the_cpu, on_every_device = on_ranks(2, "CPU"), on_ranks(2)
every_family = pytest.mark.parametrize("family", tiny.FAMILIES)


def split_in_two():
    mpu = vl.mpu
    if not mpu.model_parallel_is_initialized() or mpu.get_tensor_model_parallel_world_size() != 2:
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(2)


def build(family, degree=2, **options):
    split_in_two()
    model = tiny.class_of(family)(tiny.configure(family, degree, **options))
    return tiny.fill(family, model, degree)


def batch(data, dense=False):
    return {k: paddle.to_tensor(v) for k, v in tiny.collate(tiny.rows(data, dense)).items()}


def calls(*operations):
    found = vl.explain().to_dict()["operations"]
    return sum(found[name]["calls"] for name in operations)


def assert_step(family, model, data, inputs):
    if model.config.sequence_parallel:
        sequence_parallel_utils.register_sequence_parallel_allreduce_hooks(model, 1, False)
    loss = model(**inputs, return_dict=True).loss
    loss.backward()
    wanted_loss, wanted = recipes.plain()[family, data]
    assert loss.item() == pytest.approx(wanted_loss, rel=1e-5)
    for name, parameter in tiny.named(model).items():
        share = tiny.share(family, name, wanted[name], 2)
        tolerance = 1e-4 * np.abs(wanted[name]).max() + 1e-7
        np.testing.assert_allclose(parameter.grad.numpy(), share, 0, tolerance, err_msg=name)


def assert_weights(family, model, degree=2):
    for name, tensor in tiny.named(model).items():
        wanted = tiny.start(family, name, tensor.shape, degree)
        np.testing.assert_array_equal(tiny.values(tensor), wanted, name)


@on_the_cpu
@every_family
@pytest.mark.parametrize(
    ("implementation", "data", "dense", "sequence"),
    [
        ("eager", "plain", False, False),
        ("sdpa", "packed", True, True),
        ("flashmask", "packed", False, True),
        ("flashmask", "padded", False, False),
    ],
)
def test_loss_and_gradients(family, implementation, data, dense, sequence):
    model = build(family, _attn_implementation=implementation, sequence_parallel=sequence)
    before = calls("rotary_mul"), calls("attention", "packed_attention")
    assert_step(family, model, data, batch(data, dense))
    assert calls("rotary_mul") - before[0] == 4
    assert family == "GptOss" or calls("attention", "packed_attention") - before[1] >= 2


@on_every_device
@pytest.mark.exhaustive(where="xpu")
def test_the_backends_kernels_run_in_bfloat16():
    model, inputs = build("Llama", _attn_implementation="flashmask"), batch("packed")
    before = calls("rotary_mul"), calls("attention", "packed_attention")
    with paddle.amp.auto_cast(paddle.get_device() != "cpu", dtype="bfloat16"):
        loss = model(**inputs, return_dict=True).loss
    assert loss.item() == pytest.approx(recipes.plain()["Llama", "packed"][0], rel=0.01)
    assert calls("rotary_mul") - before[0] == 4
    assert calls("attention", "packed_attention") - before[1] >= 2


@on_the_cpu
def test_the_older_name_of_the_row_indices():
    inputs = batch("packed")
    inputs["attn_mask_start_row_indices"] = inputs.pop("attn_mask_startend_row_indices")[..., 0]
    assert_step("Phi3", build("Phi3"), "packed", inputs)


@on_the_cpu
@pytest.mark.parametrize("family", ["Gemma3", "GptOss"])
def test_attention_weights(family):
    model, ids = build(family), batch("plain")["input_ids"]
    out = model(ids, output_attentions=True, return_dict=True)
    np.testing.assert_allclose(out.logits, model(ids, return_dict=True).logits, atol=1e-4)
    queries, keys = np.indices([tiny.LENGTH] * 2)
    for weights, window in zip(out.attentions, (4, tiny.LENGTH), strict=True):
        seen = (keys <= queries) & (keys > queries - window)
        assert weights.shape == [tiny.ROWS, 2, *seen.shape]
        assert ((weights.numpy() > 1e-30) == seen).all()
        totals = weights.numpy().sum(-1)
        assert (totals < 1).all() if family == "GptOss" else np.allclose(totals, 1)


@on_every_device
@pytest.mark.parametrize("family", ["Ernie4_5", "Phi3"])
def test_a_cache_gives_the_logits_of_the_whole_sequence(family):
    model, ids = build(family, _attn_implementation="flashmask"), batch("plain")["input_ids"]
    mask = paddle.ones_like(ids) * (paddle.arange(tiny.LENGTH) != 10).astype("int64")
    with paddle.no_grad():
        wanted = model(ids, attention_mask=mask, return_dict=True).logits.numpy()
        cached = {"past_key_values": DynamicCache(config=model.config), "use_cache": True}
        for a, b in (0, 9), (9, 12), (12, 13):
            found = model(
                ids[:, a:b], attention_mask=mask[:, :b], return_dict=True, **cached
            ).logits
            np.testing.assert_allclose(found.numpy(), wanted[:, a:b], atol=1e-4)


@on_the_cpu
def test_sequences_of_another_length_are_refused():
    model = build("Gemma3", sequence_parallel=True)
    with pytest.raises(UsageError, match="max_sequence_length=16, but these have 8"):
        model(batch("plain")["input_ids"][:, :8])


def as_published(family, weights):
    """In Hugging Face's layout: linear weights transposed, and unfused but for Phi3's."""
    found = {}
    for name, whole in weights.items():
        layer = name.split(".")[-2]
        parts = {layer: whole}
        if layer == "up_gate_proj":
            parts = dict(zip(["gate_proj", "up_proj"], np.split(whole, 2, -1), strict=True))
        elif layer == "qkv_proj" and family != "Phi3":
            by_head = whole.reshape(*whole.shape[:-1], tiny.KEY_HEADS, -1)
            cut = np.split(by_head, [-2 * tiny.WIDTH, -tiny.WIDTH], -1)
            parts = {
                f"{n}_proj": x.reshape(*whole.shape[:-1], -1)
                for n, x in zip("qkv", cut, strict=True)
            }
        for part, values in parts.items():
            found[name.replace(layer, part)] = values.T if part.endswith("_proj") else values
    return found


def whole_weights(family):
    shapes = recipes.plain()[family, "plain"][1]
    return {name: tiny.start(family, name, like.shape) for name, like in shapes.items()}


def assert_saved(folder, wanted):
    paddle.distributed.barrier()
    saved = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    assert saved.keys() >= wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_array_equal(saved[name], values, name)


@on_ranks(2, *list(recipes.DEVICES)[1:])
def test_published_weights_on_an_accelerator(shared_path):
    test_published_weights("Phi3", shared_path)


@on_the_cpu
@every_family
def test_published_weights(family, shared_path):
    model = build(family)
    model.save_pretrained(str(shared_path), is_main_process=paddle.distributed.get_rank() == 0)
    assert_saved(shared_path, as_published(family, whole_weights(family)))
    load = tiny.class_of(family).from_pretrained
    assert_weights(family, load(str(shared_path), config=tiny.configure(family, 2)))
    unified = {"config": tiny.configure(family, 2), "load_checkpoint_format": "unified_checkpoint"}
    if family in ("Ernie4_5", "Gemma3"):
        with pytest.raises(CheckpointError, match="only PaddleFormers' flex loader fuses"):
            load(str(shared_path), **unified)
    else:
        assert_weights(family, load(str(shared_path), **unified))


@on_the_cpu
def test_an_untied_head_of_gemma_is_saved(shared_path):
    model = build("Gemma3", tie_word_embeddings=False)
    model.save_pretrained(str(shared_path), is_main_process=paddle.distributed.get_rank() == 0)
    paddle.distributed.barrier()
    config = tiny.configure("Gemma3", 2, tie_word_embeddings=False)
    assert_weights("Gemma3", type(model).from_pretrained(str(shared_path), config=config))


@on_the_cpu
@every_family
def test_our_checkpoints_move_between_degrees(family, shared_path):
    vl.checkpoint.save(shared_path / "saved", build(family))
    vl.mpu.destroy_model_parallel()
    model = tiny.class_of(family)(tiny.configure(family))
    vl.checkpoint.load(shared_path / "saved", model)
    assert_weights(family, model, 1)


@on_the_cpu
@every_family
def test_pipeline(family, shared_path):
    recipe = recipes.Recipe(recipes.PIPELINE, family=family, data="packed")
    assert_like_one_plain_rank(recipe, *train(recipe, shared_path))


@on_the_cpu
def test_a_pipeline_takes_positions_alone_and_a_loss_mask(shared_path):
    arguments_for(shared_path, recipes.PIPELINE)
    model = tiny.fill("Phi3", tiny.class_of("Phi3", staged=True)(tiny.configure("Phi3")))
    positions = paddle.arange(tiny.LENGTH).tile([tiny.ROWS, 1])
    inputs = batch("plain") | {"position_ids": positions, "loss_mask": positions < tiny.LENGTH - 5}
    halves = [{name: x[rows] for name, x in inputs.items()} for rows in (slice(2), slice(2, 4))]
    schedule = fleet.distributed_model(model)
    loss = schedule.forward_backward_pipeline(model._prepare_pipeline_inputs_func(halves))
    assert loss.item() == pytest.approx(recipes.plain()["Phi3", "padded"][0], rel=1e-5)


@on_the_cpu
def test_what_cannot_be_right_is_refused():
    with pytest.raises(UnsupportedError, match="cannot apply final_logit_softcapping"):
        build("Gemma3", use_fused_head_and_loss_fn=True)
    experts = {"moe_num_experts": 2, "moe_k": 1, "moe_intermediate_size": 8, "moe_group": "dummy"}
    experts["num_nextn_predict_layers"] = 0
    config = transformers.Ernie4_5_MoeConfig(**tiny.SIZES, **experts, moe_layer_start_index=0)
    with pytest.raises(UnsupportedError, match="Run it on a GPU"):
        transformers.Ernie4_5_MoeForCausalLM(config)(batch("plain")["input_ids"])


@on_ranks(2, "XPU (emulated)")
@pytest.mark.exhaustive
@every_family
def test_late_positions_under_the_xpus_default_precision(family, monkeypatch):
    monkeypatch.delenv("XPU_PADDLE_FC_FLOAT")
    table, positions = build(family).model.rotary_emb, np.array([[3, 4099, 30001]])
    cos, _ = table(paddle.zeros([1]), paddle.to_tensor(positions))
    wanted = np.cos(positions[..., None] * table.inv_freq.numpy().astype("float64"))
    found = cos.numpy()[..., : wanted.shape[-1]] / table.attention_scaling
    np.testing.assert_allclose(found, wanted, atol=3e-3)
