"""What `paddle_internals.pipeline` relies on in fleet."""

import inspect
import pkgutil

import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import LayerDesc, SharedLayerDesc

from vendor_layers.paddle_internals import optimizers, pipeline


def original(target):
    return inspect.unwrap(pkgutil.resolve_name(target))


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        (pipeline.BACKWARD, ["self", "input_tensor", "output_tensor", "output_tensor_grad"]),
        (pipeline.FORWARD, ["self", "input", "chunk_id"]),
        (pipeline.BUILD_CHUNK, ["self", "start", "end"]),
        (pipeline.CONSTRUCT, ["self", "layers", "num_stages", "topology", "loss_fn", "seg_method"]),
        (pipeline.RECOMPUTE, ["ctx", "function", "args"]),
        (pipeline.SHARE_LOSS[0], ["self", "return_micro_batch_loss"]),
        (optimizers.FLEET_CLIP, ["self", "clip", "hcg", "split_norm_comm"]),
    ],
)
def test_pipeline_functions_that_we_patch_take_these_arguments(target, parameters):
    assert list(inspect.signature(original(target)).parameters)[: len(parameters)] == parameters


def test_the_step_reads_the_optimizer_and_the_scaler_from_the_schedule():
    for target in pipeline.STEP:
        source = inspect.getsource(original(target))
        assert "if self.scaler:" in source and "self.optimizer.step()" in source


def test_each_entry_is_built_under_a_seed_of_its_place(monkeypatch):
    environment, seeds = paddle.distributed.ParallelEnv, []
    monkeypatch.setattr(environment, "__init__", pipeline.environment_wrapper(environment.__init__))
    monkeypatch.setattr(paddle, "seed", seeds.append)
    shared = SharedLayerDesc("tied", paddle.nn.Tanh)
    layers = [paddle.tanh, shared, LayerDesc(paddle.nn.Tanh), shared]
    construct, model = original(pipeline.CONSTRUCT), object.__new__(pipeline.PipelineLayer)
    construct(model, layers, topology=pipeline.one_stage_topology())
    assert pipeline.seed_of(model, shared, 0) == 1235 and {1234, 1235, 1236, 1237} <= set(seeds)
    assert pipeline.seed_of(model, layers[2], 7) == 7
    assert (pipeline.stage_count(model), pipeline.shared_weights(model)) == (1, [])


def test_a_loss_that_is_scaled_late_is_not_divided_in_the_forward_step():
    source = " ".join(inspect.getsource(pipeline.schedules.PipelineParallel).split())
    assert source.count("loss_tensor / self.accumulate_steps") == 1
    assert "self.accumulate_steps > 1 and not self._delay_scale_loss" in source
    assert "enumerate(self._layers._loss_fn)" in source
