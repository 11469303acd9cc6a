import os

import pytest
from hypothesis import settings
from xdist.scheduler import LoadScopeScheduling

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("VENDOR_LAYERS_TIMEOUT", "60")


class ByFolder(LoadScopeScheduling):
    """A folder's tests share launches of ranks, so they stay on one worker."""

    def _split_scope(self, nodeid):
        file = nodeid.partition("::")[0]
        # Such a folder is a whole run, which would leave the other worker idle.
        return file if file.startswith("tests/with_") else file.rpartition("/")[0]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return ByFolder(config, log)
