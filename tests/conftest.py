import atexit
import gc
import json
import os
import re
import runpy
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from xdist.scheduler import LoadScopeScheduling

import vendor_layers as vl
from vendor_layers.testing.ranks.mark import case_of

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

QUICK_START = Path(__file__).with_name("quick_start")
IS_A_RANK = "PADDLE_TRAINER_ID" in os.environ
if "FOLDER_OF_THE_TEST_RUN" not in os.environ:  # xdist's workers and the ranks inherit all this
    os.environ["FOLDER_OF_THE_TEST_RUN"] = tempfile.mkdtemp(prefix="test-run-")
    atexit.register(shutil.rmtree, os.environ["FOLDER_OF_THE_TEST_RUN"])
    runpy.run_path(str(QUICK_START / "sitecustomize.py"))
    paths = os.environ.get("PYTHONPATH"), str(QUICK_START)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ.setdefault("VENDOR_LAYERS_TIMEOUT", "60")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads spin
BATCHES = Path(os.environ["FOLDER_OF_THE_TEST_RUN"], "batches.json")
# Their few tests start many processes, so they would make a long tail.
SLOW_FILES = "test_kit.py", "test_docs.py", "test_installs.py", "test_long_runs.py"
COSTLY_LAUNCHES = "^ranks4-npu"  # all their cases count as exhaustive
CALM_THREADS = set()


@pytest.fixture(scope="module", autouse=True)
def older_objects_out_of_sight():
    """Each new optimizer searches all objects for other reducers. Most are Paddle's modules' own.

    The search takes frozen objects in too, so it is told of none until a test itself freezes some.
    """
    gc.collect()
    gc.freeze()
    count = gc.get_freeze_count
    with (
        mock.patch("gc.freeze", wraps=gc.freeze) as freeze,
        mock.patch("gc.get_freeze_count", lambda: count() if freeze.called else 0),
    ):
        yield


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run the long sweeps too")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "exhaustive(where=''): run only with --exhaustive. With a regular expression, that holds "
        "only for the cases whose ids, such as ranks4-npu-3, it is found in",
    )
    config.addinivalue_line("markers", "needs(folder): a `ranks.once` to fill before the ranks run")


def is_exhaustive(item):
    case = item.name.partition("[")[2].removesuffix("]")
    marked = [mark.kwargs.get("where", "") for mark in item.iter_markers("exhaustive")]
    return any(re.search(pattern, case) for pattern in (*marked, COSTLY_LAUNCHES))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=list(filter(is_exhaustive, items)))
        items[:] = [item for item in items if not is_exhaustive(item)]
    # The processes that tests start keep freed memory, since new pages cost half of a kit's run.
    # This one does not, for the tests that watch its size.
    os.environ.setdefault("MALLOC_MMAP_MAX_", "0")
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**32))


def pytest_runtest_setup(item):
    for mark in () if IS_A_RANK else item.iter_markers("needs"):
        mark.kwargs["folder"]()


def calm_idle_groups():
    """Paddle never frees a gloo group, and its threads wake every 10 ms. Dozens would take a core.

    So their timeouts may now be late, which root alone can allow. Messages still wake them at once.
    """
    for thread in set(os.listdir("/proc/self/task")) - CALM_THREADS:
        with suppress(OSError):
            if re.search("ep_poll|epoll", Path("/proc", thread, "wchan").read_text()):
                CALM_THREADS.add(thread)
                Path("/proc", thread, "timerslack_ns").write_text(str(300 * 10**6))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Files share their ranks. Each starts with equal seeds, and with no mesh if it makes one."""
    if not IS_A_RANK:
        return
    calm_idle_groups()
    if nextitem and nextitem.path != item.path:
        import paddle

        if not case_of(nextitem).initialize:
            vl.mpu.destroy_model_parallel()
        paddle.seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    """Tell the scheduler, which sees only names, which tests share a launch or a file."""
    if getattr(session.config, "workerinput", {}).get("workerid") != "gw0":
        return
    launches, batches, weights = [], {}, Counter()
    for item in session.items:
        if case := case_of(item):
            launches += [case.launch] * (case.launch not in launches)
            batch, weight = f"launch {launches.index(case.launch)}", case.launch.ranks
        else:
            batch, weight = str(item.path), 50 if item.path.name in SLOW_FILES else 0.1
        batches[item.nodeid] = batch
        weights[batch] += weight
    BATCHES.write_text(json.dumps([batches, weights]))


class ByLaunch(LoadScopeScheduling):
    """A launch of ranks stays on one worker, and the longest batches go first."""

    def schedule(self):
        self.batches, self.weights = json.loads(BATCHES.read_text())
        super().schedule()

    def _split_scope(self, nodeid):
        return self.batches[nodeid]

    def _assign_work_unit(self, node):
        self.workqueue.move_to_end(max(self.workqueue, key=self.weights.get), last=False)
        super()._assign_work_unit(node)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return ByLaunch(config, log)
