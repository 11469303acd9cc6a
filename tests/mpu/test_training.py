import functools
from pathlib import Path

import ranks

NAMES = ("training", "interface", "dense_comparison", "reducer")
SCRIPTS = [Path(__file__).with_name(f"{name}_checks.py") for name in NAMES]


@functools.cache
def one_process():
    outcome = ranks.run(SCRIPTS[0], 1, "1", env={"VENDOR_LAYERS_BACKEND": "native"})
    return {"ONE_PROCESS_LOSSES": outcome.stdout[0]}


test_mpu = ranks.cases(
    SCRIPTS,
    tensor_2={"ranks": 2, "args": ["2"], "env": one_process},
    tensor_3={"ranks": 3, "args": ["3"], "env": one_process},
    tensor_4={"ranks": 4, "args": ["4"], "env": one_process},
    data_2_tensor_2={"ranks": 4, "args": ["2"], "env": one_process},
    emulated_npu={"ranks": 2, "args": ["2"], "env": one_process, "emulate": "npu"},
)
