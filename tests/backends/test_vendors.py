import re
from pathlib import Path

import paddle
import pytest
import ranks

from vendor_layers.backends import npu, xpu
from vendor_layers.errors import BackendError


@pytest.mark.parametrize(
    ("module", "name", "remedy"),
    [
        (npu, "MC2ColumnSeqParallelLinear", "Install paddle-custom-npu"),
        (npu, "MC2RowSeqParallelLinear", "Install paddle-custom-npu"),
        (xpu, "Linear", "paddle_xpu wheel"),
        (xpu, "RowParallelLinear", "paddle_xpu wheel"),
        (xpu, "XPUColumnSequenceParallelLinear", "paddle_xpu wheel"),
    ],
)
def test_an_absent_class_imports_and_says_what_is_missing(module, name, remedy):
    absent = getattr(module, name)
    assert not isinstance(paddle.nn.Linear(2, 2), absent)
    for layer in (absent, type("Derived", (absent,), {})):
        with pytest.raises(BackendError, match=remedy):
            layer(8, 8)


def test_no_backend_has_a_branch_for_the_emulator():
    sources = list(Path(npu.__file__).parents[1].rglob("*.py"))
    assert sources
    assert not [path for path in sources if re.search(r"EMULATED|emulated\(", path.read_text())]


@pytest.mark.parametrize(
    ("heading", "flag"),
    [
        ("`npu`", "FLAGS_npu_jit_compile"),
        ("`npu`", "FLAGS_use_stride_kernel"),
        ("`mlu`", "FLAGS_use_stride_kernel"),
    ],
)
def test_the_docs_give_the_flags_that_the_vendors_images_turn_off(heading, flag):
    page = (ranks.TESTS.parent / "docs/reference/backends.md").read_text()
    assert f"{flag}=0" in page.partition(f"\n## {heading}")[2].partition("\n## ")[0]
