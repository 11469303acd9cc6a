"""When the pool gives idle pages back. It is compiled alone here, on a clock that the test sets."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

MIB = 2**20
PROGRAM = """
#include <time.h>
static time_t clock_now;
#define time(_) clock_now
#include "pool.c"

// Takes and frees a tensor at this second, and returns how many bytes are then resident.
EXPORT i64 use(i64 second, i64 bytes) {
  clock_now = second;
  give_back(&pool_take(&bytes, 1, 1, 8)->tensor);
  return resident_bytes;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_pages_outlast_a_pause_but_not_ten_seconds_of_use(tmp_path):
    sources, library = Path(__file__).parents[2] / "backends/cpu/kernels", tmp_path / "pool.so"
    command = ["cc", "-shared", "-fPIC", "-pthread", f"-I{sources}", "-xc", "-", "-o", library]
    subprocess.run(command, input=PROGRAM, text=True, check=True)
    use = ctypes.CDLL(str(library)).use
    use.argtypes, use.restype = [ctypes.c_int64] * 2, ctypes.c_int64
    assert use(1000, 16 * MIB) == 16 * MIB
    resident = [use(5000 + second, 2 * MIB) for second in range(11)]
    assert resident == [16 * MIB] * 10 + [2 * MIB]
