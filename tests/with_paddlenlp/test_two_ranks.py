"""PaddleNLP at tensor degree 2 against the same models, unpatched, in one process."""

import functools
import tempfile

import numpy as np
import paddle
import pytest
import tiny_models as tiny
from paddle.distributed import fleet
from paddlenlp import transformers
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments

import vendor_layers
from vendor_layers.errors import UsageError
from vendor_layers.resolver import resolve

pytestmark = pytest.mark.ranks(2, initialize=False)

# Options that change what is computed. All the others must leave the result as it is.
MODELS = {
    "plain": {},
    "lora": {"lora": {}},
    "tied": {"tie_word_embeddings": True},
    "fused": {"fuse_attention_qkv": True, "fuse_attention_ffn": True},
    "odd vocabulary": {"vocab_size": tiny.VOCABULARY + 1},
}
STEPS, RATE, CLIP = 3, 0.5, 0.7


def train_alone(family, kind):
    model = tiny.build(family, **MODELS[kind])
    clip = paddle.nn.ClipGradByGlobalNorm(CLIP)
    optimizer = paddle.optimizer.SGD(RATE, model.parameters(), grad_clip=clip)
    losses = []
    for _ in range(STEPS):
        losses.append(tiny.step(model, **tiny.batch(4))[0])
        optimizer.step()
        optimizer.clear_grad()
    return losses, {name: p.numpy() for name, p in model.named_parameters()}


def generate(model):
    ids = paddle.to_tensor(tiny.batch()["input_ids"])
    mask = paddle.to_tensor([[0, 0, 0] + [1] * 5, [1] * 8])
    model.eval()
    options = {"max_new_tokens": 5, "decode_strategy": "greedy_search", "use_cache": True}
    return [x.numpy() for x in model.generate(ids, attention_mask=mask, **options)]


def arguments(**options):
    return TrainingArguments(
        FOLDER.name,
        device="cpu",
        tensor_parallel_degree=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )


def compare(kind, **options):
    # Under LoRA the first block's input wants no gradient, so PaddleNLP does not recompute it.
    passes = 2 + (2 - (kind == "lora")) * options.get("recompute", False)
    for family in tiny.FAMILIES:
        model = tiny.build(family, 2, **MODELS[kind] | options)
        before = tiny.calls()
        tiny.assert_step(model, EXPECTED[family, kind])
        ran = tiny.calls_since(before)
        assert ran["matmul"] >= 2 * 8 and ran["rotary_mul"] >= 4 and ran["rms_norm"] >= 5, ran
        assert ran["attention"] == passes and ran["swiglu"] >= 2, ran
        assert not vendor_layers.explain().to_dict()["fallbacks"]


def test_plain():
    compare("plain")


def test_sequence_parallel():
    compare("plain", sequence_parallel=True)
    compare("plain", sequence_parallel=True, hooks="fused")


def test_recompute():
    for granularity in ("full", "full_attn", "core_attn"):
        for reentrant in (False, True):
            options = {"recompute_granularity": granularity, "recompute_use_reentrant": reentrant}
            compare("plain", recompute=True, sequence_parallel=reentrant, **options)
    compare("plain", recompute=True, sequence_parallel=True)


def test_lora():
    compare("lora")
    compare("lora", lora={"use_quick_lora": True})
    compare("lora", sequence_parallel=True)
    compare("lora", sequence_parallel=True, recompute=True)


def test_lora_keeps_every_matmul_on_the_backend():
    for split in (False, True):
        model = tiny.build("Qwen2", 2, lora={}, sequence_parallel=split)
        before = tiny.calls()
        loss = float(model(**tiny.tensors(tiny.batch()))[0])
        assert tiny.calls_since(before)["matmul"] == 2 * 7 * 3 + 1
        model.merge()
        before = tiny.calls()
        assert float(model(**tiny.tensors(tiny.batch()))[0]) == pytest.approx(loss, rel=1e-5)
        assert tiny.calls_since(before)["matmul"] == 2 * 7 + 1


def test_tied_head():
    compare("tied")
    compare("tied", sequence_parallel=True)


def test_gathered_logits():
    compare("plain", tensor_parallel_output=False)


def test_fused_weights():
    compare("fused")
    compare("fused", sequence_parallel=True)


def test_vocabulary_that_does_not_divide():
    compare("odd vocabulary")


def test_generation_from_a_saved_model():
    for family in tiny.FAMILIES:
        for lazily in (False, True):
            model = getattr(transformers, f"{family}ForCausalLM").from_pretrained(
                f"{FOLDER.name}/{family}",
                tensor_parallel_degree=2,
                tensor_parallel_rank=paddle.distributed.get_rank(),
                tensor_parallel_output=False,
                low_cpu_mem_usage=lazily,
                dtype="float32",
            )
            tokens, scores = generate(model)
            np.testing.assert_array_equal(tokens, GENERATED[family][0])
            np.testing.assert_allclose(scores, GENERATED[family][1], atol=1e-5)


class Losses(TrainerCallback):
    def __init__(self):
        self.logged = []

    def on_log(self, args, state, control, logs=None, **_):
        self.logged += [logs["loss"]] if "loss" in logs else []


def test_trainer():
    rows = tiny.batch(4)
    dataset = [{name: column[index] for name, column in rows.items()} for index in range(4)]
    for (family, kind), (losses, weights) in TRAINED.items():
        for split in (False, True):
            model = tiny.build(family, 2, **MODELS[kind], sequence_parallel=split, hooks=False)
            rate = paddle.optimizer.lr.LambdaDecay(RATE, lambda _: 1.0)
            clip = paddle.nn.ClipGradByGlobalNorm(CLIP)
            optimizer = paddle.optimizer.SGD(rate, model.parameters(), grad_clip=clip)
            log = Losses()
            trainer = Trainer(
                model,
                args=arguments(sequence_parallel=split),
                train_dataset=dataset,
                optimizers=(optimizer, rate),
                callbacks=[log],
            )
            before = tiny.calls()
            trainer.train()
            assert tiny.calls_since(before)["attention"] == STEPS * 2 * 2
            np.testing.assert_allclose(log.logged, losses, rtol=1e-5)
            tiny.assert_arrays(model, {n: p.numpy() for n, p in model.named_parameters()}, weights)


def test_families_that_bypass_linear_utils():
    for kind in ("plain", "lora"):
        model = tiny.build("Mistral", 2, **MODELS[kind])
        before = tiny.calls()
        tiny.assert_step(model, EXPECTED["Mistral", kind])
        assert tiny.calls_since(before)["matmul"] >= 2 * 15


def test_other_families_heads():
    rng = np.random.default_rng(0)
    x, whole = rng.normal(size=(2, 3, 8)), rng.normal(size=(8, 6))
    for family in ("qwen", "qwen2_moe", "mixtral", "mistral"):
        weight = paddle.create_parameter([8, 3], "float32")
        weight.is_distributed, weight.split_axis = True, 1
        weight.set_value(tiny.share("head", weight, whole).astype("float32"))
        head = __import__(f"paddlenlp.transformers.{family}.modeling", fromlist=["parallel_matmul"])
        before = tiny.calls()
        logits = head.parallel_matmul(paddle.to_tensor(x, "float32"), weight, False)
        np.testing.assert_allclose(logits.numpy(), x @ whole, atol=1e-5)
        assert tiny.calls_since(before)["matmul"] == 1


def adapt(layer):
    model = transformers.LlamaForCausalLM(tiny.configure("Llama", 2))
    model.extra = layer
    return LoRAModel(
        model, LoRAConfig(target_modules=["extra"], r=2, tensor_parallel_degree=2)
    ).model.extra


def test_lora_accepts_fleets_own_sequence_layer():
    layer = fleet.utils.sequence_parallel_utils.ColumnSequenceParallelLinear(
        4, 6, gather_output=False
    )
    assert type(adapt(layer)).__name__ == "ColumnSequenceParallelLoRALinear"


def test_lora_keeps_a_backends_own_classes():
    calls = []

    @functools.cache
    def own_class(name, portable):
        def forward(self, x):
            calls.append(name)
            return portable.forward(self, x)

        return type(name, (portable,), {"forward": forward})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resolve().backend, "layer", own_class)
        with vendor_layers.retrofit():
            for degree, split in ((1, False), (2, False), (2, True)):
                calls.clear()
                model = tiny.build("Qwen2", degree, lora={}, sequence_parallel=split)
                tiny.assert_step(model, EXPECTED["Qwen2", "lora"])
                assert len(calls) == 2 * 7


def test_lora_on_layers_that_gather_or_split():
    rng = np.random.default_rng(0)
    sizes = (3, 4), (4, 6), (4, 2), (2, 6), (3, 6)
    x, weight, down, up, dy = (rng.normal(size=size).astype("float32") for size in sizes)
    for base in (vendor_layers.ColumnParallelLinear, vendor_layers.RowParallelLinear):
        layer = adapt(base(4, 6))
        wholes = {"weight": weight, "lora_A": down, "lora_B": up}
        for name, whole in wholes.items():
            getattr(layer, name).set_value(tiny.share(name, getattr(layer, name), whole))
        leaf = paddle.to_tensor(x, stop_gradient=False)
        y = layer(leaf)
        y.backward(paddle.to_tensor(dy))
        merged = weight + down @ up * layer.scaling
        np.testing.assert_allclose(y.numpy(), x @ merged, atol=1e-4)
        np.testing.assert_allclose(leaf.grad.numpy(), dy @ merged.T, atol=1e-4)
        delta = x.T @ dy * layer.scaling
        found = {name: getattr(layer, name).grad.numpy() for name in ("lora_A", "lora_B")}
        tiny.assert_arrays(layer, found, {"lora_A": delta @ up.T, "lora_B": down.T @ delta})


def test_uneven_shards_are_refused():
    for family in tiny.FAMILIES:
        with pytest.raises(UsageError, match=r"gate_proj has uneven.*\[21, 20\].*tensor degree"):
            tiny.build(family, 2, intermediate_size=41)
    with pytest.raises(UsageError, match="divides num_key_value_heads"):
        tiny.build("Llama", 2, num_key_value_heads=1)
    for layer in (vendor_layers.ColumnParallelLinear, vendor_layers.RowParallelLinear):
        with pytest.raises(UsageError, match=r"extra has uneven.*LoRA assumes even"):
            adapt(layer(5, 5))
    with pytest.raises(UsageError, match="fused parts"):
        adapt(vendor_layers.ColumnParallelLinear(4, 8, output_sizes=(4, 4)))
    model = tiny.build("Llama", 2, sequence_parallel=True, seq_length=7)
    with pytest.raises(UsageError, match="Pad the sequence to a multiple of 2"):
        model(paddle.ones([1, 7], "int64"))


def test_sequence_parallel_without_hooks_gets_the_same_gradients_at_the_step():
    found = []
    for hooks in (True, False):
        paddle.seed(0)
        model = tiny.build("Llama", 2, sequence_parallel=True, hooks=hooks)
        if found:
            model.set_state_dict(found[0].state_dict())
        tiny.step(model)
        paddle.optimizer.SGD(0.0, model.parameters()).step()
        found.append(model)
    for hooked, plain in zip(*(model.parameters() for model in found), strict=True):
        np.testing.assert_allclose(plain.grad.numpy(), hooked.grad.numpy(), atol=1e-6)


@pytest.fixture(scope="module", autouse=True)
def unpatched_results_and_then_fleet():
    global FOLDER, EXPECTED, TRAINED, GENERATED
    FOLDER = tempfile.TemporaryDirectory()
    EXPECTED = {
        (family, kind): tiny.step(tiny.build(family, **MODELS[kind]))
        for family in (*tiny.FAMILIES, "Mistral")
        for kind in (("plain", "lora") if family == "Mistral" else MODELS)
    }
    TRAINED = {
        case: train_alone(*case)
        for case in (("Llama", "plain"), ("Qwen2", "tied"), ("Qwen2", "lora"))
    }
    GENERATED = {family: generate(tiny.build(family)) for family in tiny.FAMILIES}
    for family in tiny.FAMILIES:
        tiny.build(family).save_pretrained(f"{FOLDER.name}/{family}")

    vendor_layers.retrofit()
    arguments()  # this is where a Trainer script initialises fleet
