"""`pytest.mark.ranks`, in a project of a user's own."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

CASES = """
import os, time
import paddle, pytest
from vendor_layers import mpu

pytestmark = pytest.mark.ranks(2)
RANK = paddle.distributed.get_rank()

@pytest.fixture
def own():
    return paddle.to_tensor([RANK + 1])

@pytest.mark.parametrize("factor", [1, 2])
def test_sum(own, factor, shared_path):
    (shared_path / str(RANK)).touch()
    assert mpu.reduce_from_tensor_model_parallel_region(own * factor).item() == 3 * factor
    assert len(list(shared_path.iterdir())) == 2
    with open("processes", "a") as file:
        print(os.getpid(), file=file)

@pytest.mark.ranks(2, tensor=1)
def test_data():
    assert mpu.get_data_parallel_world_size() == 2

def test_skips():
    pytest.skip("for a reason")

@pytest.mark.xfail(strict=True)
def test_is_known_to_fail():
    assert RANK == 5

def test_fails_on_one_rank():
    assert RANK == 0, "the second rank objects"

def test_dies():
    if RANK:
        os._exit(7)
    time.sleep(60)

@pytest.mark.ranks(2, timeout=2)
def test_hangs():
    time.sleep(60 * RANK)

def test_after_all_that():
    assert mpu.get_tensor_model_parallel_world_size() == 2

def test_is_not_selected():
    assert False
"""
ELSEWHERE = """
import os
import pytest
from vendor_layers import mpu

@pytest.mark.ranks(2, initialize=False)
def test_comes_first():
    assert not mpu.model_parallel_is_initialized()
    mpu.initialize_model_parallel(1)
    with open("processes", "a") as file:
        print(os.getpid(), file=file)
"""


def run(folder, source, *options):
    (folder / "test_own.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "--junit-xml", "results.xml", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=400)


def test_each_case_is_selected_and_reported_as_itself(tmp_path):
    (tmp_path / "unit").mkdir()
    (tmp_path / "unit" / "test_elsewhere.py").write_text(ELSEWHERE)
    assert run(tmp_path, CASES, "-k", "not selected").returncode == 1
    found = {
        case.get("name"): " ".join(f"{part.tag} {part.get('type')} {part.text}" for part in case)
        for case in ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    }
    passed = ["test_comes_first[ranks2]", "test_sum[ranks2-1]", "test_sum[ranks2-2]"]
    passed += ["test_after_all_that[ranks2]", "test_data[ranks2-tensor1]"]
    assert [name for name in found if not found[name]] == passed
    expected = {
        "skips": ["pytest.skip", "for a reason"],
        "is_known_to_fail": ["pytest.xfail"],
        "fails_on_one_rank": ["failure", "On rank 1", "the second rank objects"],
        "dies": ["failure", "rank 1 failed first, with status 7"],
        "hangs": ["failure", "1] were still in this test 2 s"],
    }
    assert len(found) == len(passed) + len(expected)
    for name, words in expected.items():
        assert all(word in found[f"test_{name}[ranks2]"] for word in words), found
    assert len(set((tmp_path / "processes").read_text().split())) == 2  # one launch for all


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("", "Give a number"), ("3, tensor=2", "does not divide"), ("2, emulated='npu'", "emulated")],
)
def test_a_wrong_mark_says_what_is_wrong(tmp_path, arguments, message):
    done = run(tmp_path, f"import pytest\n@pytest.mark.ranks({arguments})\ndef test_it(): pass")
    assert done.returncode == 2 and message in done.stdout
