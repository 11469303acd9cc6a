"""examples/train.py on each mesh, against the same command on one rank."""

import json

import pytest
from example_runs import DENSE, EXPERTS, OF_ONE_RANK, RESUMED_TO, STEPS, losses_of, run_on_one_rank
from meshes import EIGHT, FOUR, FOUR_NPUS, ME, THREE

pytestmark = pytest.mark.needs(folder=run_on_one_rank)

# Each mesh saves a checkpoint, and the next in its list resumes from that.
OF_THREE = [
    (EXPERTS, "--pipeline 3"),
    (EXPERTS, "--context 3"),
    (EXPERTS, "--tp-x 3"),
    (EXPERTS, "--tp-y 3"),
]
PAIRS = [
    (DENSE, "--pipeline 2 --tensor 2 --sequence-parallel --recompute"),
    (DENSE, "--tp-x 2 --tp-y 2"),
    (DENSE, "--pipeline 2 --context 2"),
    (DENSE, "--context 2 --tp-x 2"),
    (DENSE, "--pipeline 2 --tp-y 2"),
    (DENSE, "--context 2 --tensor 2"),
    (DENSE, "--pipeline 2 --tp-x 2"),
    (DENSE, "--context 2 --tp-y 2"),
    (EXPERTS, "--expert-parallel 4"),
    (EXPERTS, "--expert-parallel 2 --tensor 2"),
    (EXPERTS, "--expert-parallel 2 --pipeline 2 --recompute"),
    (EXPERTS, "--expert-parallel 2 --tp-y 2"),
    (EXPERTS, "--expert-parallel 2 --context 2"),
    (EXPERTS, "--expert-parallel 2 --tp-x 2"),
]
EMULATED = [
    (EXPERTS, "--expert-parallel 2 --pipeline 2"),
    (DENSE, "--tp-x 2 --tp-y 2"),
    (DENSE, "--context 4"),
]


def each_with_the_next(meshes):
    cases = []
    for index, (model, mesh) in enumerate(meshes):
        others = [other for kind, other in meshes[index + 1 :] + meshes[:index] if kind == model]
        name = mesh.replace("--", "").replace(" ", "-")
        cases.append(pytest.param(model, mesh, (others or ["--tensor 2"])[0], id=name))
    return pytest.mark.parametrize(("model", "mesh", "other"), cases)


def train_and_resume(model, mesh, other, folder):
    wanted = json.loads((OF_ONE_RANK / "losses").read_text())[model]
    assert wanted[-1] < wanted[0] - 1
    losses_of(f"{model} {mesh} --save {folder}", STEPS)
    losses = losses_of(f"{model} {other} --save {folder} --resume", RESUMED_TO)
    assert ME or losses == pytest.approx(wanted, abs=1e-5, rel=0)


@THREE
@each_with_the_next(OF_THREE)
@pytest.mark.exhaustive(where="tp-x")
def test_each_axis_alone(model, mesh, other, shared_path):
    train_and_resume(model, mesh, other, shared_path)


@FOUR
@each_with_the_next(PAIRS)
@pytest.mark.exhaustive(where="(pipeline|context|parallel)-2-tp-|context-2$|parallel-4")
def test_each_pair_of_axes(model, mesh, other, shared_path):
    train_and_resume(model, mesh, other, shared_path)


@FOUR_NPUS
@each_with_the_next(EMULATED)
@pytest.mark.exhaustive(where="tp-x|context")
def test_each_axis_on_the_emulated_npu(model, mesh, other, shared_path):
    train_and_resume(model, mesh, other, shared_path)


@EIGHT
@pytest.mark.exhaustive
def test_three_axes(shared_path):
    mesh = "--pipeline 2 --context 2 --expert-parallel 2"
    train_and_resume(EXPERTS, mesh, "--tp-x 2 --tp-y 2 --expert-parallel 2", shared_path)
