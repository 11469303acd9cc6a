"""The hooks. A marked test is collected and reported here, and runs on a pool of ranks."""

from __future__ import annotations

import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from vendor_layers.testing.emulator.variables import emulation_of
from vendor_layers.testing.ranks.mark import HELP, PARAMETER, RANK_PLUGIN, Launch, case_of, cases_of
from vendor_layers.testing.ranks.rank_pool import RankPool, Replies

_PRECEDENCE = ("failed", "passed", "skipped")
Report = dict[str, Any]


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
    """Put the cases of one launch side by side, after the tests that need no ranks."""
    launches: list[Launch] = []

    def place(item: pytest.Item) -> tuple[int, ...]:
        if (case := case_of(item)) is None:
            return ()
        if case.launch not in launches:
            launches.append(case.launch)
        return launches.index(case.launch), case.initialize, -case.tensor

    items.sort(key=place)


def _share_a_launch(first: pytest.Item, second: pytest.Item | None) -> bool:
    """A case that initializes for itself never gets ranks that we have initialized."""
    mine, theirs = case_of(first), case_of(second)
    if mine is None or theirs is None:
        return False
    return mine.launch == theirs.launch and mine.initialize <= theirs.initialize


def _start(launch: Launch, item: pytest.Item) -> RankPool:
    sharing = [other for other in item.session.items if _share_a_launch(item, other)]
    invocation = item.config.invocation_params
    plan = {"arguments": invocation.args, "folder": invocation.dir, "path": sys.path}
    return RankPool(
        Path(__file__).with_name("worker.py"),
        plan | {"files": list(dict.fromkeys(other.path for other in sharing))},
        launch.ranks,
        devices=launch.devices,
        emulation=emulation_of(launch.emulate),
        retrofit=launch.retrofit,
        variables=launch.env() if callable(launch.env) else launch.env,
    )


def _merge(replies: Replies) -> Report:
    """The report of the rank that has most to say, with every failure in it."""
    reports = replies.by_rank.values()
    failures: dict[str, list[str]] = {}
    for rank, report in replies.by_rank.items():
        if report["outcome"] == "failed":
            failures.setdefault(report["longrepr"], []).append(str(rank))
    if not failures and not replies.trouble:
        return min(reports, key=lambda report: _PRECEDENCE.index(report["outcome"]))
    texts = [f"On rank {', '.join(ranks)}:\n{text}" for text, ranks in failures.items()]
    return {
        "outcome": "failed",
        "longrepr": "\n\n".join(filter(None, [*texts, replies.trouble])),
        "sections": [section for report in reports for section in report["sections"]],
    }


class _CaseRunner:
    def __init__(self) -> None:
        self._pool: RankPool | None = None
        self._in_step = False  # whether the ranks are surely not in different collectives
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
            if self._pool and not (shared and self._in_step):
                self.pytest_sessionfinish()

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        case = case_of(pyfuncitem)
        if case is None:
            return None
        self._in_step = False
        try:
            self._pool = pool = self._pool or _start(case.launch, pyfuncitem)
            if trouble := pool.greetings.trouble:
                self._report = _merge(Replies({}, trouble))
            else:
                self._report = _merge(pool.ask([pyfuncitem.nodeid, self._following], case.timeout))
            self._in_step = self._report["outcome"] != "failed"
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
