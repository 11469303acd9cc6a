"""What each rank runs: pytest, on one requested case after another."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from vendor_layers.testing.ranks import mailbox
from vendor_layers.testing.ranks.mark import RANK_PLUGIN, case_of

# The first process selects, distributes and reports.
_OPTIONS = {"numprocesses": 0, "dist": "no", "tx": [], "xmlpath": None, "usepdb": False}
_OPTIONS |= {"keyword": "", "markexpr": "", "lf": False, "stepwise": False, "maxfail": 0}


class Worker:
    __name__ = RANK_PLUGIN  # which pytest registers it under

    def __init__(self, folder: Path, files: list[str]) -> None:
        self._folder, self._files = folder, files
        self._reports: list[pytest.TestReport] = []
        self._problems: list[str] = []
        self._mesh_is_ours = False
        self._turn = 0

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OPTIONS, basetemp=self._folder / f"temporary-{mailbox.RANK}")
        config.args = self._files
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._problems += [report.longreprtext] if report.failed else []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = case_of(item)
        if case and case.initialize:
            _use_mesh(case.tensor, case.launch.ranks // case.tensor, self._mesh_is_ours)
            self._mesh_is_ours = True

    @pytest.fixture
    def shared_path(self) -> Path:
        """An empty folder that is the same on every rank."""
        path = self._folder / f"shared-{self._turn}"
        path.mkdir(exist_ok=True)
        return path

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        items = {item.nodeid: item for item in session.items}

        def answer(tests: list[str]) -> tuple[dict[str, Any], bool]:
            self._turn += 1
            summary = self._run(*map(items.get, tests))
            return summary, summary["outcome"] == "passed"

        mailbox.greet(self._folder)
        mailbox.serve(self._folder, answer)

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
            "sections": [
                (f"{title} on rank {mailbox.RANK}", text) for title, text in report.sections
            ],
        }
        return summary | ({"wasxfail": report.wasxfail} if hasattr(report, "wasxfail") else {})


def _use_mesh(tensor: int, data: int, may_keep: bool) -> None:
    """An earlier case may have left another."""
    from vendor_layers import mpu
    from vendor_layers.mesh.axes import current_mesh
    from vendor_layers.mesh.degrees import Degrees

    if mpu.model_parallel_is_initialized():
        is_plain = current_mesh().degrees == Degrees(tensor)
        if may_keep and is_plain and mpu.get_data_parallel_group().nranks == data:
            return
        mpu.destroy_model_parallel()
    mpu.initialize_model_parallel(tensor)


def main(folder: Path) -> None:
    plan = mailbox.read(folder / "plan")
    os.chdir(plan["folder"])
    sys.path[:1] = plan["path"]
    own_cache = ["-o", f"cache_dir={folder / f'cache-{mailbox.RANK}'}"]
    sys.exit(pytest.main([*own_cache, *plan["arguments"]], [Worker(folder, plan["files"])]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
