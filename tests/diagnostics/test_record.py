"""`record` and `compare` in one process, mostly on plain Paddle layers."""

import gc
import threading
import warnings
import weakref

import numpy as np
import paddle
import pytest
import recorded_runs as runs
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from recorded_runs import Model, adamw, assert_agree, left_out, place, recorded, train
from tiny_llama import llama

import vendor_layers as vl
from vendor_layers.diagnostics.alignment import fingerprints, folder, recorder
from vendor_layers.errors import UsageError


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("right"))


def changing(layer, change):
    layer.register_forward_post_hook(lambda layer, inputs, output: change(output))


def test_the_batch_may_come_in_any_order_and_in_micro_batches(right, tmp_path):
    result = assert_agree(right, recorded(tmp_path, parts=([3, 0], [2, 1])))
    assert not left_out(result) and all(x.has_positions for x in result.measurements)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_recomputed_layer_counts_once(right, tmp_path, use_reentrant):
    model = Model()
    model.through = lambda block, x: recompute(block, x, use_reentrant=use_reentrant)
    assert not left_out(assert_agree(right, recorded(tmp_path, model)))
    counts = [
        folder.read(x).steps[0].of("output")["blocks.0.up"][0].count for x in (right, tmp_path)
    ]
    assert counts == [runs.BATCH * runs.LENGTH * 48] * 2


def test_recording_changes_no_result_and_no_random_state(tmp_path):
    def run():
        paddle.seed(5)
        np.random.seed(5)
        train(model := Model(dropout=0.2))
        return [*(p.numpy() for p in model.parameters()), paddle.rand([4]), np.random.rand(4)]

    plain = run()
    with vl.record(tmp_path):
        watched = run()
    for one, other in zip(plain, watched, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("fault", runs.FAULTS)
def test_a_fault_of_a_recipe_is_named(right, tmp_path, fault):
    result = vl.compare(right, recorded(tmp_path, fault()))
    assert place(result) == runs.FAULTS[fault] and result.first.step == 1
    assert f"first in step 1, at {result.first.layer}." in str(result).splitlines()[0]


def test_faults_of_resuming_are_named(tmp_path):
    with vl.record(tmp_path / "whole", steps=2, skip=2):
        train(Model(), steps=range(5))
    assert_agree(tmp_path / "whole", runs.resumed(tmp_path / "right"))
    lost = vl.compare(tmp_path / "whole", runs.resumed(tmp_path / "lost", runs.losing_the_state))
    assert place(lost) == ("update", "head") and lost.first.step == 3
    assert "Look at the optimizer" in str(lost)
    spoilt = runs.resumed(tmp_path / "nan", runs.with_nan_in_the_state)
    for other in (tmp_path / "whole", spoilt):  # a NaN is a difference even if both have it
        result = vl.compare(other, spoilt)
        assert place(result) == ("update", "blocks.0.up") and "are NaN" in str(result)


def swapped(x, axis, i, j):
    order = list(range(x.shape[axis]))
    order[i], order[j] = j, i
    return paddle.index_select(x, paddle.to_tensor(order), axis)


def in_one_token(x):
    factors = np.ones([*x.shape[:-1], 1], "float32")
    factors[1, 7] = 1.02
    return x * paddle.to_tensor(factors)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: -x,
        lambda x: swapped(x, 0, 0, 1),
        lambda x: swapped(x, 1, 3, 4),
        lambda x: swapped(x, 2, 5, 6),
        in_one_token,
    ],
    ids=["sign", "samples", "tokens", "features", "one token"],
)
def test_what_a_norm_would_miss_is_found(right, tmp_path, change):
    changing((model := Model()).blocks[1].up, change)
    assert place(vl.compare(right, recorded(tmp_path, model))) == ("output", "blocks.1.up")


def test_the_size_is_that_of_the_true_difference():
    draw = np.random.default_rng(0).normal
    whole = fingerprints.Region((fingerprints.Span.whole(300), fingerprints.Span.whole(500)))
    for size in (1e-4, 1e-2, 0.3):
        x, noise = draw(size=(2, 300, 500))
        for of in (
            lambda v: fingerprints.of_parameter(v, "float64", whole),
            lambda v: fingerprints.of_activation(v, "float64", whole.spans[1]),
        ):
            assert 0.5 < fingerprints.distance(of(x), of(x + size * noise)) / size < 2


def test_a_wrong_gradient_is_named_although_clipping_scales_all_the_others(right, tmp_path):
    (model := Model()).blocks[0].up.weight.register_hook(lambda gradient: gradient * 3)
    result = vl.compare(right, recorded(tmp_path, model))
    assert place(result) == ("gradient", "blocks.0.up")
    assert result.first.parameter == "blocks.0.up.weight"
    assert sum(x.verdict == "differs" for x in result.measurements if x.step == 1) > 20


def test_a_factor_that_all_gradients_share_is_reported_as_that(right, tmp_path):
    model = Model()
    result = vl.compare(right, recorded(tmp_path, model, adamw(model, clip=0.2)))
    assert place(result)[0] == "gradient" and "Every gradient in B is 2 times" in str(result)


def test_a_parameter_that_only_one_run_trains_is_a_difference(right, tmp_path):
    (model := Model()).blocks[1].norm.weight.stop_gradient = True
    result = vl.compare(right, recorded(tmp_path, model))
    assert place(result) == ("gradient", "blocks.1.norm") and "B has none" in str(result)


def test_a_long_evaluation_excuses_no_missing_gradient(right, tmp_path, monkeypatch):
    monkeypatch.setitem(recorder.MOST_PASSES, "evaluation ", 0)
    (model := Model()).blocks[1].norm.weight.stop_gradient = True
    with vl.record(tmp_path):
        with paddle.no_grad():
            runs.loss_of(model, runs.batch(0))
        train(model)
    result = vl.compare(right, tmp_path)
    assert place(result) == ("gradient", "blocks.1.norm") and "evaluation passes" in str(result)


def test_a_step_without_any_gradient_is_a_difference(right, tmp_path):
    model = Model()
    with vl.record(tmp_path):
        runs.loss_of(model, runs.batch(0))
        paddle.optimizer.SGD(parameters=model.parameters()).step()
    assert place(vl.compare(right, tmp_path)) == ("gradient", "head")


def test_other_models_weights_and_data_are_reported_as_such(right, tmp_path):
    deeper = vl.compare(right, recorded(tmp_path, Model(blocks=3)))
    assert place(deeper)[0] == "models" and "Only B has blocks.2.norm.weight" in str(deeper)
    (wider := Model()).head = nn.Linear(runs.HIDDEN, 50)
    assert "[32, 48] in A and [32, 50] in B" in str(vl.compare(right, recorded(tmp_path, wider)))
    assert place(vl.compare(right, recorded(tmp_path, Model(seed=1)))) == ("weights", "embedding")
    for step, data in (
        (2, lambda step: runs.batch(step, seed=step)),
        (1, lambda step: runs.batch(step)[:2]),
        (
            1,
            lambda step: np.concatenate([runs.batch(step)[:, -2::-1], runs.batch(step)[:, -1:]], 1),
        ),
    ):
        result = vl.compare(right, recorded(tmp_path, data=data))
        assert (place(result)[0], result.first.step) == ("data", step)
        assert "different data" in str(result)


def test_dropout_agrees_under_one_seed_and_is_named_under_two(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        model = Model(dropout=0.3)
        paddle.seed(seed)
        recorded(tmp_path / name, model)
    assert_agree(tmp_path / "a", tmp_path / "b")
    result = vl.compare(tmp_path / "a", tmp_path / "c")
    assert place(result) == ("output", "blocks.0.dropout") and "Set the dropout" in str(result)


def test_evaluation_and_a_reference_model_are_kept_apart(right, tmp_path):
    def run(path, reference=None, evaluated=9):
        optimizer = adamw(model := Model())
        with vl.record(path):
            for step in range(2):
                with paddle.no_grad():
                    if reference:
                        runs.loss_of(reference, runs.batch(step))
                    runs.loss_of(model, runs.batch(evaluated))
                train(model, optimizer, [step])
        return path

    assert "head" in left_out(assert_agree(right, run(tmp_path / "evaluated")))
    assert "evaluate different data" in str(
        assert_agree(tmp_path / "evaluated", run(tmp_path / "other", None, 8))
    )
    a = run(tmp_path / "a", Model(seed=1))
    assert_agree(a, run(tmp_path / "b", Model(seed=1)), "evaluation output", "update")
    changing((wrong := Model(seed=1)).blocks[0].down, lambda x: x * 1.01)
    assert place(vl.compare(a, run(tmp_path / "c", wrong))) == ("output", "(model 2).blocks.0.down")


def test_padded_tokens_may_differ_if_no_gradient_does(tmp_path):
    def padded(step):
        rows = runs.batch(step)
        rows[:, -1] = -100
        return rows

    def run(name, token):
        factors = np.ones([runs.LENGTH, 1], "float32")
        factors[token] = 2 if name != "right" else 1
        changing((model := Model()).blocks[0].down, lambda x: x * paddle.to_tensor(factors))
        return recorded(tmp_path / name, model, data=padded)

    result = assert_agree(run("right", 0), run("padding", -1))
    assert "blocks.0.down" in left_out(result) and "padded tokens" in str(result)
    assert place(vl.compare(tmp_path / "right", run("fault", -2))) == ("output", "blocks.0.down")


def test_a_script_that_never_steps_is_compared_as_far_as_it_goes(right, tmp_path, monkeypatch):
    monkeypatch.setitem(recorder.MOST_PASSES, "evaluation ", 2)

    def infer(name, model, seed=0):
        with vl.record(tmp_path / name), paddle.no_grad():
            for step in range(4):
                runs.loss_of(model, runs.batch(step, seed))
        return tmp_path / name

    result = assert_agree(infer("a", Model()), infer("b", Model()), "evaluation output")
    assert "only its first 2 evaluation passes" in str(result)
    wrong = infer("c", runs.with_documents_that_see_each_other())
    assert place(vl.compare(tmp_path / "a", wrong)) == ("output", "blocks.1.attention")
    assert place(vl.compare(tmp_path / "a", infer("d", Model(), 1)))[0] == "data"
    assert place(vl.compare(tmp_path / "a", right))[0] == "nothing"
    for name, model in (("e", Model()), ("f", runs.with_a_pad_embedding_that_never_learns())):
        with vl.record(tmp_path / name):
            runs.loss_of(model, runs.batch(0)).backward()
    assert place(vl.compare(tmp_path / "e", tmp_path / "f")) == ("gradient", "embedding")


def test_records_of_nothing_do_not_agree(tmp_path):
    vl.record(tmp_path).close()
    result = vl.compare(tmp_path, tmp_path)
    assert place(result)[0] == "nothing" and "holds no step" in str(result)


def test_updates_by_hand_are_those_of_an_optimizer(tmp_path):
    model = Model()
    recorded(tmp_path / "sgd", model, paddle.optimizer.SGD(0.1, model.parameters()))
    model = Model()
    with vl.record(tmp_path / "hand"):
        for step in range(2):
            runs.loss_of(model, runs.batch(step)).backward()
            for parameter in model.parameters():
                parameter.set_value(parameter - 0.1 * parameter.grad)
            model.clear_gradients()
    assert "2 step(s)" in str(assert_agree(tmp_path / "sgd", tmp_path / "hand"))


def test_several_optimizers_groups_and_loose_parameters_make_one_step(tmp_path):
    for name in ("one", "two"):
        model, start = Model(), nn.initializer.Constant(1.5)
        scale = paddle.create_parameter([1], "float32", default_initializer=start)
        members = [*model.parameters(), scale]
        groups = [[members]] if name == "one" else [[members[:3], members[3:9]], [members[9:]]]
        optimizers = [
            paddle.optimizer.Momentum(0.1, parameters=[{"params": p} for p in own])
            for own in groups
        ]
        with vl.record(tmp_path / name):
            for step in range(2):
                (runs.loss_of(model, runs.batch(step)) * scale).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.clear_grad()
    result = assert_agree(tmp_path / "one", tmp_path / "two")
    assert sum(x.name == "(parameter 1)" and x.kind == "update" for x in result.measurements) == 2


def test_a_sparse_gradient_is_its_dense_one(tmp_path):
    for name in ("dense", "sparse"):
        paddle.seed(0)
        model = nn.Embedding(10, 4, sparse=name == "sparse")
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        with vl.record(tmp_path / name):
            model(paddle.to_tensor([1, 7, 1])).square().sum().backward()
            optimizer.step()
    assert not left_out(assert_agree(tmp_path / "dense", tmp_path / "sparse"))


def test_a_value_for_each_sample_may_come_in_any_order_but_not_go_to_another(tmp_path):
    class Score(nn.Linear):
        def forward(self, x):
            return super().forward(x).sum(-1)

    rows = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")
    for name, order in (("a", [0, 1, 2, 3]), ("b", [2, 0, 3, 1]), ("c", [0, 1, 2, 3])):
        paddle.seed(0)
        model = nn.Sequential(Score(3, 2), nn.Tanh())
        if name == "c":
            changing(model[1], lambda x: swapped(x, 0, 0, 1))
        with vl.record(tmp_path / name):
            model(paddle.to_tensor(rows[order])).sum().backward()
    assert_agree(tmp_path / "a", tmp_path / "b", "output", "gradient")
    assert place(vl.compare(tmp_path / "a", tmp_path / "c")) == ("output", "1")


def test_an_images_channels_have_positions(tmp_path):
    images = np.random.default_rng(0).normal(size=(4, 3, 6, 6)).astype("float32")
    for name, order in (("a", [0, 1, 2, 3]), ("b", [2, 0, 3, 1]), ("c", [0, 1, 2, 3])):
        paddle.seed(0)
        layers = nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.Flatten(), nn.Linear(64, 2)
        optimizer = adamw(model := nn.Sequential(*layers))
        if name == "c":
            changing(layers[0], lambda x: swapped(x, 1, 0, 1))
        with vl.record(tmp_path / name):
            model(paddle.to_tensor(images[order])).square().mean().backward()
            optimizer.step()
    assert_agree(tmp_path / "a", tmp_path / "b")
    assert place(vl.compare(tmp_path / "a", tmp_path / "c")) == ("output", "0")


def test_a_crash_keeps_what_came_before_and_never_agrees(right, tmp_path):
    def crash(name, model):
        def data(step):
            if step:
                changing(model.blocks[1], lambda x: 1 / 0)
            return runs.batch(step)

        with pytest.raises(ZeroDivisionError):
            recorded(tmp_path / name, model, data=data)
        return vl.compare(right, tmp_path / name)

    result = crash("a", Model())
    assert place(result)[0] == "incomplete"
    assert "after 1 step(s), the script raised ZeroDivisionError" in str(result)
    result = crash("b", runs.with_rotary_that_ignores_positions())
    assert place(result)[1] == "blocks.0.attention" and "B is incomplete" in str(result)


def test_a_failure_of_the_recorder_ends_the_record_and_not_the_run(right, tmp_path, monkeypatch):
    def fail(*arguments):
        raise MemoryError("no room")

    monkeypatch.setattr(fingerprints, "of_input", fail)
    with pytest.warns(UserWarning, match="is incomplete: recording failed with MemoryError"):
        recorded(tmp_path)
    assert place(vl.compare(right, tmp_path))[0] == "incomplete"


def test_it_ends_by_itself_keeps_nothing_alive_and_leaves_other_threads_alone(right, tmp_path):
    vl.record(tmp_path, steps=1)
    with pytest.raises(UsageError, match="being recorded already"):
        vl.record(tmp_path)
    other = threading.Thread(target=lambda: nn.Linear(2, 2)(paddle.ones([2])))
    other.start()
    other.join()
    train(model := Model())
    gone = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert gone() is None
    assert "A has 2 step(s) and B has 1." in str(assert_agree(right, tmp_path))


def small_llama():
    vl.mpu.destroy_model_parallel()
    vl.mpu.initialize_model_parallel(1)
    paddle.seed(0)
    return llama(48, 32, 48)


def test_our_layers_say_which_kernels_ran_and_the_fused_step_is_seen(tmp_path, monkeypatch):
    def run(name):
        model = small_llama()
        vl.lora.attach(model, rank=2, targets=["qkv_proj", "down_proj"])
        trained = [p for p in model.parameters() if not p.stop_gradient]
        clip = nn.ClipGradByGlobalNorm(0.01) if name == "plain" else None
        optimizer = paddle.optimizer.AdamW(1e-3, parameters=trained, grad_clip=clip)
        reducer = None if clip else vl.mpu.GradientReducer(model)
        with vl.record(tmp_path / name):
            for rows in map(paddle.to_tensor, map(runs.batch, range(3))):
                model(rows, rows).backward()
                reducer.step(optimizer, max_norm=0.01) if reducer else optimizer.step()
                optimizer.clear_grad()
        return tmp_path / name

    assert_agree(run("plain"), run("fused"))
    monkeypatch.setattr(vl.ops, "rotary_attention", lambda x, c, s, n, **_: x[:, :, : -2 * n] * 1)
    result = vl.compare(tmp_path / "plain", run("wrong"))
    assert place(result) == ("output", "model.layers.0.self_attn")
    assert all("SelfAttention on cpu" in ran for ran in result.first.ran)
    assert ["rotary_attention by" in ran for ran in result.first.ran] == [True, False]


def test_replay_and_to_static_run_as_they_do_unrecorded(tmp_path):
    def run():
        with warnings.catch_warnings():
            warnings.simplefilter("error", vl.errors.FallbackWarning)
            tokens = small_llama().generate([[1, 2, 3]], 4)
        for is_whole in (True, False):
            model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.0), nn.Linear(3, 2))
            paddle.jit.to_static(model, full_graph=is_whole, backend=None)
            tokens += model(paddle.ones([1, 3])).tolist()
        return tokens

    plain = run()
    with vl.record(tmp_path):
        assert run() == plain
    assert_agree(tmp_path, tmp_path, "output")


@pytest.mark.parametrize("arguments", [("", 1), (None, 1), ("x", 0), ("x", 1.5), ("x", 1, -1)])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(UsageError):
        vl.record(*arguments)
