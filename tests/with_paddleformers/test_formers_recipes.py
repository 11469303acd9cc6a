"""PaddleFormers' `Trainer` on two ranks of each device, against one rank of the plain library."""

import importlib
import re
from pathlib import Path

import formers_models as tiny
import formers_recipes as recipes
import paddle
import paddleformers
import pytest
from formers_recipes import DEVICES, RECIPES, Recipe
from formers_trainer import (
    assert_like_one_plain_rank,
    assert_updates,
    built,
    on_ranks,
    train,
)
from paddleformers.peft import LoRAModel
from safetensors.numpy import load_file
from support import variables

from vendor_layers.errors import UnsupportedError

PAGE = Path(__file__).parents[2] / "docs/reference/paddleformers.md"
PACKED_GEMMA = {"config": recipes.FLASHMASK, "family": "Gemma3", "data": "packed"}
ON_FOUR_RANKS = {
    "sequence_and_sharding": Recipe(recipes.SEQUENCE | recipes.STAGE_1, **PACKED_GEMMA),
    "sequence_and_overlap": Recipe(recipes.SEQUENCE | recipes.SPLIT, **PACKED_GEMMA),
    "tied_stages_and_split_param": Recipe(recipes.PIPELINE | recipes.SPLIT, **PACKED_GEMMA),
    "tensor_and_data_resumed": Recipe(recipes.TENSOR | recipes.FLEX, resumed={}),
}
ON_ONE_RANK = {
    "preferences": Recipe(recipes.BF16, family="Ernie4_5", data="preferences"),
    "resumed": Recipe(recipes.FP16 | recipes.FLEX, resumed={}),
}


def strictness(recipe):
    """Llama runs in strict mode. Other families and the fused loss have operators that fall back.

    It is too small for Ascend's fused matmuls, and Ascend's attention takes only 16 bits.
    """
    device = paddle.get_device().partition(":")[0]
    if recipe.family != "Llama" or recipe.config == recipes.FUSED_LOSS or device == "xpu":
        return {}
    allowed = "all_gather_matmul,matmul_reduce_scatter,matmul_all_reduce"
    if device == "cpu":
        allowed = "bfloat16,float16"
    elif not recipe.arguments.keys() & {"bf16", "fp16"}:
        allowed += ",attention,packed_attention"
    return {"VENDOR_LAYERS_STRICT": "1", "VENDOR_LAYERS_ALLOW_FALLBACKS": allowed}


def assert_saved_whole(recipe, trainer, folder):
    trainer.save_model(str(folder), merge_tensor_parallel=True, last_fc_to_hf=True)
    paddle.distributed.barrier()
    saved = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    assert len(saved) == 16
    assert_updates(recipe, saved, 1, 1e-3)
    form = trainer.args.load_checkpoint_format
    base = built(recipe, trainer.args)
    loaded = tiny.named(LoRAModel.from_pretrained(base, str(folder), load_checkpoint_format=form))
    assert_updates(recipe, {name: tiny.values(loaded[name]) for name in saved}, 2, 1e-3)


@on_ranks(2)
@pytest.mark.parametrize("label", RECIPES, ids=lambda x: re.sub(r"\W+", "_", x).strip("_"))
@pytest.mark.exhaustive(where="xpu")
@pytest.mark.exhaustive(where="npu-(?!bfloat16|LoRA_unf|Pipeline$|Packing_fl|Resume_flex$|Shard)")
def test_recipe(label, shared_path, monkeypatch):
    recipe = RECIPES[label]
    monkeypatch.setattr("vendor_layers.sharding.wrappers.SEGMENT_SIZE", 50)  # for tiny models
    with variables(**strictness(recipe)):
        trainer, logs = train(recipe, shared_path)
    assert_like_one_plain_rank(recipe, trainer, logs)
    if "saved whole" in label:
        assert_saved_whole(recipe, trainer, shared_path / "adapters")


@on_ranks(4, "CPU")
@pytest.mark.parametrize("label", ON_FOUR_RANKS)
@pytest.mark.exhaustive
def test_two_axes_at_once(label, shared_path):
    assert_like_one_plain_rank(ON_FOUR_RANKS[label], *train(ON_FOUR_RANKS[label], shared_path))


@on_ranks(1, "CPU")
@pytest.mark.parametrize("label", ON_ONE_RANK)
@pytest.mark.exhaustive
def test_one_rank(label, shared_path):
    assert_like_one_plain_rank(ON_ONE_RANK[label], *train(ON_ONE_RANK[label], shared_path))


@on_ranks(2, "CPU")
def test_a_split_of_the_sequence_that_nothing_joins_is_refused(shared_path):
    with pytest.raises(UnsupportedError, match=r"sep_parallel_size.*only to those on their own"):
        train(Recipe({"sep_parallel_size": 2}), shared_path)


def test_the_manual_shows_these_results():
    lines = [f"| Recipe | Family | {' | '.join(DEVICES)} |", "|---" * (2 + len(DEVICES)) + "|"]
    for label, recipe in RECIPES.items():
        lines.append(f"| {label} | {recipe.family} |" + " Right |" * len(DEVICES))
    table = "\n".join(lines)
    assert f"\n{table}\n\n" in PAGE.read_text(), table


def test_the_manual_lists_every_family():
    """Those that it says need `paddlefleet` cannot be imported, or have no model of their own."""
    lines = PAGE.read_text().partition("## Model families")[2].partition("\n## ")[0].splitlines()
    rows = [line.split("|")[1:3] for line in lines if line.startswith("| `")]
    listed = {name: cell.strip() for names, cell in rows for name in re.findall(r"`(\w+)`", names)}
    found = {}
    for path in Path(paddleformers.__file__).parent.glob("transformers/*/modeling.py"):
        for name in re.findall(r"^class (\w+)ForCausalLM\(", path.read_text(), re.MULTILINE):
            try:
                module = importlib.import_module(
                    f"paddleformers.transformers.{path.parent.name}.modeling"
                )
                needs_fleet = getattr(getattr(module, f"{name}ForCausalLM"), "is_fleet", False)
            except ImportError as error:
                assert "paddlefleet" in str(error)
                needs_fleet = True
            found[name] = "Yes" if needs_fleet else "No"
    del found["AutoModel"]
    assert listed == found
    assert {name for name in found if found[name] == "No"} == {*tiny.FAMILIES, "Ernie4_5_Moe"}
