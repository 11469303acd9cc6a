"""Records of every mesh, and of the emulated NPU, against that of one rank on the CPU."""

import numpy as np
import paddle
import pytest
import ranks
import recorded_runs as runs
import train
from meshes import FOUR, ME, NPU, THREE, TWO, WORLD, scaler, use, use_mesh
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.sharding import group_sharded_parallel
from recorded_runs import Model, adamw, assert_agree, left_out, place, recorded

import vendor_layers as vl
from vendor_layers import models, mpu
from vendor_layers.comm import mailboxes
from vendor_layers.diagnostics.alignment.folder import read
from vendor_layers.diagnostics.alignment.measuring import Measurer
from vendor_layers.models.layout import ActivationLayout
from vendor_layers.paddle_internals.groups import all_ranks

ONE = ranks.SHARED / "records_of_one_rank"
DEEP = "--layers 6 --batch 3 --steps 1"
EXPERTS = "--experts 4 --micro-batches 2"


def run_example(options, *more):
    """Three ranks share 259 tokens, 2 key-value heads and 13 positions unevenly."""
    words = [ranks.TESTS.parent / "LICENSE", *f"--steps 2 --batch 4 --length 13 {options}".split()]
    mpu.destroy_model_parallel()
    train.main([str(word) for word in (*words, *more)])


def example(folder, options="", *more):
    with vl.record(folder):
        run_example(options, *more)
    return folder


def record_on_one_rank(folder):
    run_example("--steps 1 --save", folder / "weights")
    example(folder / "loaded", "--load", folder / "weights")
    example(folder / "llama")
    example(folder / "deep", DEEP)
    example(folder / "experts", EXPERTS)
    mpu.destroy_model_parallel()
    recorded(folder / "plain")


pytestmark = pytest.mark.needs(folder=ranks.once(ONE, record_on_one_rank))


def whole(folder):
    """Recording never waits for the other ranks, so a script that reads the record must."""
    mailboxes.exchange(all_ranks(), "the end of a record", 0)
    return folder


def assert_agrees_with_one_rank(options, shared_path):
    reference = ONE / ("deep" if DEEP in options else "llama")
    result = assert_agree(reference, whole(example(shared_path, options)))
    assert all("norm" in name and "--tp-x" in options for name in left_out(result)), result
    assert result.tolerances.dtype == ("bfloat16" if "bfloat16" in options else "float32")
    # Or any fault on this mesh would be blamed on the data.
    assert not Measurer(read(reference), read(shared_path), result.tolerances).differing_data
    of_parameters = [x for x in result.measurements if x.kind != "output"]
    assert all(x.has_positions for x in of_parameters)
    if "--tp-x" not in options:  # which splits the features between layers, and fuses no norm
        assert all(x.has_positions for x in result.measurements), result


@TWO
@pytest.mark.parametrize(
    "options",
    [
        "--tensor 1 --micro-batches 2",
        "--pipeline 2 --micro-batches 4",
        "--tensor 2 --precision bfloat16",
    ],
)
def test_two_ranks_agree_with_one(options, shared_path):
    assert_agrees_with_one_rank(options, shared_path)


@THREE
@pytest.mark.parametrize(
    "options",
    [
        "--sequence-parallel --recompute",
        "--context 3",
        f"{DEEP} --pipeline 3 --virtual-stages 2 --micro-batches 3",
    ],
)
def test_three_ranks_agree_with_one(options, shared_path):
    assert_agrees_with_one_rank(options, shared_path)


@FOUR
@pytest.mark.parametrize(
    "options",
    [
        "--pipeline 2 --tensor 2 --micro-batches 2",
        "--context 2 --tensor 2 --sequence-parallel",
        "--tp-x 2 --tp-y 2",
    ],
)
def test_two_axes_agree_with_one_rank(options, shared_path):
    assert_agrees_with_one_rank(options, shared_path)


@TWO
def test_experts_agree_with_one_rank(shared_path):
    options = "--experts 4 --expert-parallel 2 --micro-batches 2"
    assert not left_out(assert_agree(ONE / "experts", whole(example(shared_path, options))))


def seeing_only_the_future(qkv, cos, sin, key_heads, attention=vl.ops.rotary_attention, **options):
    flipped = (x.flip(1) for x in (qkv, cos, sin))
    return attention(*flipped, key_heads, **options).flip(1)


@TWO
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_causal_mask_that_is_inverted_on_one_stage_is_named(precision, shared_path, monkeypatch):
    if ME == 1:
        monkeypatch.setattr(vl.ops, "rotary_attention", seeing_only_the_future)
    wrong = example(shared_path, f"--pipeline 2 --micro-batches 2 --precision {precision}")
    assert place(vl.compare(ONE / "llama", whole(wrong))) == ("output", "model.layers.1.self_attn")


@THREE
@pytest.mark.parametrize("is_called", [False, True])
def test_the_first_fault_is_named_when_both_runs_have_stages(is_called, shared_path):
    """The third chunk is on rank 2, and the fourth, which it spoils, on rank 0."""
    mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(1, 3, virtual_pipeline_model_parallel_size=2)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 48}
    model = models.CausalLM(models.Config(num_hidden_layers=6, **sizes))
    ids = runs.batch(0)
    for name in ("right", "wrong"):
        with vl.record(shared_path / name):
            model(ids, ids) if is_called else model.forward_backward([(ids, ids)] * 3)
        if ME == 2:
            model.model.layers[2].mlp.register_forward_post_hook(lambda layer, x, y: y * 1000)
    result = vl.compare(whole(shared_path) / "right", shared_path / "wrong")
    assert place(result) == ("output", "model.layers.2.mlp")


@TWO
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_norms_gradient_that_is_never_summed_is_named(precision, shared_path, monkeypatch):
    norms, own, new_norm = [], [], ActivationLayout.norm

    def watched_norm(layout):
        norms.append(new_norm(layout))
        if len(norms) == 3:
            norms[2].weight.register_hook(lambda gradient: own.append(gradient.clone()))
        return norms[-1]

    def step_on_own_gradient(self, optimizer, **options):
        self.finish()
        norms[2].weight.grad.copy_(own.pop(), False)
        return step(self, optimizer, **options)

    monkeypatch.setattr(ActivationLayout, "norm", watched_norm)
    with vl.record(shared_path):  # first, or undoing the next line would undo its patch too
        step = mpu.GradientReducer.step
        monkeypatch.setattr(mpu.GradientReducer, "step", step_on_own_gradient)
        run_example(f"--sequence-parallel --steps 1 --precision {precision}")
    result = vl.compare(ONE / "llama", whole(shared_path))
    assert place(result) == ("gradient", "model.layers.1.input_layernorm")
    assert "ranks 0 and 1 hold different values" in str(result)


def own_rows():
    return (slice(ME, None, WORLD),)


@NPU
@pytest.mark.parametrize("option", ["", "split_param", "tensor_fusion"])
def test_a_sharded_optimizer_agrees_with_one_rank(option, shared_path):
    use(sharding=2)
    strategy = fleet.fleet._user_defined_strategy
    if option:
        setattr(strategy.hybrid_configs["sharding_configs"], option, True)
    optimizer = fleet.distributed_optimizer(adamw(model := Model()))
    recorded(shared_path, fleet.distributed_model(model), optimizer, parts=own_rows())
    result = assert_agree(ONE / "plain", whole(shared_path))
    assert not left_out(result) and not result.to_dict()["notes"], result


@NPU
@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_group_sharded_agrees_with_one_rank(level, shared_path):
    use(sharding=2)
    model = Model()
    options = {
        "segment_size": 64,
        "group": fleet.get_hybrid_communicate_group().get_sharding_parallel_group(),
    }
    model, optimizer, _ = group_sharded_parallel(model, adamw(model), level, **options)
    recorded(shared_path, model, optimizer, parts=own_rows())
    assert not left_out(assert_agree(ONE / "plain", whole(shared_path)))


@TWO
def test_ranks_that_fleet_knows_nothing_of_agree_with_one_rank(shared_path):
    mpu.destroy_model_parallel()
    paddle.distributed.init_parallel_env()
    recorded(shared_path / "same")
    assert not left_out(assert_agree(ONE / "plain", whole(shared_path / "same")))
    recorded(shared_path / "split", paddle.DataParallel(Model()), parts=own_rows())
    assert not left_out(assert_agree(ONE / "plain", whole(shared_path / "split")))


def split_by_fleet(model):
    """Each MLP, with Paddle's own layers. The activation between them does not know it is split."""
    for block in model.blocks:
        up = fleet.meta_parallel.ColumnParallelLinear(32, 48, has_bias=True, gather_output=False)
        down = fleet.meta_parallel.RowParallelLinear(48, 32, has_bias=True, input_is_parallel=True)
        own = slice(24 * ME, 24 * ME + 24)
        up.weight.set_value(block.up.weight.numpy()[:, own].copy())
        up.bias.set_value(block.up.bias.numpy()[own])
        down.weight.set_value(block.down.weight.numpy()[own])
        down.bias.set_value(block.down.bias.numpy())
        block.up, block.down = up, down
    return model


@NPU
def test_fleets_layers_agree_and_a_missing_all_reduce_is_named(shared_path):
    use(mp=2)
    result = assert_agree(
        ONE / "plain", whole(recorded(shared_path / "a", split_by_fleet(Model())))
    )
    loose = {x.name for x in result.measurements if not x.has_positions}
    assert loose == {"blocks.0.act", "blocks.1.act"} and "only by norm and sum" in str(result)
    down = (model := split_by_fleet(Model())).blocks[1].down
    down.forward = lambda x: nn.functional.linear(x, down.weight, down.bias * 0.5)
    with vl.record(shared_path / "b"):
        runs.loss_of(model, runs.batch(0))
    assert place(vl.compare(ONE / "plain", whole(shared_path / "b"))) == ("output", "blocks.1.down")


@NPU
def test_the_npu_agrees_with_the_cpu_and_recording_adds_no_fallback(shared_path):
    def fallbacks():
        return sum(vl.resolver.resolve().fallbacks.counts.values())

    options = "--sequence-parallel --precision float16 --load"
    counts = [fallbacks()]
    result = assert_agree(ONE / "loaded", whole(example(shared_path, options, ONE / "weights")))
    assert result.tolerances.dtype == "float16" and "npu (emulated)" in str(result)
    counts.append(fallbacks())
    run_example(options, ONE / "weights")
    assert counts[1] - counts[0] == fallbacks() - counts[1]


def in_bfloat16(folder, model, level):
    optimizer = adamw(model)
    if level == "O2":
        model, optimizer = paddle.amp.decorate(model, optimizer, "O2", "bfloat16")
    return whole(
        recorded(folder, model, optimizer, parts=own_rows(), dtype="bfloat16", level=level)
    )


@NPU
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_bfloat16_agrees_with_float32_and_its_faults_are_named(level, shared_path):
    use_mesh()
    right = in_bfloat16(shared_path / "right", Model(), level)
    assert assert_agree(ONE / "plain", right).tolerances.dtype == "bfloat16"
    for fault, expected in runs.FAULTS.items() if level == "O2" else ():
        wrong = in_bfloat16(shared_path / fault.__name__, fault(), level)
        assert (
            place(vl.compare(ONE / "plain", wrong)) == place(vl.compare(right, wrong)) == expected
        )


@NPU
def test_lost_state_is_named_in_bfloat16(shared_path):
    use_mesh()
    right = whole(runs.resumed(shared_path / "right", dtype="bfloat16"))
    lost = whole(runs.resumed(shared_path / "lost", runs.losing_the_state, dtype="bfloat16"))
    assert place(vl.compare(right, lost))[0] == "update"


@TWO
@pytest.mark.parametrize("has_reducer", [False, True])
def test_a_scaler_changes_nothing_until_it_skips_a_step(has_reducer, shared_path):
    use_mesh()

    def run(name, factors):
        optimizer, scale = adamw(model := Model()), scaler(use_dynamic_loss_scaling=False)
        reducer = mpu.GradientReducer(model) if has_reducer else None
        with vl.record(shared_path / name):
            for step, factor in enumerate(factors):
                loss = runs.loss_of(model, runs.batch(step)[own_rows()[0]])
                scale.scale(loss * factor).backward()
                if reducer:
                    reducer.step(optimizer, scaler=scale)
                else:
                    scale.step(optimizer)
                    scale.update()
                optimizer.clear_grad()
        return whole(shared_path / name)

    assert_agree(ONE / "plain", run("right", [1, 1]))
    result = vl.compare(ONE / "plain", run("overflow", [1, np.inf, 1]))
    assert (place(result)[0], result.first.step) == ("update", 2) and "B skipped" in str(result)
