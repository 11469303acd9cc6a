"""The decoder on each mesh, against itself on one rank. tests/with_judges compares that one."""

import dataclasses
import functools

import numpy as np
import paddle
import pytest
from axes import calls
from meshes import FOUR, named, use_mesh
from tiny_models import CONFIGS, PLAIN, filled, rows

from vendor_layers import models, mpu

pytestmark = FOUR
PROMPTS = [[1, 2, 3, 4], [5], [6, 7, 8, 9, 10, 11]]
MESHES = [
    {"tensor": 4},
    {"tensor": 2, "pipeline": 2, "sequence_parallel": True, "recompute": True},
    {"tensor": 2, "context": 2, "sequence_parallel": True},
    {"x": 2, "y": 2},
    {"pipeline": 2, "expert": 2},
    {"pipeline": 4},
]


def whole(model, of=lambda p: p):
    return {name: of(p).numpy() for name, p in model.named_parameters()}


def gradient(p):
    return paddle.zeros_like(p) if p.grad is None else p.grad


@functools.cache
def on_one_rank(kind):
    mpu.destroy_model_parallel()
    model, (ids, labels, segments) = filled(CONFIGS[kind]), rows()
    loss = model(ids, labels, segment_ids=segments)
    loss.backward()
    return {
        "weights": whole(model),
        "gradients": whole(model, gradient),
        "loss": loss.item(),
        "logits": model(ids, segment_ids=segments).numpy(),
        "answers": [model.generate([prompt], 5)[0] for prompt in PROMPTS],
    }


def start(kind, mesh):
    wanted, mesh = on_one_rank(kind), dict(mesh)
    options = {key: mesh.pop(key) for key in ("sequence_parallel", "recompute") if key in mesh}
    use_mesh(**mesh)
    return wanted, filled(CONFIGS[kind], wanted["weights"], **options)


def assert_gradients(model, gradients):
    shards = whole(filled(model.config, gradients))
    for name, found in whole(model, gradient).items():
        np.testing.assert_allclose(found, shards[name], rtol=0, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("kind", ["gemma_like", "experts"])
@pytest.mark.parametrize("mesh", MESHES, ids=named)
def test_logits_a_step_and_answers(mesh, kind):
    wanted, model = start(kind, mesh)
    ids, labels, segments = rows()
    with paddle.no_grad():
        logits = model(ids, segment_ids=segments).numpy()
    np.testing.assert_allclose(logits, wanted["logits"], rtol=0, atol=2e-5)

    # The balancing loss is taken over a micro-batch, and the other needs none of one size.
    reducer, parts = mpu.GradientReducer(model), 1 if kind == "experts" else 2
    mine = np.array_split(np.arange(4), mpu.get_data_parallel_world_size())
    cuts = [1] if mesh == {"pipeline": 4} else parts  # of one row and of three
    mine = np.split(mine[mpu.get_data_parallel_rank()], cuts if parts > 1 else 1)
    loss = model.forward_backward([(ids[own], labels[own], segments[own]) for own in mine])
    reducer.finish()
    assert loss.item() == pytest.approx(wanted["loss"], abs=1e-5)
    assert_gradients(model, wanted["gradients"])

    own = slice(mpu.get_data_parallel_rank(), None)  # data ranks need not have the same prompts
    assert model.generate(PROMPTS[own], 5) == wanted["answers"][own]


@pytest.mark.parametrize("kind", ["gemma_like", "experts"])
@pytest.mark.parametrize("mesh", [MESHES[1], {"pipeline": 2, "context": 2}], ids=named)
def test_a_plain_loop_is_right_on_a_pipeline(mesh, kind):
    wanted, model = start(kind, mesh)
    ids, labels, segments = rows()
    optimizer = paddle.optimizer.SGD(1.0, parameters=model.parameters())
    loss = model(ids, labels, segment_ids=segments)
    loss.backward()
    optimizer.step()
    assert loss.item() == pytest.approx(wanted["loss"], abs=1e-5)
    stepped = {name: value - wanted["gradients"][name] for name, value in wanted["weights"].items()}
    shards = whole(filled(model.config, stepped))
    for name, found in whole(model).items():
        np.testing.assert_allclose(found, shards[name], rtol=0, atol=2e-5, err_msg=name)


def test_more_context_ranks_than_heads():
    mpu.destroy_model_parallel()
    config = dataclasses.replace(CONFIGS["gemma_like"], num_attention_heads=2)
    alone, (ids, labels, segments) = filled(config), rows()
    (wanted := alone(ids, labels, segment_ids=segments)).backward()
    weights, gradients = whole(alone), whole(alone, gradient)
    use_mesh(context=4)
    model, before = filled(config, weights), calls("attention_block")
    reducer = mpu.GradientReducer(model)
    loss = model.forward_backward([(ids, labels, segments)])
    reducer.finish()
    assert loss.item() == pytest.approx(wanted.item(), abs=1e-5)
    assert_gradients(model, gradients)
    assert calls("attention_block") > before


def test_ranks_draw_the_same_tokens_without_a_seed():
    _, model = start("plain", {"tensor": 2, "pipeline": 2})
    answers, everyones = model.generate(PROMPTS, 8, temperature=5), []
    paddle.distributed.all_gather_object(everyones, answers)
    assert everyones == [answers] * 4


def test_too_many_stages_or_too_few_tokens_are_refused():
    use_mesh(pipeline=4)
    with pytest.raises(ValueError, match="at most 3 pipeline stages"):
        models.CausalLM(models.Config(9, 4, 4, 1, 2))
    use_mesh(context=4)
    with pytest.raises(ValueError, match="at least 4 tokens, not 3"):
        models.CausalLM(PLAIN)([[1, 2, 3]])
