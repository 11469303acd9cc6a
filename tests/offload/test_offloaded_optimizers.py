"""The optimizer's state on the host, and master weights as remainders."""

import copy
import functools
import gc

import numpy as np
import paddle
import pytest
from offload_support import (
    ON_NPU,
    ON_XPU,
    assert_same,
    device_bytes,
    fallback_subjects,
    peak,
    reported,
)
from paddle import nn
from paddle import optimizer as optim
from paddle.amp.auto_cast import amp_global_state

import vendor_layers as vl
from vendor_layers import checkpoint, mpu, offload
from vendor_layers.errors import UnsupportedError, UsageError
from vendor_layers.offload.remainders import Remainder
from vendor_layers.offload.transfers import Transfer
from vendor_layers.offload.updates import in_buckets
from vendor_layers.testing import emulator

WAYS = {
    "host": [functools.partial(offload.optimizer_state, buckets=4)],
    "remainders": [offload.master_remainders],
    "both": [offload.master_remainders, functools.partial(offload.optimizer_state, buckets=4)],
}
mainly_both = pytest.mark.parametrize(
    "way",
    ["both", *(pytest.param(w, marks=pytest.mark.exhaustive) for w in ("host", "remainders"))],
)


class Run:
    """Linear layers whose parameters have the same names in every run."""

    def __init__(self, way=None, make=None, dtype="bfloat16", widths=(5, 7, 3, 6, 1), seed=0):
        self.names = paddle.base.unique_name.UniqueNameGenerator()
        paddle.seed(seed)
        with paddle.utils.unique_name.guard(self.names):
            self.model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
        self.model.to(dtype=dtype)
        make = make or (lambda p: optim.AdamW(0.01, parameters=p, multi_precision=True))
        self.optimizer, self.dtype, self.width = make(self.model.parameters()), dtype, widths[0]
        self.set_up(way)

    def set_up(self, way):
        for function in WAYS.get(way, ()):
            function(self.optimizer)

    def loss(self, step):
        x = np.random.default_rng(step).standard_normal([128, self.width], "float32")
        y = self.model(paddle.to_tensor(x).astype(self.dtype)).astype("float32")
        return (y * y).mean()

    def train(self, *steps):
        for step in steps:
            self.loss(step).backward()
            with paddle.utils.unique_name.guard(self.names):
                self.optimizer.step()
            self.optimizer.clear_grad()
        return self

    def result(self):
        state = dict(self.optimizer.state_dict())
        state |= state.pop("master_weights", {})
        state.pop("LR_Scheduler", None)
        return {name: x.numpy() for name, x in (state | self.model.state_dict()).items()}

    def assert_offloaded(self, way):
        slots = [x for by_name in self.optimizer._accumulators.values() for x in by_name.values()]
        if way != "remainders":
            assert all(x.place.is_cpu_place() for x in slots if x.size > 1)
            assert reported("optimizer_state") > 0
        if way != "host":
            assert reported("master_remainders") > 0


def groups(parameters):
    first = {"params": parameters[:3], "weight_decay": 0.5, "learning_rate": 0.3, "beta1": 0.7}
    return [first, {"params": parameters[3:], "grad_clip": nn.ClipGradByValue(0.05)}]


def made(kind, rate=0.01, arrange=list, **options):
    def make(parameters):
        return kind(rate() if callable(rate) else rate, parameters=arrange(parameters), **options)

    return make


MASTERS = {"multi_precision": True}
SIXTEEN_BITS = {
    "adamw": made(optim.AdamW, grad_clip=nn.ClipGradByGlobalNorm(0.1), **MASTERS),
    "groups": made(optim.AdamW, lambda: optim.lr.StepDecay(0.01, 1), groups, **MASTERS),
    "adam": made(optim.Adam, weight_decay=0.1, amsgrad=True, **MASTERS),
}
OTHERS = ["Momentum", "Adamax", "Adagrad", "Adadelta", "RMSProp", "Lamb", "NAdam", "RAdam", "Rprop"]


@ON_NPU
@pytest.mark.parametrize(
    ("way", "kind"), [*zip(WAYS, SIXTEEN_BITS, strict=True), ("both", "groups")]
)
def test_bfloat16_training_is_the_same(way, kind):
    run = Run(way, SIXTEEN_BITS[kind]).train(0, 1, 2)
    run.assert_offloaded(way)
    assert_same(run.result(), Run(None, SIXTEEN_BITS[kind]).train(0, 1, 2).result())


@ON_XPU
@mainly_both
def test_on_the_xpu(way):
    wanted, known = Run().train(0, 1, 2).result(), fallback_subjects()
    run = Run(way).train(0, 1, 2)
    run.assert_offloaded(way)
    assert_same(run.result(), wanted)
    assert fallback_subjects() == known


@ON_NPU
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [*OTHERS, "ASGD"])
def test_paddles_other_optimizers(kind):
    make = made(getattr(optim, kind))
    run = Run("host", make, "float32").train(0, 1)
    run.assert_offloaded("host")
    assert_same(run.result(), Run(None, make, "float32").train(0, 1).result())


@ON_NPU
@mainly_both
def test_float32_gradients_regularize_the_master_weight(way):
    def result(way):
        run = Run(None, made(optim.Adam, weight_decay=0.3))
        paddle.amp.decorate(run.model, run.optimizer, "O2", "bfloat16", master_grad=True)
        run.set_up(way)
        return run.train(0, 1, 2).result()

    assert_same(result(way), result(None))


@ON_NPU
@mainly_both
def test_a_late_set_up_frozen_parameters_and_reading_between_steps(way):
    def result(way):
        run = Run()
        run.model[1].weight.stop_gradient = True
        run.train(0).set_up(way)
        seen = [run.train(1).result()]
        run.model[1].weight.stop_gradient, run.model[0].bias.stop_gradient = False, True
        return [*seen, run.train(2).result(), run.train(3).result()]

    assert_same(result(way), result(None))


@ON_NPU
@pytest.mark.parametrize("call", ["step", "minimize", "reducer"])
def test_a_scaler_skips_a_step(call):
    def result(way):
        run = Run(way, dtype="float16")
        reducer = mpu.GradientReducer(run.model) if call == "reducer" else None
        amp_global_state().amp_dtype = "float16"
        scaler = paddle.amp.GradScaler(True, 64, decr_every_n_nan_or_inf=9)
        for step, factor in enumerate([1e9, 1, 1e9, 1]):
            (loss := scaler.scale(run.loss(step) * factor)).backward()
            with paddle.utils.unique_name.guard(run.names):
                if reducer:
                    reducer.step(run.optimizer, max_norm=0.1, scaler=scaler)
                elif call == "step":
                    scaler.step(run.optimizer)
                    scaler.update()
                else:
                    scaler.minimize(run.optimizer, loss)
            run.optimizer.clear_grad()
        power = next(iter(run.optimizer._accumulators["beta1_pow_acc"].values()))
        assert power.item() == pytest.approx(0.9**3)  # after two updates
        return run.result()

    assert_same(result("host"), result(None))


@ON_NPU
@mainly_both
@pytest.mark.parametrize(("steps_before", "as_arrays"), [((), True), ((7,), False)])
def test_a_state_dict_resumes_even_if_it_is_loaded_before_the_weights(
    way, steps_before, as_arrays, tmp_path
):
    first, path = Run(way).train(0, 1), str(tmp_path / "state")
    paddle.save(first.optimizer.state_dict(), path)
    second = Run(way, seed=1).train(*steps_before)
    before = device_bytes()
    second.optimizer.set_state_dict(paddle.load(path, return_numpy=as_arrays))
    assert way == "remainders" or device_bytes() <= before + 2048  # the counters may move
    second.model.set_state_dict(first.model.state_dict())
    wanted = Run().train(0, 1, 2, 3).result()
    assert_same(second.train(2, 3).result(), wanted)
    second.assert_offloaded(way)
    plain = Run(seed=1)
    plain.model.set_state_dict(first.model.state_dict())
    plain.optimizer.set_state_dict(paddle.load(path))
    assert_same(plain.train(2, 3).result(), wanted)


@ON_NPU
@mainly_both
def test_a_checkpoint_is_the_same_and_loads_either_way(way, tmp_path):
    def tensor_files(name):
        return {p.name: p.read_bytes() for p in (tmp_path / name).rglob("*.safetensors")}

    for name, run in ("plain", Run().train(0, 1)), ("ours", Run(way).train(0, 1)):
        checkpoint.save(tmp_path / name, run.model, run.optimizer)
    assert len(tensor_files("ours")) == 2 and tensor_files("ours") == tensor_files("plain")
    wanted = Run().train(0, 1, 2).result()
    assert_same(run.train(2).result(), wanted)
    for later in (Run(way, seed=1), run):
        with paddle.utils.unique_name.guard(later.names):
            checkpoint.load(tmp_path / "plain", later.model, later.optimizer)
        assert_same(later.train(2).result(), wanted)


@ON_NPU
@mainly_both
def test_weights_that_are_loaded_alone_replace_the_master_weights(way, tmp_path):
    checkpoint.save(tmp_path / "other", Run(seed=1).model)

    def result(way):
        run = Run(way).train(0, 1)
        checkpoint.load(tmp_path / "other", run.model)
        return run.train(2).result()

    assert_same(result(way), result(None))


@ON_NPU
def test_weights_that_are_swapped_for_a_save_leave_no_trace_and_zeros_stay_finite():
    run, wanted = Run("remainders").train(0, 1), Run().train(0, 1, 2).result()
    kept = {name: x.clone() for name, x in run.model.state_dict().items()}
    run.model.set_state_dict({name: paddle.zeros_like(x) for name, x in kept.items()})
    for master in run.optimizer.state_dict()["master_weights"].values():
        assert np.abs(master.numpy()).max() < 1e-38
    run.model.set_state_dict(kept)
    assert_same(run.train(2).result(), wanted)


@ON_NPU
@mainly_both
def test_a_copy_of_an_optimizer_is_offloaded_too(way):
    run = Run(way, made(optim.AdamW, **MASTERS))
    run.model, run.optimizer = copy.deepcopy((run.model, run.optimizer))
    assert_same(
        [p.numpy() for p in run.train(0, 1).model.parameters()],
        [p.numpy() for p in Run().train(0, 1).model.parameters()],
    )


@ON_NPU
def test_a_failed_update_leaves_the_state_on_the_host():
    def ratio(parameter):
        if parameter.shape == [3, 6] and failures:
            raise failures.pop()
        return 1.0

    def result(way):
        run = Run(way, made(optim.AdamW, lr_ratio=ratio, **MASTERS)).train(0)
        failures.append(KeyError("the user's"))
        with pytest.raises(KeyError, match="the user's"):
            run.train(1)
        run.assert_offloaded(way) if way else None
        return run.train(2).result()

    failures = []
    assert_same(result("both"), result(None))


@ON_NPU
@ON_XPU
@pytest.mark.parametrize("rounding", ["nearest even", "down", "up"])
def test_every_low_half_comes_back_however_the_parameter_was_rounded(rounding):
    highs = np.array([0x0000, 0x3F80, 0x3F81, 0x3FFF, 0x7F7F, 0x8000, 0xBF80, 0xBF81], "uint32")
    drawn = np.random.default_rng(0).integers(0, 0x7F000000, 1001, "uint32")
    bits = np.concatenate(
        [(highs[:, None] << 16 | np.arange(65536, dtype="uint32")).ravel(), drawn]
    )
    added = {"nearest even": 0x7FFF + (bits >> 16 & 1), "down": 0, "up": 0xFFFF}[rounding]
    parameter = paddle.to_tensor(((bits + added) >> 16).astype("uint16"))
    known, remainder = fallback_subjects(), Remainder(len(bits), run=200_003)
    with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
        remainder.take(paddle.to_tensor(bits.view("float32")), parameter)
        assert_same(remainder.joined(parameter).numpy().view("uint32"), bits)
    assert fallback_subjects() == known


@ON_NPU
def test_what_is_not_finite_stays_so():
    master = paddle.to_tensor(np.array([0x7F800000, 0xFF800000, 0xFFC00001], "uint32").view("f4"))
    parameter = paddle.to_tensor(np.array([0x7F80, 0xFF80, 0x7FFF], "uint16"))
    (remainder := Remainder(3, 8)).take(master, parameter)
    np.testing.assert_array_equal(remainder.joined(parameter).numpy(), [np.inf, -np.inf, np.nan])


@ON_NPU
def test_the_peak_falls_by_four_fifths_of_what_is_moved_or_dropped():
    def measured(way):
        with peak() as found:
            run = Run(None, widths=[32] * 17)
            if way in ("remainders", "both"):
                offload.master_remainders(run.optimizer)
            if way in ("host", "both"):
                offload.optimizer_state(run.optimizer)
            weights = [p.numpy() for p in run.train(0, 1).model.parameters()]
        gc.collect()
        names = {"host": "optimizer_state", "remainders": "master_remainders"}
        return found[0], sum(reported(n) for w, n in names.items() if way in (w, "both")), weights

    whole, _, wanted = measured(None)
    values = 16 * 33 * 32
    for way, each in {"host": 12, "remainders": 15 / 8, "both": 12}.items():
        lower, moved, weights = measured(way)
        assert moved == each * values and whole - lower >= 0.8 * moved
        assert_same(weights, wanted)


@ON_NPU
def test_loading_never_has_the_state_on_the_device(tmp_path):
    run = Run("both", widths=[64] * 17).train(0)
    checkpoint.save(tmp_path / "saved", run.model, run.optimizer)
    later = Run("both", widths=[64] * 17)
    with peak() as found:
        checkpoint.load(tmp_path / "saved", later.model, later.optimizer)
    assert found[0] < 16 * 64 * 64 * 12 / 4


@ON_NPU
def test_a_bucket_arrives_during_the_update_before_it_and_the_host_waits_only_at_the_end(
    monkeypatch,
):
    def ratio(parameter):
        events.append(("update", emulator.host_waits()))
        return 1.0

    def to_device(sources):
        events.append(("fetch", emulator.host_waits()))
        return begin(sources)

    events, begin = [], Transfer.to_device
    run = Run("host", made(optim.AdamW, lr_ratio=ratio), "float32", [4] * 5).train(0)
    monkeypatch.setattr(Transfer, "to_device", to_device)
    events.clear()
    run.train(1)
    kinds, waits = zip(*events, strict=True)
    assert " ".join(kinds) == "fetch" + " fetch update update" * 3 + " update update"
    assert len(set(waits)) == 1


def test_buckets_keep_the_order_and_the_limit():
    draws = np.random.default_rng(0)
    for limit in draws.integers(1, 30, 50):
        parameters = [np.empty(size) for size in draws.integers(0, 20, draws.integers(0, 9))]
        buckets = in_buckets(parameters, limit)
        assert [id(p) for bucket in buckets for p in bucket] == list(map(id, parameters))
        assert all(len(b) == 1 or (len(b) > 0 and sum(p.size for p in b) <= limit) for b in buckets)


def test_the_cpu_has_nothing_to_move():
    run = Run("both", dtype="float32")
    offload.activations(run.model)
    assert_same(run.train(0).result(), Run(dtype="float32").train(0).result())
    assert str(vl.explain()).count("there is nothing to move on the CPU") == 3


@pytest.mark.parametrize("function", [offload.optimizer_state, offload.master_remainders])
def test_what_cannot_work_is_refused_at_set_up(function):
    parameters = nn.Linear(2, 2).parameters()
    adam = functools.partial(optim.Adam, parameters=parameters, multi_precision=True)
    (fused := adam()).use_fusion_storage()
    for optimizer, cause in [
        (optim.LBFGS(parameters=parameters), "outside the update"),
        (paddle.incubate.LookAhead(adam()), "outside the update"),
        (adam(use_multi_tensor=True), "use_multi_tensor"),
        (fused, "use_fusion_storage"),
    ]:
        with pytest.raises(UnsupportedError, match=cause):
            function(optimizer)
    for wrong in ([adam()], nn.Linear(2, 2), None):
        with pytest.raises(UsageError, match="takes one paddle"):
            function(wrong)


def test_wrong_arguments_are_refused():
    with pytest.raises(UsageError, match="buckets"):
        offload.optimizer_state(Run().optimizer, buckets=0)
    with pytest.raises(UsageError, match="keeps no master weights"):
        Run("remainders", made(optim.AdamW))
    with pytest.raises(UnsupportedError, match="is float16"):
        Run("remainders", dtype="float16")
