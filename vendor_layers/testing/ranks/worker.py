"""What each rank runs: pytest, on one requested case after another."""

from __future__ import annotations

import faulthandler
import itertools
import os
import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from vendor_layers.core import settings
from vendor_layers.testing.ranks import mailbox
from vendor_layers.testing.ranks.mark import RANK_PLUGIN, case_of

_RANK = settings.text("PADDLE_TRAINER_ID") or "0"
# The first process selects, distributes and reports.
_OPTIONS = {"numprocesses": 0, "dist": "no", "tx": [], "xmlpath": None, "usepdb": False}
_OPTIONS |= {"keyword": "", "markexpr": "", "lf": False, "stepwise": False, "maxfail": 0}


class Worker:
    __name__ = RANK_PLUGIN  # which pytest registers it under

    def __init__(self, folder: Path, files: list[str]) -> None:
        self._folder, self._files = folder, files
        self._reports: list[pytest.TestReport] = []
        self._problems: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OPTIONS, basetemp=self._folder / f"temporary-{_RANK}")
        config.args = self._files
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._problems += [report.longreprtext] if report.failed else []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = case_of(item)
        if case and case.launch.initialize:
            _use_mesh(case.tensor, case.launch.ranks // case.tensor)

    @pytest.fixture
    def shared_path(self) -> Path:
        """An empty folder that is the same on every rank."""
        path = self._folder / f"shared-{self._turn}"
        path.mkdir(exist_ok=True)
        return path

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        items = {item.nodeid: item for item in session.items}
        mailbox.post(self._folder / f"0.{_RANK}", {"outcome": "passed"})  # ready
        for self._turn in itertools.count(1):
            while not (request := mailbox.read(self._folder / f"{self._turn}.request")):
                time.sleep(mailbox.POLL_SECONDS)  # until the launcher ends this process
            with (self._folder / f"{self._turn}.{_RANK}.stack").open("w") as stack:
                # Just before the first process gives up, so that it can say where this one was.
                faulthandler.dump_traceback_later(0.9 * request["timeout"], file=stack)
                summary = self._run(items.get(request["test"]), items.get(request["following"]))
                faulthandler.cancel_dump_traceback_later()
            mailbox.post(self._folder / f"{self._turn}.{_RANK}", summary)

    def _run(self, item: pytest.Item | None, following: pytest.Item | None) -> dict[str, Any]:
        if item is None:
            why = self._problems or ["Its id differs there. Parametrise alike on every rank."]
            text = "\n".join(["This test was not collected.", *why])
            return {"outcome": "failed", "longrepr": text, "sections": []}
        self._reports.clear()
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        report = min(self._reports, key=lambda r: (not r.failed, not r.skipped, r.when != "call"))
        is_skip = isinstance(report.longrepr, tuple)
        summary = {
            "outcome": report.outcome,
            "longrepr": report.longrepr if is_skip else report.longreprtext or None,
            "sections": [(f"{title} on rank {_RANK}", text) for title, text in report.sections],
        }
        return summary | ({"wasxfail": report.wasxfail} if hasattr(report, "wasxfail") else {})


def _use_mesh(tensor: int, data: int) -> None:
    """An earlier case may have left another."""
    from vendor_layers import mpu
    from vendor_layers.mesh.axes import current_mesh
    from vendor_layers.mesh.degrees import Degrees

    if mpu.model_parallel_is_initialized():
        is_plain = current_mesh().degrees == Degrees(tensor)
        if is_plain and mpu.get_data_parallel_group().nranks == data:
            return
        mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(tensor)


def main(folder: Path) -> None:
    plan = mailbox.read(folder / "plan")
    os.chdir(plan["folder"])
    sys.path[:1] = plan["path"]
    own_cache = ["-o", f"cache_dir={folder / f'cache-{_RANK}'}"]
    sys.exit(pytest.main([*own_cache, *plan["arguments"]], [Worker(folder, plan["files"])]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
