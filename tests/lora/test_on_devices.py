"""Plans, adapters and quantised weights on emulated accelerators."""

import paddle
import plain_models as plain
import pytest
import ranks
from adapted_models import adapted, factors, rounded
from paddle import nn
from support import close, draw, tensor, variables

import vendor_layers as vl
from vendor_layers import checkpoint, lora, mpu

WIDTH, VOCABULARY = 512, 10
PLAN = {"0": "sequence_embedding", "1": "sequence_colwise", "2": "sequence_rowwise"}


def build():
    paddle.seed(0)
    layers = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(*layers)


def expected_output(model, kind, ids):
    table, first, second = (layer.weight.numpy() for layer in model)
    if kind:
        table, first, second = (
            rounded(table, kind),
            rounded(first.T, kind).T,
            rounded(second.T, kind).T,
        )
    return mpu.scatter_to_sequence_parallel_region(tensor(table[ids] @ first @ second)).numpy()


@pytest.mark.ranks(2, emulate="npu")
@variables(FLAGS_NPU_MC2="1", VENDOR_LAYERS_STRICT="1")
@pytest.mark.parametrize("kind", [None, "bfloat16", "int8", "nf4"])
def test_mc2_still_runs_and_nothing_falls_back(kind, shared_path):
    model, ids = build(), (draw(8, 2) * 50).astype("int64") % VOCABULARY
    expected = expected_output(model, kind, ids)
    vl.parallelize(model, PLAN)
    lora.attach(vl.quantize(model, kind) if kind else model, ["0", "1", "2"])
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    reducer = mpu.GradientReducer(model)
    before = plain.calls("all_gather_matmul"), plain.calls("matmul_reduce_scatter")
    with paddle.amp.auto_cast(dtype="bfloat16"):
        out = model(paddle.to_tensor(ids))
    out.astype("float32").square().sum().backward()
    reducer.step(optimizer, max_norm=1.0)
    close(out.astype("float32"), expected, 3e-2)
    assert (plain.calls("all_gather_matmul"), plain.calls("matmul_reduce_scatter")) == tuple(
        count + 2 for count in before
    )
    assert all(p.numpy().any() for p in factors(model).values())
    checkpoint.save(shared_path, model, optimizer)
    checkpoint.load(shared_path, model, optimizer)


@ranks.ON_EXACT_XPU
@pytest.mark.parametrize("kind", [None, "nf4"])
def test_a_vendors_classes_are_planned_adapted_and_passed_by_for_codes(kind):
    model, ids = build(), (draw(8, 2) * 50).astype("int64") % VOCABULARY
    expected, before = expected_output(model, kind, ids), vl.explain().to_dict()["fallbacks"]
    vl.parallelize(model, PLAN)
    assert type(model[1]) is vl.ColumnSequenceParallelLinear
    close((vl.quantize(model, kind) if kind else model)(paddle.to_tensor(ids)), expected)
    assert (vl.explain().to_dict()["fallbacks"] == before) == (kind is None)
    out = adapted(model, ["1", "2"])(paddle.to_tensor(ids)).numpy()
    assert abs(out - expected).max() > 0.01
    close(lora.merge(model)(paddle.to_tensor(ids)), out)
