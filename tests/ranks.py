"""Launches whole scripts. Tests on ranks use `pytest.mark.ranks`."""

import fcntl
import importlib
import os
import shutil
from pathlib import Path

import pytest

from vendor_layers.launch import launch
from vendor_layers.testing.emulator.variables import emulation_of

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"
SHARED = Path(os.environ.get("FOLDER_OF_THE_TEST_RUN", "."))  # by all the processes of the run


def variables(**extra):
    paths = [str(TESTS), str(EXAMPLES), os.environ.get("PYTHONPATH", "")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | extra


def run(script, ranks, *arguments, env=None, emulate=None, **options):
    """Launch `script`, require success, and return the outcome."""
    options.setdefault("timeout", 400)
    outcome = launch(
        [script, *arguments],
        ranks,
        emulation=emulation_of(emulate),
        variables=variables(**env or {}),
        **options,
    )
    assert outcome.status == 0, outcome.failure
    return outcome


def once(folder, fill):
    """A function that returns `folder`, which `fill` has filled once for the whole test run."""

    def filled():
        with folder.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.with_suffix(".done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                folder.with_suffix(".done").touch()
        return folder

    return filled


def stand_in(name):
    """A vendor's module on an emulated rank, and None where the test is only collected."""
    return importlib.import_module(name) if os.environ.get("VENDOR_LAYERS_EMULATED") else None


MESHES = [
    pytest.mark.ranks(2, 3, 4),
    pytest.mark.ranks(4, tensor=2),
    pytest.mark.ranks(2, emulate="npu"),
    pytest.mark.exhaustive(where="^ranks4(?!-tensor2)"),  # three ranks split less evenly
]
# An XPU rounds the factors of float32 products, unless these are set.
EXACT_ON_XPU = {"XPU_PADDLE_FC_FLOAT": "1", "XPU_PADDLE_FA_TGEMM_FLOAT": "1"}
ON_EXACT_XPU = pytest.mark.ranks(2, emulate="xpu", env=EXACT_ON_XPU)
