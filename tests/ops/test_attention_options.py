"""Attention's dropout and log-sum-exp, and the norm as a layer."""

from dataclasses import replace

import numpy as np
import paddle
import plugins
import pytest
from support import close, draw, tensor, variables

import vendor_layers as vl
from vendor_layers import mpu, ops
from vendor_layers.errors import BackendError, FallbackWarning, UsageError
from vendor_layers.ops.attention import portable_blocks

QUERY, KEY, VALUE = draw(2, 5, 4, 8), draw(2, 7, 2, 8), draw(2, 7, 2, 8, seed=1)


def dense_scores():
    scores = np.einsum("bqhd,bkhd->bhqk", QUERY, KEY.repeat(2, 2)) / 8**0.5
    return np.where(np.tri(5, 7, 2, bool), scores, -np.inf)


def test_the_log_sum_exp_and_its_gradient():
    query, key, incoming = tensor(QUERY), tensor(KEY), draw(2, 4, 5)
    out, lse = ops.attention(query, key, tensor(VALUE), causal=True, return_lse=True)
    expected = np.logaddexp.reduce(dense_scores(), -1)
    weights = np.exp(dense_scores() - expected[..., None])
    close(lse, expected)
    close(out, np.einsum("bhqk,bkhd->bqhd", weights, VALUE.repeat(2, 2)))
    (lse * tensor(incoming, False)).sum().backward()
    dscores = weights * incoming[..., None] / 8**0.5
    close(query.grad, np.einsum("bhqk,bkhd->bqhd", dscores, KEY.repeat(2, 2)))
    close(key.grad, np.einsum("bhqk,bqhd->bkhd", dscores, QUERY).reshape(2, 7, 2, 2, 8).sum(3))
    assert vl.explain().to_dict()["operations"]["attention_block_gradients"]["calls"]


class FromTheManual(vl.Backend):
    """Written before there were blocks."""

    def implementation(self, operation):
        assert "block" not in operation
        return super().implementation(operation)

    def attention(self, query, key, value, causal, mask, scale):
        return ops.declarations()["attention"].portable(query, key, value, causal, mask, scale)


@pytest.mark.ranks(2, initialize=False)
def test_a_backend_without_blocks_keeps_its_kernel_over_a_group(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, old=f"{__name__}:FromTheManual"))
    with variables(VENDOR_LAYERS_BACKEND="old"):
        mpu.initialize_model_parallel(context_parallel_size=2)
        x, group = tensor(KEY[:, :, :1]), mpu.get_context_parallel_group()
        chosen = ops.attention(x, x, x, causal=True, group=group)
        report = vl.explain().to_dict()
        assert "no log-sum-exp" in report["methods"][0]["reason"] and not report["fallbacks"]
        with pytest.warns(FallbackWarning, match="has no attention_block"):
            close(ops.attention(x, x, x, causal=True, group=group, method="ring"), chosen.numpy())


class DropsOnlyInForward(vl.Backend):
    def attention_block(self, query, key, value, options):
        return portable_blocks.forward(query, key, value, replace(options, seed=1))


@pytest.mark.filterwarnings("ignore:.*falls back")
def test_no_other_kernel_guesses_the_mask_of_a_backends_dropout(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(plugins.register(tmp_path, half=f"{__name__}:DropsOnlyInForward"))
    with variables(VENDOR_LAYERS_BACKEND="half"), paddle.enable_grad():
        out = ops.attention(*map(tensor, (QUERY, KEY, VALUE)), dropout=0.5)
        with pytest.raises((BackendError, OSError), match="must take it too"):
            out.sum().backward()


def test_a_query_with_no_key_has_minus_infinity_and_spoils_no_gradient():
    mask, junk, query = np.ones((5, 7), bool), KEY.copy(), tensor(QUERY)
    mask[1], mask[:, 6], junk[:, 6] = False, False, np.nan
    heads = query, tensor(junk), tensor(VALUE)
    out, lse = ops.attention(*heads, mask=paddle.to_tensor(mask), return_lse=True)
    assert np.isneginf(lse.numpy()[:, :, 1]).all() and np.isfinite(lse.numpy()[:, :, 2:]).all()
    (out.sum() + lse[:, :, 2:].sum()).backward()
    assert np.isfinite(query.grad.numpy()).all()
    none = paddle.zeros([2, 0, 2, 8])
    assert np.isneginf(ops.attention(query, none, none, return_lse=True)[1].numpy()).all()


def test_dropout_drops_weights_and_backward_uses_the_same_ones():
    paddle.seed(0)
    value = tensor(np.broadcast_to(np.eye(7)[:, None], (2, 7, 2, 7)))  # so the weights come out
    out = ops.attention(tensor(QUERY), tensor(KEY), value, causal=True, dropout=0.25)
    found = out.numpy().swapaxes(1, 2)
    weights = np.exp(dense_scores() - np.logaddexp.reduce(dense_scores(), -1, keepdims=True))
    close(found, np.where(found > 0, weights / 0.75, 0))
    assert 0.15 < (found[weights > 0] == 0).mean() < 0.35
    out.sum().backward()
    close(value.grad[..., 0], found.sum(2).reshape(2, 2, 2, 7).sum(2).swapaxes(1, 2))
    with pytest.raises(UsageError, match="less than 1"):
        ops.attention(tensor(QUERY), tensor(KEY), value, dropout=1)


@pytest.mark.ranks(2)
def test_a_layer_norm_under_sequence_parallel():
    class Model(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm = ops.LayerNorm(6, sequence_parallel=True)

        def forward(self, x):
            x = self.norm(mpu.scatter_to_sequence_parallel_region(x))
            return mpu.gather_from_sequence_parallel_region(x, False)

    x = draw(5, 6)
    close(Model()(tensor(x)), (x - x.mean(1, keepdims=True)) / (x.var(1)[:, None] + 1e-5) ** 0.5)
    vl.testing.assert_matches_dense(Model, tensor(x))
    assert not ops.LayerNorm(6, weight_attr=False, bias_attr=False).parameters()
