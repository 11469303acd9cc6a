from pathlib import Path

import ranks

test_layers = ranks.cases(
    Path(__file__).with_name("layer_checks.py"),
    **{f"degree_{count}": {"ranks": count} for count in (1, 2, 3, 4)},
)
