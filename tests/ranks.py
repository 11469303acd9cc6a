"""Runs many checks in one launch of real ranks, and reports each as a test of its own.

A script under tests/ defines `check_*` functions and ends with `ranks.main(globals())`. A test
module turns one launch of it into tests with `test_x = ranks.cases(script, ...)`.
"""

import functools
import json
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

from vendor_layers.launch import launch

TESTS = Path(__file__).parent
EXAMPLES = TESTS.parent / "examples"


def variables(**extra):
    paths = [str(TESTS), str(EXAMPLES), os.environ.get("PYTHONPATH", "")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "VENDOR_LAYERS_TIMEOUT": "60",
    } | extra


def run(script, ranks, *arguments, env=None, **options):
    """Launch `script`, require success, and return the outcome."""
    options.setdefault("timeout", 400)
    outcome = launch([script, *arguments], ranks, variables=variables(**env or {}), **options)
    assert outcome.status == 0, outcome.failure
    return outcome


def _names(scripts):
    sources = "".join(Path(script).read_text() for script in scripts)
    return re.findall(r"^def (check_\w+)", sources, re.MULTILINE)


def cases(scripts, **launches):
    """A test for each check of `scripts` in each launch. The first script is the one run.

    Each keyword names a launch: `ranks`, and optionally `args`, `env`, `emulate` and `devices`.
    `env` may be a function, which is called only if the launch is needed.
    """
    scripts = scripts if isinstance(scripts, list) else [scripts]

    @functools.cache
    def results(name):
        options = dict(launches[name])
        options |= {"env": options["env"]()} if callable(options.get("env")) else {}
        count, arguments = options.pop("ranks"), options.pop("args", ())
        with tempfile.TemporaryDirectory() as folder:
            env = variables(**options.pop("env", {}), CHECK_RESULTS=folder)
            outcome = launch([scripts[0], *arguments], count, variables=env, timeout=400, **options)
            files = [Path(folder) / f"{rank}.json" for rank in range(count)]
            return [json.loads(f.read_text()) if f.exists() else {} for f in files], outcome.failure

    @pytest.mark.parametrize("check", _names(scripts))
    @pytest.mark.parametrize("name", launches)
    def test(name, check):
        reports, failure = results(name)
        for rank, report in enumerate(reports):
            assert check in report, f"rank {rank} never finished this check: {failure}"
            assert report[check] is None, f"on rank {rank}:\n{report[check]}"

    return test


def main(*namespaces):
    """Run the checks on this rank. CHECK_ONLY, a regular expression, picks some of them."""
    results = {}
    folder = os.environ.get("CHECK_RESULTS")
    for namespace in namespaces:
        for name, check in list(namespace.items()):
            if name.startswith("check_") and re.search(os.environ.get("CHECK_ONLY", ""), name):
                try:
                    check()
                    results[name] = None
                except (Exception, pytest.fail.Exception):
                    results[name] = traceback.format_exc(limit=-12)
                    print(f"{name}: {results[name]}", file=sys.stderr)
                if folder:
                    rank = os.environ.get("PADDLE_TRAINER_ID", "0")
                    (Path(folder) / f"{rank}.json").write_text(json.dumps(results))
                if re.search("CollectiveError|Disagreement", results[name] or ""):
                    sys.exit(1)  # the ranks are out of step, so later checks would only wait
