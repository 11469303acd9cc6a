"""PaddleNLP's own pipeline and `sep_parallel_degree` Llama, against its plain one on one rank."""

import numpy as np
import paddle
import pytest
import tiny_families
import tiny_models as tiny
from paddle.distributed import fleet
from paddlenlp import transformers
from paddlenlp.trainer import Trainer, TrainingArguments
from paddlenlp.transformers import LlamaForCausalLMPipe

import vendor_layers as vl
from vendor_layers import mpu

pytestmark = pytest.mark.ranks(2, initialize=False, retrofit=True)
STEPS, RATE, CLIP = 2, 0.5, 0.7


def optimizer_of(model):
    clip = paddle.nn.ClipGradByGlobalNorm(CLIP)
    return paddle.optimizer.SGD(RATE, model.parameters(), grad_clip=clip)


def weights(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def trained_alone(**options):
    """The weights before and after, and the losses."""
    mpu.destroy_model_parallel()
    model = tiny.build("Llama", **options)
    optimizer, before, losses = optimizer_of(model), weights(model), []
    for _ in range(STEPS):
        losses.append(tiny.step(model, **tiny.batch(4))[0])
        optimizer.step()
        optimizer.clear_grad()
    return before, weights(model), losses


def assert_weights(model, wanted):
    found = weights(model)
    assert found
    for name, values in found.items():
        np.testing.assert_allclose(values, wanted[name], rtol=0, atol=1e-5, err_msg=name)


def staged(start, **options):
    model = LlamaForCausalLMPipe(tiny.configure("Llama", pipeline_parallel_degree=2, **options))
    for name, tensor in model.state_dict().items():
        tensor.set_value(start[name])
    return model


def start_fleet(axis, **batches):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": 1,
        "pp_degree" if axis == "pipeline" else "sep_degree": 2,
    }
    strategy.pipeline_configs = {"accumulate_steps": 2, "micro_batch_size": 2} | batches
    fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")


@pytest.mark.parametrize("axis", ["pipeline", "sep", "context"])
def test_trainer(axis, shared_path):
    start, wanted, losses = trained_alone()
    arguments = TrainingArguments(
        str(shared_path),
        device="cpu",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=STEPS,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **{f"{axis}_parallel_degree": 2},
    )
    if not mpu.model_parallel_is_initialized():  # the arguments start only a process's first fleet
        start_fleet(axis)
    rows = [{name: column[n] for name, column in tiny.batch(4).items()} for n in range(4)]
    degree = {f"{axis}_parallel_degree": 2}
    model = staged(start) if axis == "pipeline" else tiny.build("Llama", **degree)
    before, constant = tiny.calls(), paddle.optimizer.lr.LambdaDecay(RATE, lambda _: 1)
    optimizers = optimizer_of(model), constant
    outcome = Trainer(model, args=arguments, train_dataset=rows, optimizers=optimizers).train()
    assert outcome.training_loss == pytest.approx(np.mean(losses), rel=1e-5)
    assert_weights(model, wanted)
    kernel = "attention_block" if axis == "context" else "attention"
    assert tiny.calls_since(before)[kernel] >= 2 * STEPS
    assert not vl.explain().to_dict()["fallbacks"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("family", ["Gemma", "QWen", "GPT", "ChatGLMv2"])
def test_pipelines_that_take_only_a_mask_and_positions(family, is_packed, shared_path):
    mpu.destroy_model_parallel()
    batch = tiny_families.batch(family)
    options = {"num_hidden_layers": 2, "max_sequence_length": 4, "recompute": family == "Gemma"}
    batch["position_ids"] = paddle.to_tensor([[0, 1, 2, 0, 1, 5, 6, 7]] * 3)
    if is_packed:
        batch["attn_mask_startend_row_indices"] = paddle.to_tensor([[[3] * 3 + [8] * 5]] * 3)
    plain = tiny_families.build(family, **options)
    wanted, start = plain(**batch)[0].item(), weights(plain)
    arguments = TrainingArguments(
        str(shared_path),
        device="cpu",
        per_device_train_batch_size=3,
        max_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        pipeline_parallel_degree=2,
        recompute=options["recompute"],
    )
    start_fleet("pipeline", accumulate_steps=1, micro_batch_size=3)
    config = tiny_families.configure(family, pipeline_parallel_degree=2, **options)
    model = getattr(transformers, f"{family}ForCausalLMPipe")(config)
    for name, tensor in model.state_dict().items():
        tensor.set_value(start[name if name in start else f"{plain.base_model_prefix}.{name}"])
    rows = [{name: column.numpy()[n] for name, column in batch.items()} for n in range(3)]
    outcome = Trainer(model, args=arguments, train_dataset=rows).train()
    assert outcome.training_loss == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"tie_word_embeddings": True}], ids=["plain", "tied"])
def test_train_batch(options):
    start, wanted, losses = trained_alone(**options)
    start_fleet("pipeline")
    model, before = staged(start, recompute=True, **options), tiny.calls()
    schedule, optimizer = fleet.distributed_model(model), optimizer_of(model)
    optimizer, data = (
        fleet.distributed_optimizer(optimizer),
        [*tiny.tensors(tiny.batch(4)).values()],
    )
    found = [schedule.train_batch(data, optimizer).item() for _ in range(STEPS)]
    assert found == pytest.approx(losses, rel=1e-5)
    assert_weights(model, wanted)
    assert tiny.calls_since(before)["attention"] >= 2 * STEPS
