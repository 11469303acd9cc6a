"""Runs that stop on real ranks and go on in one process."""

import signal

import checkpoint_first_runs
import checkpoint_models as models
import numpy as np
import pytest
import ranks
from checkpoint_files import succeeds

from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.launch import launch


@pytest.fixture(scope="module")
def folder():
    return checkpoint_first_runs.folder()


@pytest.mark.parametrize("kind", models.MODELS)
@pytest.mark.parametrize("source", ["cpu", "npu"])
def test_one_process_resumes(folder, source, kind):
    model, optimizer = models.build(kind, seed=1)
    checkpoint.load(folder / source / kind, model, optimizer)
    models.train(model, optimizer, range(3, 5))
    models.assert_matches(model, optimizer, np.load(folder / f"{kind}.npz"))


def test_state_that_was_flattened_over_the_data_group_comes_back_whole(folder, tmp_path):
    state = manifest.read(folder / "split-3").tensors["optimizer"]
    assert any(piece.segments for stored in state.values() for piece in stored.pieces)
    succeeds("inspect", folder / "split-3")
    succeeds("reshard", folder / "split-3", tmp_path / "three", "--degree", 3)
    for source in (folder / "split-3", tmp_path / "three"):
        model, optimizer = models.build("llama", seed=1)
        checkpoint.load(source, model, optimizer)
        models.train(model, optimizer, range(3, 5))
        models.assert_matches(model, optimizer, np.load(folder / "llama.npz"))


def test_a_step_under_split_param_continues_the_moments(folder):
    """Not the weights: the emulator runs AdamW on a copy, which split_param never reads back."""
    unbroken, split = models.build("llama"), models.build("llama")
    models.train(*unbroken, range(4))
    checkpoint.load(folder / "split-4", *split)
    found = models.snapshot(*split)
    for name, expected in models.snapshot(*unbroken).items():
        if "/" in name:
            np.testing.assert_allclose(found[name], expected, 0, 5e-5 * np.abs(expected).max())


def test_the_comparison_notices_a_run_that_lost_its_optimizer(folder):
    model, optimizer = models.build("llama", seed=1)
    checkpoint.load(folder / "cpu" / "llama", model)
    models.train(model, optimizer, range(3, 5))
    with pytest.raises(AssertionError, match="embed_tokens"):
        models.assert_matches(model, optimizer, np.load(folder / "llama.npz"))


def test_a_rank_that_is_killed_while_it_writes_leaves_the_previous_checkpoint(tmp_path):
    command = [checkpoint_first_runs.__file__, "killed", tmp_path]
    outcome = launch(command, 3, variables=ranks.variables(), timeout=400, grace=0.2)
    assert outcome.status == 128 + signal.SIGKILL, outcome.failure
    model = models.MLP()
    checkpoint.load(tmp_path, model)
    models.assert_same_bits(models.snapshot(model), models.snapshot(models.fill(models.MLP(), 5)))
