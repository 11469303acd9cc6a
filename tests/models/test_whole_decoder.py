"""`generate` in the backend's whole decoder, against the model's own layers."""

import dataclasses
import functools
import gc
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from axes import calls
from meshes import FOUR, use_mesh
from tiny_models import CONFIGS, PLAIN, filled

import vendor_layers as vl
from vendor_layers import lora, models, mpu
from vendor_layers.models import description, generation
from vendor_layers.models.block import MLP
from vendor_layers.models.norms import PlainNorm
from vendor_layers.resolver import resolve

PROMPTS = [[1, 2, 3, 4], [5], list(range(6, 26))]
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
CHANGES = "hook", "pre_hook", "instance", "subclass", "class", "layer", "add", "class_add", "embed"


def check_logits(model, monkeypatch, tolerance=2e-5):
    """Those from which each token is chosen are those of a forward of its whole text."""
    seen, choose, before = [], generation._chosen, calls("decoder")
    with monkeypatch.context() as patch:
        patch.setattr(generation, "_chosen", lambda x, r: seen.append(x.numpy()) or choose(x, r))
        answers = model.generate(PROMPTS, 3)
    for row, (prompt, answer) in enumerate(zip(PROMPTS, answers, strict=True)):
        for step, logits in enumerate(seen):
            with paddle.no_grad():
                wanted = model([prompt + answer[:step]])[0, -1].numpy()
            np.testing.assert_allclose(logits[row], wanted, atol=tolerance * abs(wanted).max())
    return calls("decoder") - before


def adapted(model):
    targets = ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    targets += [] if model.lm_head is None else ["embed_tokens", "lm_head"]
    lora.attach(model, targets + ["gate"] * bool(model.config.num_experts), 3, 5)
    for name, p in model.named_parameters():
        if "lora_B" in name or "embed_tokens.lora" in name:  # alike on ranks that hold it whole
            p.set_value(np.random.default_rng(len(name)).normal(0, 0.2, p.shape).astype("float32"))
    return model


def head(words, **options):
    layer = vl.ColumnParallelLinear(PLAIN.hidden_size, words, gather_output=False, **options)
    for p in layer.parameters():
        p.set_value(np.random.default_rng(0).normal(0, 0.3, p.shape).astype("float32"))
    return layer


def reasons():
    return [key[2] for key in resolve().choices if key[:2] == ("generate", "layer by layer")]


@pytest.mark.parametrize("form", [None, "bfloat16", "int8", "nf4"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_every_form_of_weight_with_adapters(kind, form, monkeypatch):
    model = filled(CONFIGS[kind]).eval()
    model = model if form is None else vl.quantize(model, form)
    assert check_logits(adapted(model), monkeypatch) == 1


@pytest.mark.parametrize("form", ["int8", "nf4"])
def test_rounded_inputs_change_the_logits_little(form, monkeypatch):
    model = vl.quantize(filled(dataclasses.replace(CONFIGS["gemma_like"], **WHOLE_BLOCKS)), form)
    assert check_logits(model, monkeypatch, tolerance=2e-3) == 1


@FOUR
@pytest.mark.parametrize("form", [None, "nf4"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_tensor_ranks_run_it_together(kind, form, monkeypatch):
    mpu.destroy_model_parallel()
    weights = {name: p.numpy() for name, p in filled(CONFIGS[kind]).named_parameters()}
    use_mesh(tensor=4 if form is None else 2)
    model = filled(CONFIGS[kind], weights, sequence_parallel=form is not None)
    model = adapted(model if form is None else vl.quantize(model, form))
    assert check_logits(model, monkeypatch) == 1


@FOUR
def test_tensor_ranks_take_prompts_over_several_passes(monkeypatch):
    monkeypatch.setattr("vendor_layers.backends.cpu.decoder.PASS_TOKENS", 5)
    use_mesh(tensor=2)
    assert check_logits(adapted(models.CausalLM(CONFIGS["experts"]).eval()), monkeypatch) == 1


@FOUR
def test_a_hook_on_one_rank_makes_all_call_their_layers():
    use_mesh(tensor=4)
    model, seen = models.CausalLM(PLAIN), []
    wanted = model.generate(PROMPTS, 3)
    if is_hooked := mpu.get_tensor_model_parallel_rank() == 1:
        model.model.layers[0].register_forward_post_hook(lambda *_: seen.append(1))
    assert model.generate(PROMPTS, 3) == wanted and len(seen) == 3 * is_hooked


@FOUR
def test_a_model_of_one_rank_needs_no_particular_mesh(monkeypatch):
    mpu.destroy_model_parallel()
    model = filled(CONFIGS["experts"])
    use_mesh(tensor=1)
    assert check_logits(model, monkeypatch) == 1
    use_mesh(tensor=2)
    with pytest.raises(vl.VendorLayersError, match="built before the tensor group"):
        model.generate(PROMPTS, 1)


@FOUR
def test_a_split_model_refuses_to_run_without_its_mesh():
    use_mesh(tensor=2)
    model = models.CausalLM(PLAIN)
    for leave in (mpu.destroy_model_parallel, lambda: use_mesh(tensor=4)):
        leave()
        for call in (lambda: model.generate(PROMPTS, 1), lambda: model([[1, 2]], [[1, 2]])):
            with pytest.raises(vl.VendorLayersError, match=r"built for tensor rank [01] of 2"):
                call()


def test_each_call_sees_the_model_as_it_is_then(monkeypatch):
    model, other = filled(PLAIN), models.CausalLM(PLAIN)
    block = model.model.layers[1]
    changes = [
        lambda: block.mlp.down_proj.weight.set_value(block.mlp.down_proj.weight * -2),
        lambda: setattr(block.self_attn, "window", 2),
        lambda: setattr(block.input_layernorm, "epsilon", 3.0),
        lambda: setattr(block, "mlp", other.model.layers[0].mlp),
        lambda: setattr(model.lm_head, "weight", other.lm_head.weight),
        lambda: setattr(model, "config", dataclasses.replace(PLAIN, embedding_scale=2.0)),
        lambda: setattr(model, "lm_head", head(PLAIN.vocab_size, has_bias=True)),
        lambda: lora.merge(adapted(model)),
        lambda: vl.quantize(model, "int8"),
    ]
    for change in changes:
        model.generate(PROMPTS, 2)
        change()
        assert check_logits(model, monkeypatch) == 1


class Doubled(MLP):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.filterwarnings("ignore::vendor_layers.errors.FallbackWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_code_of_the_users_own_runs(change, monkeypatch):
    model = filled(PLAIN)
    block, plain = model.model.layers[1], MLP.forward
    if change == "hook":
        block.mlp.down_proj.register_forward_post_hook(lambda _, __, out: out * 2)
    elif change == "pre_hook":
        model.model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    elif change == "instance":
        block.mlp.forward = lambda x: x
    elif change == "subclass":
        block.mlp.__class__ = Doubled
    elif change == "class":
        monkeypatch.setattr(MLP, "forward", functools.wraps(plain)(lambda *a: -plain(*a)))
    elif change == "add":
        block.post_attention_layernorm.add = lambda x, y: (y, x)
    elif change == "class_add":
        monkeypatch.setattr(PlainNorm, "add", lambda self, x, y: (self(x), x - y))
    elif change == "embed":
        model.model.embed = lambda ids, embed=model.model.embed: embed(ids) + 1
    else:
        block.input_layernorm = paddle.nn.LayerNorm(PLAIN.hidden_size)
    resolve().choices.clear()
    assert check_logits(model, monkeypatch) == 0
    assert ("forward hook" if "hook" in change else "code of its own") in reasons()[0]
    assert reasons()[0] in str(vl.explain())


def test_a_method_that_was_replaced_before_the_first_import_counts_too(monkeypatch):
    monkeypatch.setattr(MLP, "forward", lambda self, x: x)
    afresh = runpy.run_path(description.__file__)
    model = filled(PLAIN)
    with pytest.raises(afresh["NeedsLayers"], match="MLP has code of its own"):
        afresh["describe"](PLAIN, model.model, model.lm_head)


def test_a_narrower_head_gets_no_rule_about_the_ids_that_it_lacks(monkeypatch):
    model, given, choose = filled(PLAIN), [], generation._chosen
    model.lm_head = head(9)
    model.generation_config = {"repetition_penalty": 2.0, "suppress_tokens": [3, 28]}
    monkeypatch.setattr(generation, "_chosen", lambda x, r: given.append(r) or choose(x, r))
    model.generate(PROMPTS, 1)
    assert (sorted(given[0][2].seen), given[0][2].banned) == ([6, 7, 8], [3])


@pytest.mark.parametrize("window", [0, -1])
def test_a_window_of_no_keys_is_an_error(window):
    model = filled(PLAIN)
    model.model.layers[0].self_attn.window = window
    with pytest.raises(vl.VendorLayersError, match="window"):
        model.generate(PROMPTS, 2)


def test_threads_and_a_listener_may_generate_meanwhile():
    model = filled(CONFIGS["experts"])
    wanted, inner = model.generate(PROMPTS, 8), []
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(model.generate, [PROMPTS] * 3, [8] * 3)) == [wanted] * 3
    found = model.generate(
        PROMPTS[:1], 8, on_token=lambda *_: inner.append(model.generate([[5]], 8))
    )
    assert found == wanted[:1] and inner == [wanted[1:2]] * 8


def test_a_profile_sees_the_layers():
    model = filled(PLAIN)
    with vl.profile() as result:
        wanted = model.generate(PROMPTS, 2)
    before = calls("decoder")
    assert "qkv_proj" in str(result.to_dict())
    assert model.generate(PROMPTS, 2) == wanted and calls("decoder") == before + 1


def test_weights_that_a_listener_frees_outlive_the_call():
    model = filled(dataclasses.replace(PLAIN, **WHOLE_BLOCKS))
    wanted, litter = model.generate(PROMPTS, 4), []

    def free(row, token):
        for p in model.parameters():
            p._clear_data()
            litter.append(paddle.full(p.shape, np.nan))
        gc.collect(0)

    assert model.generate(PROMPTS, 4, on_token=free) == wanted


def test_a_weight_of_the_wrong_shape_or_with_a_nan_is_an_error():
    model = filled(PLAIN)
    model.model.norm.weight.set_value(np.full([PLAIN.hidden_size], np.nan, "float32"))
    with pytest.raises(vl.VendorLayersError, match="not finite"):
        model.generate(PROMPTS, 2)
    model.model.norm.weight = model.create_parameter([3])
    with pytest.raises(vl.VendorLayersError, match="3"):
        model.generate(PROMPTS, 2)


def check_hooked_head(is_hooked, factor):
    """A hook that multiplies the logits does what a larger weight would."""
    hooked, scaled = (filled(PLAIN) for _ in range(2))
    if is_hooked:
        hooked.lm_head.register_forward_post_hook(lambda _, __, out: out * factor)
        scaled.lm_head.weight.set_value(scaled.lm_head.weight * factor)
    losses = [model(PROMPTS[:1], PROMPTS[:1]).item() for model in (hooked, scaled)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    assert hooked.generate(PROMPTS, 3) == scaled.generate(PROMPTS, 3)


def test_a_hook_on_the_head_runs():
    check_hooked_head(True, -2.0)


@FOUR
def test_a_hook_on_one_ranks_head_runs():
    use_mesh(tensor=2)
    check_hooked_head(mpu.get_tensor_model_parallel_rank() == 1, -2.0)


def test_a_model_in_16_bits_is_refused_on_the_cpu():
    with pytest.raises(vl.VendorLayersError, match='quantize="bfloat16"'):
        filled(PLAIN).to(dtype="bfloat16").generate(PROMPTS, 1)
