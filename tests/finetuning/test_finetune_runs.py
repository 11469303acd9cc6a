"""Runs of `finetune`: stopped and resumed, over an earlier result, and on every axis."""

import itertools
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import meshes
import numpy as np
import pytest
import tuning
from axes import calls
from safetensors.numpy import load_file
from tuning import files_in, job_of, prose, trained

from vendor_layers import explain, mpu
from vendor_layers.checkpoint.live.coordinator import Coordinator
from vendor_layers.checkpoint.rescuing import guard
from vendor_layers.errors import UsageError, VendorLayersError
from vendor_layers.finetuning import losses, training
from vendor_layers.finetuning.job import Request

RECIPE = "--length 48 --batch 5 --learning-rate 0.01 --held-out 0.2"


@pytest.fixture(autouse=True)
def small_parameters_are_cut_too(monkeypatch):
    monkeypatch.setattr("vendor_layers.sharding.wrappers.SEGMENT_SIZE", 30)


def sources(folder, **changes):
    rows = [{"text": prose(2 + seed * 7 % 23, seed)} for seed in range(14)]
    return tuning.write_model(folder / "model", **changes), tuning.write_rows(
        folder / "rows.jsonl", rows
    )


@pytest.mark.parametrize("kind", ["--full", "--quantize nf4 --lora-dropout 0.2 --recompute"])
def test_a_failed_run_resumes_exactly_and_leaves_the_earlier_result(tmp_path, kind):
    given, out = sources(tmp_path, attention_dropout=0.1), tmp_path / "out"
    options = f"{RECIPE} {kind} --steps 5 --save-every 2 --evaluate-every 3"
    log = trained(*given, tmp_path / "straight", options)
    assert [entry["step"] for entry in log if "held_out_loss" in entry] == [0, 3, 5]
    assert log[-1]["held_out_loss"] < log[0]["held_out_loss"]
    assert len(ElementTree.parse(tmp_path / "straight/losses.svg").findall("{*}polyline")) == 2
    trained(*given, out, "--steps 1")
    (out / "notes.txt").write_text("Mine.")
    earlier, steps = files_in(out), itertools.count(1)
    with pytest.raises(ZeroDivisionError):
        trained(*given, out, options, lambda: 1 / (3 - next(steps)) > 1)
    assert earlier.items() < files_in(out).items()
    with pytest.raises(UsageError, match=r"unfinished run with --seed 0.*--restart"):
        trained(*given, out, f"{options} --seed 1")
    steps = itertools.count(3)
    assert trained(*given, out, options, lambda: next(steps) == 4) is None
    trained(*given, out, options, lambda: next(steps) > 5)
    assert files_in(out) == files_in(tmp_path / "straight") | {"notes.txt": b"Mine."}


def test_parts_of_two_results_are_never_side_by_side(tmp_path, monkeypatch):
    given, out, rename, seen = sources(tmp_path), tmp_path / "out", Path.rename, []
    trained(*given, out, "--steps 1")
    earlier, job = files_in(out), job_of(*given, out, "--steps 2")

    def rename_and_fail(path, target):
        rename(path, target)
        seen.append({k: v for k, v in files_in(out).items() if not k.startswith("unfinished")})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), job.output.opened():
        training.Training(job.prepare(restart=False)).run()
        monkeypatch.setattr(Path, "rename", rename_and_fail)
        job.publish()
    for _ in range(11):  # five entries go, the new result is marked, and five come
        with pytest.raises(KeyboardInterrupt), job.output.opened():
            pass
    with job.output.opened():
        assert job.prepare(restart=False) is None
    new = files_in(out)
    assert len(losses.read(out / "losses.jsonl")) == 3
    for state in seen:
        assert state in (earlier, new) or "finetune.json" not in state
        assert state.items() <= earlier.items() or state.items() <= new.items()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--lora-targets q_proj,v_porj", "'v_porj' in --lora-targets"),
        ("--full --learning-rate 1e30 --steps 4", "Lower --learning-rate"),
    ],
)
def test_a_run_that_is_refused_leaves_nothing(tmp_path, options, cause):
    with pytest.raises(VendorLayersError, match=cause):
        trained(*sources(tmp_path), tmp_path / "out", options)
    assert not (tmp_path / "out").exists()


def test_the_command_saves_on_a_signal_and_resumes_on_another_mesh(tmp_path):
    given, out, options = sources(tmp_path), tmp_path / "out", f"{RECIPE} --steps 60"
    command = [sys.executable, "-m", "vendor_layers", "finetune", *given, "--out", out]
    command += [*options.split(), "--ranks", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert "tokens/s" in next(line for line in process.stderr if line.startswith("Step"))
        process.terminate()
        said = process.communicate(timeout=300)[1]
    assert process.returncode == 128 + signal.SIGTERM, said
    assert "The same command resumes" in said
    begun = losses.read(out / "unfinished-run/losses.jsonl")
    log, expected = trained(*given, out, options), trained(*given, tmp_path / "alone", options)
    assert log[: len(begun)] == begun
    assert [e["loss"] for e in log[1:]] == pytest.approx(
        [e["loss"] for e in expected[1:]], abs=1e-3
    )


def on_these_ranks(given, out, options):
    """The log and the merged weights."""
    job = job_of(*given, out, f"{RECIPE} --steps 3 --ranks {meshes.WORLD} {options}")
    mpu.destroy_model_parallel()
    training.start_mesh(job.execution)
    ranks = Coordinator()

    def prepare():
        job.output.work.mkdir(parents=True)
        return job.prepare(restart=False).to_json()

    request, steps = Request.from_json(ranks.on_first_rank("prepare", prepare)), itertools.count(1)
    assert not training.Training(request).run(lambda: meshes.ME == 1 and next(steps) == 2)
    assert training.Training(request).run()
    return losses.read(job.output.losses), load_file(job.output.result / "merged/model.safetensors")


def assert_same_as_tensor_parallel(shared_path, kind, others):
    meshes.use_mesh()
    Coordinator().on_first_rank("write", lambda: bool(sources(shared_path)))
    given = shared_path / "model", shared_path / "rows.jsonl"
    expected, weights = on_these_ranks(given, shared_path / "tensor", kind)
    for number, options in enumerate(others):
        log, found = on_these_ranks(given, shared_path / str(number), f"{kind} {options}")
        assert log == [pytest.approx(entry, rel=1e-4) for entry in expected], options
        for name, values in weights.items():
            np.testing.assert_allclose(found[name], values, atol=1e-3, err_msg=options)


@meshes.FOUR
@pytest.mark.parametrize(
    ("kind", "others"),
    [
        (
            "--lora-targets q_proj,down_proj,gate_proj",
            [
                "--data-parallel 2 --accumulation 2 --sequence-parallel --recompute",
                "--data-parallel 2 --sequence-parallel --recompute --sharding p_g_os",
                "--pipeline-parallel 2 --context-parallel 2 --accumulation 3",
            ],
        ),
        ("--full", ["--pipeline-parallel 2 --sharding os", "--tp-y 2", "--sharding p_g_os"]),
    ],
    ids=["lora", "full"],
)
def test_neither_the_mesh_nor_the_accumulation_changes_the_run(shared_path, kind, others):
    assert_same_as_tensor_parallel(shared_path, kind, others)


@meshes.FOUR
@pytest.mark.exhaustive
def test_more_context_ranks_than_heads(shared_path):
    meshes.use_mesh()
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    Coordinator().on_first_rank("write", lambda: bool(sources(shared_path, **heads)))
    given, before = (shared_path / "model", shared_path / "rows.jsonl"), calls("attention_block")
    expected, weights = on_these_ranks(given, shared_path / "data", "--data-parallel 4")
    log, found = on_these_ranks(given, shared_path / "ring", "--context-parallel 4 --recompute")
    assert calls("attention_block") > before
    assert log == [pytest.approx(entry, rel=1e-4) for entry in expected]
    for name, values in weights.items():
        np.testing.assert_allclose(found[name], values, atol=1e-3, err_msg=name)


@meshes.NPU
def test_a_quantised_model_on_the_npu(shared_path):
    others = [
        "--sharding os_g --accumulation 2 --offload-optimizer",
        "--sharding p_g_os --offload-activations",
    ]
    assert_same_as_tensor_parallel(shared_path, "--quantize int8", others)
    report = explain().to_dict()["offload"]
    assert "optimizer_state" in report and report["activations"]["bytes"] > 0


@meshes.FOUR
@pytest.mark.exhaustive
def test_a_rank_that_fails_costs_no_step_and_no_line_of_the_log(shared_path, monkeypatch):
    meshes.use_mesh()
    ranks, mesh = Coordinator(), "--ranks 4 --pipeline-parallel 2 --data-parallel 2"
    ranks.on_first_rank("write", lambda: bool(sources(shared_path)))
    given = shared_path / "model", shared_path / "rows.jsonl"
    options = f"{RECIPE} {mesh} --steps 3 --evaluate-every 2 --lora-dropout 0.2 --no-merge"
    unbroken, broken = (job_of(*given, shared_path / name, options) for name in "ab")
    mpu.destroy_model_parallel()
    training.start_mesh(broken.execution)
    ranks, finish = Coordinator(), training.Training._finish

    def request_of(job):
        def prepare():
            job.output.work.mkdir(parents=True)
            return job.prepare(restart=False).to_json()

        return Request.from_json(ranks.on_first_rank("prepare", prepare))

    def fail_before_logging(self, entry):
        while entry["step"] == 2 and meshes.ME and not broken.output.can_resume:
            time.sleep(0.1)
        if entry["step"] == 2:
            raise MemoryError
        finish(self, entry)

    assert training.Training(request_of(unbroken)).run()
    request = request_of(broken)
    with monkeypatch.context() as patches, pytest.raises(MemoryError):
        patches.setattr(guard, "_UNWINDING_SECONDS", 60)
        patches.setattr(training.Training, "_finish", fail_before_logging)
        training.Training(request).run()
    assert losses.read(broken.output.losses)[-1]["step"] == 1
    ranks.together("the test", bool)
    assert training.Training(request).run()
    ranks.together("the first rank's tidying", bool)
    assert losses.read(broken.output.losses) == losses.read(unbroken.output.losses)
    assert files_in(broken.output.result) == files_in(unbroken.output.result)
