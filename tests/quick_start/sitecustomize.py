"""Runs first in each Python process that the tests start, and saves a third of a short one's time.

The garbage collector would walk through Paddle's objects many times during its import, and several
times more at exit. The installs and the sanitizer's job leave this folder off their path.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
