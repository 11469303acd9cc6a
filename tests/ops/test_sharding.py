from pathlib import Path

import ranks

test_placements = ranks.cases(
    Path(__file__).with_name("sharding_checks.py"), two={"ranks": 2}, four={"ranks": 4}
)
