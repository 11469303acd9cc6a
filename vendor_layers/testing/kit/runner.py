"""Writes a JUnit file through pytest, apart from any project's configuration and plug-ins."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from vendor_layers.errors import VendorLayersError
from vendor_layers.testing.kit.cases import Case
from vendor_layers.testing.kit.session import Session


class _Plugin:
    def __init__(self, session: Session, cases: Sequence[Case]) -> None:
        self._session = session
        self._cases = cases

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        metafunc.parametrize("case", self._cases, ids=str)

    @pytest.fixture
    def kit_session(self) -> Session:
        return self._session


def write_junit(session: Session, cases: Sequence[Case], junit_xml: Path) -> None:
    suite = Path(__file__).with_name("suite.py")
    arguments = [str(suite), "-c", os.devnull, "--rootdir", str(suite.parent), "--noconftest"]
    arguments += ["--disable-plugin-autoload", "-p", "no:cacheprovider", "--assert=plain"]
    arguments += ["--import-mode=importlib", "-o", "junit_family=xunit1", "--capture=no"]
    arguments += ["--junit-xml", str(junit_xml)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(arguments, plugins=[_Plugin(session, cases)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise VendorLayersError(f"pytest ended with status {status}:\n{output.getvalue()}")
