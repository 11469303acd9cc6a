"""The emulator's count of device memory, and the size of its card."""

import gc

import paddle
import paddle.distributed as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendor_layers import cli
from vendor_layers.core.byte_sizes import format_size, parse_size
from vendor_layers.errors import UsageError
from vendor_layers.testing import emulator

ON_NPU = pytest.mark.ranks(2, emulate="npu", devices=[2, 3])
MIB = 2**20


@pytest.fixture
def before():
    paddle.device.synchronize()
    gc.collect()
    paddle.ones([1])  # Paddle now frees what it held back for earlier collectives
    emulator.reset_max_memory_allocated()
    yield emulator.memory_allocated()
    emulator.set_card_size(None)


@ON_NPU
def test_the_peak_is_that_of_the_tensors_and_can_be_reset(before):
    x = paddle.ones([512, 512])
    view, on_host = x.reshape([-1]), x.cpu()
    assert emulator.memory_allocated() - before == MIB
    y = x + x
    del x, view, y
    assert emulator.memory_allocated() == before and on_host.place.is_cpu_place()
    assert emulator.max_memory_allocated() - before == 2 * MIB
    emulator.reset_max_memory_allocated()
    assert emulator.max_memory_allocated() == before


@ON_NPU
def test_the_emulators_own_working_space_does_not_count(before):
    x = paddle.ones([256, 256], "bfloat16")  # which the emulator widens
    dist.all_reduce(x @ x)
    assert emulator.max_memory_allocated() - before == pytest.approx(MIB / 4, abs=1024)


@ON_NPU
def test_a_full_card_refuses_in_forward_and_backward_and_then_goes_on(before):
    emulator.set_card_size(before + 3 * MIB - 1024)
    x = paddle.ones([512, 512])
    x.stop_gradient = False
    loss = x.exp().sum()
    for use in (lambda: x + x, loss.backward):
        with pytest.raises(MemoryError, match=r"^Out of memory on the emulated npu:[23].*1.00 M"):
            use()
    emulator.set_card_size("1GiB")
    assert (x + x).sum().item() == 2 * 512 * 512


def test_a_run_that_does_not_fit(tmp_path, capfd):
    script = tmp_path / "train.py"
    script.write_text(
        "import paddle\nfrom vendor_layers.testing import emulator\n"
        "paddle.ones([192, 1024])\nemulator.reset_max_memory_allocated()\n"
        "kept = paddle.ones([128, 1024])\npaddle.ones([256, 1024])"
    )
    assert cli.main(["run", "--emulate", "npu", "--card-size", "1MiB", str(script)]) == 1
    errors = capfd.readouterr().err
    assert "needs 1.00 MiB, and 512.00 KiB of the card's 1.00 MiB are in use" in errors
    assert "peak memory on npu:0 (emulated): 768.00 KiB of 1.00 MiB." in errors


def test_a_size_is_refused_before_the_launch(capsys, monkeypatch):
    for words, message in (
        (["--card-size", "1GiB"], "Add --emulate"),
        (["--emulate", "npu", "--card-size", "64"], "--card-size is '64'"),
    ):
        assert cli.main(["run", *words, __file__]) == 2
        assert message in capsys.readouterr().err
    monkeypatch.setenv("VENDOR_LAYERS_EMULATED_CARD_SIZE", "lots")
    with pytest.raises(UsageError, match="CARD_SIZE is 'lots'"):
        emulator.environment("npu", 1)
    with pytest.raises(UsageError, match="No device is emulated"):
        emulator.max_memory_allocated()


def test_units():
    sizes = {"64GiB": 2**36, " 1.5 g ": 3 * 2**29, "500MB": 5 * 10**8, "7b": 7, "1kib": 1024}
    assert {text: parse_size("it", text) for text in sizes} == sizes
    for text in ("", "64", "0GiB", "-1GB", "1e3MB", "GiB", "0.1B", "1iB", "9999999TiB"):
        with pytest.raises(UsageError, match="not an amount of memory"):
            parse_size("it", text)


@given(st.integers(1, 2**50))
def test_a_printed_size_can_be_typed(size):
    assert parse_size("it", format_size(size)) == pytest.approx(size, rel=0.006)
