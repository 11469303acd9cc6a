from pathlib import Path

import ranks

test_choice = ranks.cases(
    Path(__file__).with_name("choice_checks.py"), two={"ranks": 2}, four={"ranks": 4}
)
