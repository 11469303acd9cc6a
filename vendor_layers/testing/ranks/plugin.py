"""The hooks. A marked test is collected and reported here, and runs on a pool of ranks."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from vendor_layers.testing.ranks.mark import HELP, PARAMETER, RANK_PLUGIN, Launch, case_of, cases_of
from vendor_layers.testing.ranks.rank_pool import RankPool, Report


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", HELP)
    if not config.pluginmanager.has_plugin(RANK_PLUGIN):
        config.pluginmanager.register(_CaseRunner())


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if cases := cases_of(metafunc.definition):
        metafunc.fixturenames.append(PARAMETER)
        metafunc.parametrize(PARAMETER, cases, ids=str)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Put the cases of one launch side by side, after the other tests of their folder."""
    launches: list[Launch | None] = [None]
    folders: dict[Path, int] = {}

    def place(item: pytest.Item) -> tuple[int, int]:
        case = case_of(item)
        launch = case.launch if case else None
        if launch not in launches:
            launches.append(launch)
        return folders.setdefault(item.path.parent, len(folders)), launches.index(launch)

    if any(map(case_of, items)):
        items.sort(key=place)


def _share_a_launch(first: pytest.Item, second: pytest.Item | None) -> bool:
    mine, theirs = case_of(first), case_of(second)
    if second is None or mine is None or theirs is None:
        return False
    return mine.launch == theirs.launch and first.path.parent == second.path.parent


class _CaseRunner:
    def __init__(self) -> None:
        self._pool: RankPool | None = None
        self._following: str | None = None
        self._report: Report | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, Any, Any]:
        shared = nextitem is not None and _share_a_launch(item, nextitem)
        self._following = nextitem.nodeid if nextitem and shared else None
        if isinstance(item, pytest.Function) and case_of(item):
            item.fixturenames = []  # they are set up on the ranks
        try:
            return (yield)
        finally:
            if self._pool and not (shared and self._pool.in_step):
                self.pytest_sessionfinish()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        case = case_of(pyfuncitem)
        if case is None:
            return None
        if self._pool is None:
            sharing = [i for i in pyfuncitem.session.items if _share_a_launch(pyfuncitem, i)]
            files = list(dict.fromkeys(item.path for item in sharing))
            self._pool = RankPool(case.launch, pyfuncitem.config, files)
        try:
            self._report = self._pool.run(pyfuncitem.nodeid, case, self._following)
        except SystemExit as signalled:  # which pytest would take for a failure, and go on
            pytest.exit("ended by a signal", int(signalled.code or 1))
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        theirs, self._report = self._report, None
        if theirs is not None:
            vars(report).pop("wasxfail", None)
            vars(report).update(theirs, sections=list(map(tuple, theirs["sections"])))
            if isinstance(report.longrepr, list):  # where a skip was, and why
                report.longrepr = tuple(report.longrepr)
        return report

    def pytest_sessionfinish(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()
