"""PaddleNLP's causal language models at tensor degree 2, against the same at degree 1."""

import contextlib
import re
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle
import pytest
import tiny_families as tiny
from paddlenlp.peft import LoRAConfig, LoRAModel
from safetensors.numpy import load_file

import vendor_layers
from vendor_layers import checkpoint, cli, mpu
from vendor_layers.errors import FallbackWarning, UnsupportedError, UsageError
from vendor_layers.mesh.records import shard_of

# The variable gives this file processes of its own: it needs them without groups at first.
pytestmark = pytest.mark.ranks(2, initialize=False, env={"VENDOR_LAYERS_STRICT": "0"})


def read_manual():
    """By family, the first words of what the manual says of tensor and sequence parallel."""
    page = (Path(__file__).parents[2] / "docs" / "reference" / "paddlenlp.md").read_text()
    section = page.partition("## Model families")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (`.*?) \| (\w+).*? \| (\w+).*? \|", section, re.MULTILINE)
    return {name: tuple(says) for names, *says in rows for name in re.findall("`(.*?)`", names)}


MANUAL = read_manual()
SPLIT = [family for family in MANUAL if MANUAL[family][0] == "Yes"]
WHOLE = [family for family in MANUAL if MANUAL[family][0] == "No"]
# Unpatched, these fail even in one process.
ROUTED = ("DeepseekV2", "DeepseekV3", "Jamba", "Mixtral", "Qwen2Moe")
ODD = {"vocab_size": tiny.VOCABULARY + 1}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
TIED = {"tie_word_embeddings": True}
# A second model of each family, with the options that change its weights or their splits.
VARIANTS = {
    "ChatGLMv2": ODD | {"add_bias_linear": True},
    "DeepseekV2": ODD | {"q_lora_rank": None, "attention_bias": True, "num_key_value_heads": 1},
    "DeepseekV3": {"num_nextn_predict_layers": 2, "num_hidden_layers": 1},
    "GPT": ODD | FUSED,
    "Gemma": ODD | {"tie_word_embeddings": False},
    "Llama": FUSED | TIED,
    "Mixtral": ODD | {"output_router_logits": True, "router_aux_loss_coef": 0.5},
    "OPT": ODD,
    "QWen": ODD | FUSED,
    "Qwen2": ODD | FUSED | TIED,
    "Qwen2Moe": ODD | FUSED,
}
CASES = {family: (family, {}) for family in SPLIT}
CASES |= {f"{family}-variant": (family, VARIANTS.get(family, ODD)) for family in SPLIT}
CASES["Qwen2Moe-dense"] = "Qwen2Moe", {"num_experts": 0}


@dataclass
class Reference:
    folder: Path
    loss: float
    gradients: dict
    weights: dict


@pytest.fixture(scope="module", autouse=True)
def references():
    found = {}
    with tempfile.TemporaryDirectory() as own:
        for case, (family, options) in CASES.items():
            with vendor_layers.retrofit() if family in ROUTED else contextlib.nullcontext():
                model = tiny.build(family, **options)
                loss = tiny.loss_of(family, model)
                loss.backward()
            model.save_pretrained(f"{own}/{case}")
            results = float(loss), tiny.gradients(model), tiny.weights(model)
            found[case] = Reference(Path(own, case), *results)
        with vendor_layers.retrofit():
            mpu.initialize_model_parallel(2)
            yield found


def load_split(case, references, **options):
    options |= {name: True for name in FUSED if name in CASES[case][1]}
    return tiny.model_class(CASES[case][0]).from_pretrained(
        str(references[case].folder), dtype="float32", **tiny.split(**options)
    )


def assert_gradients(model, expected):
    found, parameters = tiny.gradients(model), dict(model.named_parameters())
    assert found.keys() == expected.keys(), set(found) ^ set(expected)
    largest = max(np.abs(whole).max() for whole in expected.values())
    for name, whole in expected.items():
        shard = shard_of(parameters[name])
        # The second term is for gradients that are zero but for rounding, such as a key's bias.
        allowed = 1e-4 * np.abs(whole).max() + 1e-7 * largest
        mine = shard.layout.take(whole, shard.degree, shard.rank)
        np.testing.assert_allclose(found[name], mine, rtol=0, atol=allowed, err_msg=name)


def assert_step(family, model, loss, gradients):
    reducer = mpu.GradientReducer(model, broadcast=False)
    found = tiny.loss_of(family, model)
    found.backward()
    reducer.finish()
    assert float(found) == pytest.approx(loss, rel=2e-6)
    assert_gradients(model, gradients)


def assert_weights(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, err_msg=name)


def blank(model):
    for parameter in model.parameters():
        parameter.set_value(paddle.zeros_like(parameter))
    return model


def test_the_manual_lists_every_family():
    assert sorted(MANUAL) == tiny.ALL
    assert set(MANUAL) - {*SPLIT, *WHOLE} == {"Yuan"} and MANUAL["Yuan"][0] == "Refused"
    assert all(MANUAL[family][1] in ("Yes", "Ignored") for family in SPLIT)


@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients(case, references):
    family, expected = CASES[case][0], references[case]
    model = load_split(case, references)
    assert any(shard_of(parameter).is_split for parameter in model.parameters())
    assert_step(family, model, expected.loss, expected.gradients)

    if MANUAL[family][1] == "Ignored":
        before = ignored_options()
        model = load_split(case, references, sequence_parallel=True)
        assert ignored_options() > before
    else:
        model = load_split(case, references, sequence_parallel=True)
    assert_step(family, model, expected.loss, expected.gradients)


def ignored_options():
    counts = vendor_layers.resolver.resolve().fallbacks.counts
    return sum(count for (subject, _), count in counts.items() if subject == "sequence_parallel")


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_moves_between_degrees(case, references, shared_path):
    (family, options), wholes = CASES[case], references[case].weights
    model = load_split(case, references)
    shards = tiny.weights(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*fused layer")
        checkpoint.save(shared_path / "two", model)
    alone = blank(tiny.build(family, **options))
    checkpoint.load(shared_path / "two", alone)
    assert_weights(tiny.weights(alone), wholes)

    checkpoint.save(shared_path / "one", alone)
    checkpoint.load(shared_path / "one", blank(model))
    assert_weights(tiny.weights(model), shards)

    merged = shared_path / f"merged-{paddle.distributed.get_rank()}"
    assert (
        cli.main(["reshard", str(shared_path / "two"), str(merged), "--degree=1", "--quiet"]) == 0
    )
    arrays = load_file(merged / "model.safetensors")
    assert len(arrays) >= len(model.parameters())
    assert_weights(arrays, {name: wholes[name] for name in arrays})


@pytest.mark.parametrize("family", WHOLE)
def test_a_family_that_paddlenlp_cannot_split(family, tmp_path):
    with pytest.warns(FallbackWarning, match="every rank runs all of it"):
        model = tiny.build(family, **tiny.split())
    alone = tiny.build(family)
    losses = []
    for each in (alone, model):
        each.eval()
        out = each(tiny.batch(family)["input_ids"])
        losses.append((out if isinstance(out, paddle.Tensor) else out[0]).square().mean())
        losses[-1].backward()
    assert float(losses[0]) == float(losses[1])
    assert_gradients(model, tiny.gradients(alone))
    alone.save_pretrained(str(tmp_path))
    with pytest.raises(UnsupportedError, match=r"no tensor-parallel form.*tensor degree 1"):
        tiny.model_class(family).from_pretrained(str(tmp_path), **tiny.split())


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("Yuan", {}, "queries and keys laid end to end"),
        ("Gemma", {"attention_bias": True}, "biases only when it is split"),
        ("QWen", {"no_bias": False}, "loses its biases"),
        ("Bloom", {"slow_but_exact": True, "pretraining_tp": 2}, "never adds up"),
    ],
)
def test_a_split_that_would_be_another_model_is_refused(family, options, cause):
    tiny.build(family, **options)
    with pytest.raises(UnsupportedError, match=cause):
        tiny.build(family, **tiny.split(**options))


def test_sizes_that_do_not_divide_are_refused():
    for family in SPLIT:
        with pytest.raises(UsageError, match="degree that divides num_attention_heads"):
            tiny.build(family, **tiny.split(num_attention_heads=1))
    with pytest.raises(UsageError, match="divides multi_query_group_num"):
        tiny.build("ChatGLMv2", **tiny.split(multi_query_group_num=1))
    with pytest.raises(UsageError, match="dense_4h_to_h has uneven"):
        tiny.build("ChatGLMv2", **tiny.split(ffn_hidden_size=23))
    with pytest.raises(AssertionError, match="must be divisible"):  # outside PaddleNLP's models
        paddle.distributed.fleet.meta_parallel.VocabParallelEmbedding(5, 4)


@pytest.mark.parametrize(
    ("family", "granularity"),
    [*((family, "full") for family in SPLIT), ("DeepseekV2", "core_attn")],
)
def test_recompute(family, granularity, references):
    expected = references[family]
    options = {"recompute": True, "recompute_granularity": granularity, "sequence_parallel": True}
    model = load_split(family, references, **options)
    model.recompute_enable()
    assert_step(family, model, expected.loss, expected.gradients)


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ("QWen-variant", [".*c_attn", ".*gate_up_fused_proj"]),
        ("ChatGLMv2", [".*query_key_value", ".*dense_h_to_4h"]),
        ("DeepseekV3-variant", [".*_proj", ".*kv_a_proj_with_mqa"]),
    ],
)
def test_lora_takes_after_the_weight(case, targets, references, shared_path):
    def adapt(model, degree):
        settings = {"r": 2, "dtype": "float32", "tensor_parallel_degree": degree}
        return LoRAModel(model, LoRAConfig(target_modules=targets, **settings))

    family, options = CASES[case]
    alone = tiny.fill(adapt(tiny.build(family, **options), 1))
    loss = tiny.loss_of(family, alone)
    loss.backward()
    checkpoint.save(shared_path, alone)
    model = adapt(load_split(case, references, sequence_parallel=True), 2)
    checkpoint.load(shared_path, model)
    assert_step(family, model, float(loss), tiny.gradients(alone))


def test_our_own_adapters_have_known_parts(references, shared_path):
    model, alone = load_split("QWen", references), tiny.build("QWen")
    for each in (model, alone):
        vendor_layers.lora.attach(each, ["c_attn"], rank=2, alpha=2)
    checkpoint.save(shared_path / "one", tiny.fill(alone))
    checkpoint.load(shared_path / "one", model)
    loss = tiny.loss_of("QWen", alone)
    loss.backward()
    assert_step("QWen", model, float(loss), tiny.gradients(alone))


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("family", ["Jamba", "Mixtral", "Qwen2Moe"])
def test_routing_equals_a_weighted_sum_of_every_expert(family, tokens):
    block = next(layer for layer in tiny.build(family).sublayers() if hasattr(layer, "experts"))
    x = paddle.to_tensor(np.random.default_rng(1).normal(size=(1, tokens, 16)), "float32")
    x.stop_gradient = False
    router = (block.router if family == "Jamba" else block.gate).weight
    scores = paddle.nn.functional.softmax(x @ router)
    scores = scores * (scores >= scores.sort()[..., -2:-1]).astype("float32")
    if family == "Mixtral":
        scores = scores / scores.sum(-1, keepdim=True)
    expected = sum(expert(x) * scores[..., n : n + 1] for n, expert in enumerate(block.experts))
    if family == "Qwen2Moe":
        expected = expected + block.shared_expert_gate(x).sigmoid() * block.shared_expert(x)
    found = block(x)[0]
    np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5)
    leaves = [x, router]
    ours, theirs = (paddle.grad(out.square().sum(), leaves) for out in (found, expected))
    for mine, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine.numpy(), wanted.numpy(), atol=1e-4)


def test_sequences_of_another_length_are_refused(references):
    model = load_split("GPT", references, sequence_parallel=True)
    with pytest.raises(UsageError, match="seq_length=8, but these have 4 tokens"):
        model(paddle.ones([2, 4], "int64"))


@pytest.mark.parametrize("family", ["ChatGLM", "ChatGLMv2", "Gemma"])
def test_a_patched_forward_keeps_its_arguments(family, references):
    out = load_split(family, references)(**tiny.batch(family), return_dict=True)
    assert float(out.loss) == float(out[0]) == pytest.approx(references[family].loss, rel=2e-6)


@pytest.mark.parametrize(
    ("family", "saved", "loaded"),
    [
        ("ChatGLMv2", {}, {}),
        ("DeepseekV2", TIED, {}),
        ("Gemma", {}, FUSED),
        ("Qwen2Moe", {}, {"fuse_attention_qkv": True}),
    ],
)
def test_paddlenlp_splits_safetensors_files(family, saved, loaded, references, tmp_path):
    options = {"safe_serialization": True, "max_shard_size": "12KB"}
    tiny.build(family, **saved).save_pretrained(str(tmp_path), **options)
    load = tiny.model_class(family).from_pretrained
    model = load(str(tmp_path), dtype="float32", **tiny.split(**loaded))
    assert float(tiny.loss_of(family, model)) == pytest.approx(references[family].loss, rel=2e-6)
