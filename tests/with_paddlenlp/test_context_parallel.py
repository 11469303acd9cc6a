"""PaddleNLP's Llama under `context_parallel_degree`, against the same model on one rank."""

import numpy as np
import paddle
import pytest
import tiny_models as tiny
from paddle.distributed import fleet
from paddlenlp.transformers import LlamaForCausalLMPipe
from paddlenlp.transformers.context_parallel_utils import split_inputs_sequence_dim_load_balance

import vendor_layers as vl
from vendor_layers import mpu
from vendor_layers.errors import UnsupportedError, UsageError

TWO = pytest.mark.ranks(2, initialize=False, retrofit=True)
FOUR = pytest.mark.ranks(4, initialize=False, retrofit=True)
ENDS = "attn_mask_startend_row_indices"
POSITIONS = np.array([[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 0, 0, 0]])
HIDDEN = {
    "nothing": {},
    "padding": {"attention_mask": np.array([[1] * 8, [1, 1, 0, 1, 1, 1, 0, 0]])},
    "documents": {
        ENDS: np.array([[3] * 3 + [8] * 5, [5] * 5 + [6, 0, 0]], "int32"),
        "position_ids": POSITIONS,
    },
    "shared_prompt": {ENDS: np.array([[8, 8, 5, 5, 5, 8, 8, 8]] * 2, "int32")},
}


def start_fleet(**degrees):
    mpu.destroy_model_parallel()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sep_degree": 2} | degrees
    strategy.pipeline_configs = {"accumulate_steps": 1, "micro_batch_size": 2}
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


def own(inputs):
    return split_inputs_sequence_dim_load_balance(tiny.tensors(inputs))


@TWO
@pytest.mark.parametrize("options", [{}, {"recompute": True, "use_flash_attention": True}])
def test_masks_documents_and_positions_reach_the_ring(options):
    mpu.destroy_model_parallel()
    wanted = {name: tiny.step(tiny.build("Llama"), **given) for name, given in HIDDEN.items()}
    start_fleet()
    before, group = tiny.calls(), fleet.get_hybrid_communicate_group().get_sep_parallel_group()
    for name, given in HIDDEN.items():
        model = tiny.build("Llama", context_parallel_degree=2, **options)
        loss, found = tiny.step(model, **own(tiny.batch() | given))
        assert loss == pytest.approx(wanted[name][0], rel=1e-5), name
        for part in found:
            total = mpu.reduce_from_tensor_model_parallel_region(
                paddle.to_tensor(found[part]), group
            )
            found[part] = total.numpy()
        tiny.assert_arrays(model, found, wanted[name][1])
    assert tiny.calls_since(before)["attention_block_gradients"] >= 2 * len(HIDDEN)
    assert "the config has context_parallel_degree" in str(vl.explain())


@TWO
def test_what_it_cannot_do_is_refused():
    start_fleet()
    model, ids = tiny.build("Llama", context_parallel_degree=2), paddle.ones([1, 4], "int64")
    with pytest.raises(UsageError, match="multiple of 4"):
        model(ids[:, :3])
    with pytest.raises(UsageError, match="one number for each token"):
        model(ids, attention_mask=paddle.ones([1, 4, 4], "bool"))
    with pytest.raises(UnsupportedError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(UsageError, match="fleet's sep_degree is 2"):
        tiny.build("Llama", context_parallel_degree=4)(ids)


@FOUR
@pytest.mark.exhaustive
@pytest.mark.parametrize("axis", ["mp", "pp"])
def test_a_step_with_sequence_parallel_or_a_pipeline(axis):
    mpu.destroy_model_parallel()
    alone = tiny.build("Llama")
    start = {name: x.numpy() for name, x in alone.state_dict().items()}
    wanted, gradients = tiny.step(alone, **HIDDEN["documents"])
    start_fleet(**{f"{axis}_degree": 2})
    rank, batch = mpu.get_tensor_model_parallel_rank(), own(tiny.batch() | HIDDEN["documents"])
    config = tiny.configure("Llama", context_parallel_degree=2)
    if axis == "mp":
        config.tensor_parallel_degree, config.tensor_parallel_rank = 2, rank
        config.sequence_parallel = True
    config.pipeline_parallel_degree = 2 if axis == "pp" else 1
    model = LlamaForCausalLMPipe(config) if axis == "pp" else type(alone)(config)

    def shard(x, whole):
        return whole if list(whole.shape) == x.shape else np.split(whole, 2, x.split_axis)[rank]

    for name, x in model.state_dict().items():
        x.set_value(shard(x, start[name]))
    optimizer = paddle.optimizer.SGD(1.0, model.parameters())
    if axis == "pp":
        data = [(batch["input_ids"], batch[ENDS], batch["position_ids"]), batch["labels"]]
        loss = fleet.distributed_model(model).train_batch(
            data, fleet.distributed_optimizer(optimizer)
        )
    else:
        (loss := model(**batch)[0]).backward()
        optimizer.step()
    assert loss.item() == pytest.approx(wanted, rel=1e-5)
    for name, x in model.state_dict().items():
        stepped = shard(x, start[name] - gradients[name])
        np.testing.assert_allclose(x.numpy(), stepped, rtol=0, atol=1e-5, err_msg=name)
