"""Each recipe on two ranks of each device, against one rank of PaddleNLP without vendor_layers."""

import contextlib
import pickle
import subprocess
import sys
from unittest import mock

import numpy as np
import paddle
import pytest
import ranks
import recipes
from paddle.distributed.parallel import parallel_helper
from recipes import RECIPES, STEPS
from support import variables

import vendor_layers as vl
from vendor_layers import mpu

ASCEND = {
    "FLAGS_npu_jit_compile": "0",
    "FLAGS_use_stride_kernel": "0",
    "FLAGS_NPU_MC2": "1",
    "VENDOR_LAYERS_NPU_CHIP": "a2",
}
# These models are too small for Ascend's fused matmuls, whose kernels also take only 16 bits.
TOO_SMALL = "all_gather_matmul,matmul_reduce_scatter,matmul_all_reduce"
CPU = pytest.mark.ranks(2, initialize=False, retrofit=True)
NPU = pytest.mark.ranks(2, initialize=False, retrofit=True, emulate="npu", env=ASCEND)
XPU = pytest.mark.ranks(2, initialize=False, retrofit=True, emulate="xpu", env=ranks.EXACT_ON_XPU)
# Of a loss, and of the norm of the whole update to a weight.
TOLERANCES = {"float32": (1e-4, 2e-3), "float16": (5e-3, 0.03), "bfloat16": (0.02, 0.15)}


def train_plainly(folder):
    done = subprocess.run(
        [sys.executable, recipes.__file__, folder], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


start = ranks.once(ranks.SHARED / "paddlenlp-recipes", train_plainly)
pytestmark = pytest.mark.needs(folder=start)


@contextlib.contextmanager
def starting_fleet():
    """`TrainingArguments` starts only the first fleet of a process."""
    mpu.destroy_model_parallel()
    is_started = parallel_helper._is_parallel_ctx_initialized

    def unless_the_arguments_ask():
        return is_started() and "training_args" not in sys._getframe(1).f_code.co_filename

    with mock.patch.object(
        parallel_helper, "_is_parallel_ctx_initialized", unless_the_arguments_ask
    ):
        yield


def cases():
    for option, group in RECIPES.items():
        for number, recipe in enumerate(group):
            yield pytest.param(option, recipe, id=f"{option}-{number}")


def assert_as_plain(recipe, device, losses, folder):
    wanted, before, after = pickle.loads((start() / "results.pickle").read_bytes())[
        str(recipe.task)
    ]
    of_loss, of_update = TOLERANCES["float32" if device == "cpu" else recipe.dtype]
    assert losses == pytest.approx({step: wanted[step] for step in losses}, rel=of_loss)
    paddle.distributed.barrier()
    found = recipes.saved_weights(folder / "final")
    assert found.keys() == after.keys()
    for name, values in after.items():
        # A weight is saved in the recipe's dtype, so it is rounded once more.
        rounding = paddle.finfo(recipe.dtype if device != "cpu" else "float32").eps / 2
        allowed = of_update * np.linalg.norm(values - before[name]) + rounding * np.linalg.norm(
            values
        )
        assert np.linalg.norm(found[name] - values) <= allowed, name


# Every run has each option's first recipe on the CPU and the NPU, and the others on the CPU.
@pytest.mark.exhaustive(where=r"^ranks2-npu-.*-[1-9]$")
@pytest.mark.exhaustive(where=r"^ranks2-xpu-(?!(bfloat16|LoRA|Pipeline|`flash_mask`).*-0$)")
@CPU
@NPU
@XPU
@pytest.mark.parametrize(("option", "recipe"), [*cases()])
def test_a_recipe_trains_as_one_plain_rank(option, recipe, shared_path, monkeypatch):
    monkeypatch.setattr("vendor_layers.sharding.wrappers.SEGMENT_SIZE", 50)  # for tiny models
    device = vl.get_env_device()

    allowed = f"{TOO_SMALL},attention,packed_attention" if recipe.dtype == "float32" else TOO_SMALL

    if device == "xpu":  # DPO's loss, on one number for each row
        allowed = "logsigmoid,logsigmoid_grad"

    @variables(
        VENDOR_LAYERS_STRICT="1",
        VENDOR_LAYERS_ALLOW_FALLBACKS=recipe.dtype if device == "cpu" else allowed,
    )
    def train(name, resume=None):
        return recipes.train(recipe, start(), shared_path / name, device, resume, starting_fleet)

    losses = train("whole")
    assert len(losses) == STEPS
    assert_as_plain(recipe, device, losses, shared_path / "whole")
    if recipe.resumes:
        resumed = train("resumed", shared_path / "whole" / f"checkpoint-{STEPS // 2}")
        assert resumed == pytest.approx({step: losses[step] for step in (3, 4)}, rel=1e-6)
        assert_as_plain(recipe, device, resumed, shared_path / "resumed")


def test_the_manual_shows_these_results():
    page = (ranks.TESTS.parent / "docs" / "reference" / "paddlenlp.md").read_text()
    table = page.partition("| Option | CPU | NPU | XPU |\n")[2].partition("\n\n")[0]
    assert table.splitlines()[1:] == [f"| {option} | right | right | right |" for option in RECIPES]
