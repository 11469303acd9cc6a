"""`vendor-layers memory`: its figures, its search and its refusals."""

import itertools
import json
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vendor_layers import cli, models
from vendor_layers.core.sharding_levels import LEVELS
from vendor_layers.errors import UsageError
from vendor_layers.finetuning.recipe import Execution, Recipe
from vendor_layers.footprint.attention import takes_a_ring
from vendor_layers.footprint.ranks import Estimate
from vendor_layers.footprint.run import Run
from vendor_layers.footprint.search import Search
from vendor_layers.models import hub, registry
from vendor_layers.ops.attention import shared

GIB = 2**30
LLAMA_2_7B = 6_738_415_616  # the published count, for the family's default sizes
SMALL = models.Config(1000, 96, 200, 5, 6, 2, num_experts=3, dense_layers=(1,))


@pytest.fixture
def memory(tmp_path, capsys):
    def run(options="", status=0, **config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
        assert cli.main(["memory", str(tmp_path), *options.split()]) == status
        out, errors = capsys.readouterr()
        return errors if status == 2 else json.loads(out) if "--json" in options else out

    return run


def totals(found):
    return [sum(rank[key] for rank in found["ranks"]) for key in ("weights", "gradients", "state")]


def test_published_counts_of_parameters(memory):
    assert totals(memory("--full --json")) == [n * LLAMA_2_7B for n in (4, 4, 8)]
    narrow = memory("--full --json --precision bfloat16 --pipeline-parallel 3")
    assert totals(narrow) == [n * LLAMA_2_7B for n in (2, 2, 12)]
    assert totals(memory("--full --json", model_type="mixtral"))[0] == 4 * 46_702_792_704
    # As peft prints it.
    assert totals(memory("--json --lora-targets q_proj,v_proj"))[1] == 4 * 4_194_304


@pytest.mark.parametrize(
    ("level", "copies"), [("os", [8, 8, 1]), ("os_g", [8, 1, 1]), ("p_g_os", [1, 1, 1])]
)
def test_each_level_keeps_one_copy_of_what_it_shards(memory, level, copies):
    found = memory(f"--full --json --ranks 8 --batch 8 --sharding {level}")
    expected = [count * size * LLAMA_2_7B for count, size in zip(copies, (4, 4, 8), strict=True)]
    assert totals(found) == pytest.approx(expected, rel=1e-3)


def test_a_registered_family_works(memory):
    with mock.patch.dict(registry._families):
        models.register_family("biased")(lambda stored: {"o_bias": True})
        found = memory("--full --json", model_type="biased")
    assert totals(found)[0] == 4 * (LLAMA_2_7B + 32 * 4096)


def test_the_listed_options_fit_and_are_finetunes(memory):
    asked = "--full --batch 8 --length 2048"
    found = memory(f"{asked} --ranks 8 --card-size 24GiB --json", status=1)
    assert not found["fits"] and len(found["fitting"]) > 3
    for mesh in found["fitting"]:
        cli._parse(["finetune", "model", "data", "--out", "out", *mesh["options"]])
        again = memory(f"{asked} {' '.join(mesh['options'])} --json")
        assert len(again["ranks"]) == 8 and again["mesh"] == mesh["mesh"]
        assert max(rank["peak"] for rank in again["ranks"]) == mesh["peak"] <= 24 * GIB


def test_what_is_given_is_not_searched(memory):
    found = memory("--ranks 4 --tensor-parallel 2 --recompute --card-size 1TiB --json")
    assert found["fits"] and len(found["fitting"]) == 3
    assert {(m["mesh"]["tensor_parallel"], m["mesh"]["recompute"]) for m in found["fitting"]} == {
        (2, True)
    }
    assert "No other mesh fits. The least is" in memory("--ranks 2 --card-size 1GiB", status=1)


def all_runs(ranks, recipe):
    divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
    for degrees in itertools.product(divisors, repeat=5):
        if degrees[0] * degrees[1] * degrees[2] * degrees[3] != ranks or degrees[4] > 3:
            continue
        for sharding, is_split, recompute in itertools.product(
            (None, *LEVELS), *[(False, True)] * 2
        ):
            most = max(recipe.batch // degrees[1], 1)
            others = {"sharding": sharding, "recompute": recompute, "accumulation": most}
            try:
                execution = Execution(ranks, *degrees, sequence_parallel=is_split, **others)
                yield Run(SMALL, recipe, execution)
            except UsageError:
                continue


def mesh_of(run):
    e = run.execution
    return e.tensor, e.data, e.pipeline_parallel, e.context_parallel, e.expert_parallel


@settings(max_examples=5)
@given(st.sampled_from([4, 6]), st.booleans(), st.sampled_from([8, 200]), st.floats(0, 1))
def test_the_search_finds_the_meshes_that_trying_everything_does(ranks, full, length, quantile):
    estimates = [Estimate(run) for run in all_runs(ranks, Recipe(full, length=length, batch=6))]
    for estimate in estimates[::7]:
        assert estimate.peak == max(rank.peak for rank in estimate.ranks())
    size = sorted(each.peak for each in estimates)[int(quantile * (len(estimates) - 1))]
    start = replace(estimates[0].run, execution=Execution(ranks))
    found = {mesh_of(each.run) for each in Search(start, (), size).fitting()}
    assert found == {mesh_of(each.run) for each in estimates if each.peak <= size}


@given(st.integers(2, 9), st.integers(1, 4), st.integers(1, 5), st.integers(9, 12_000))
def test_it_chooses_a_ring_when_attention_does(ranks, group, kv_heads, length):
    choice = shared.choose(ranks, group * kv_heads, kv_heads, length, False, False)
    assert takes_a_ring(ranks, group * kv_heads, kv_heads, length) == (choice.method == "ring")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--ranks 6 --tensor-parallel 4", "Change a degree"),
        ("--ranks 0", "--ranks must be a whole number"),
        ("--ranks 1000000", "at most 65,536"),
        ("--card-size 64", "not an amount of memory"),
        ("--length 4096", "only 2048 positions"),
        ("--expert-parallel 2", "has no experts"),
        ("--data-parallel 8", "Give --batch 8"),
        ("--context-parallel 4 --length 3", "no more than --length"),
        ("--full --quantize nf4", "Quantised weights are frozen"),
        ("--lora-targets q_proj,v_prj", "'v_prj' in --lora-targets matches no layer"),
        ("--lora-targets (q", "nor a regular expression"),
        ("--device mlu --precision bfloat16", "float32 or float16"),
    ],
)
def test_a_mistake_is_one_line(memory, options, message):
    errors = memory(options, status=2)
    assert message in errors and errors.count("\n") == 1


def test_it_downloads_only_the_config(tmp_path):
    library = mock.Mock(spec=["hf_hub_download"])
    library.hf_hub_download.return_value = str(tmp_path / "config.json")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with mock.patch.object(hub, "library", lambda name: library):
        assert cli.main(["memory", "owner/model"]) == 0
    library.hf_hub_download.assert_called_once_with("owner/model", "config.json")


def test_it_does_not_import_paddle(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_moe"}')
    code = (
        "import sys; from vendor_layers import cli; sys.modules['paddle'] = None; "
        "sys.exit(cli.main(['memory', sys.argv[1], '--ranks', '2', '--card-size', '1TiB']))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True, timeout=120)
