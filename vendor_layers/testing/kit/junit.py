"""Writes the kit's verdicts as a JUnit file, with one test for each case."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from vendor_layers.errors import UsageError
from vendor_layers.testing.kit import work_list
from vendor_layers.testing.kit.session import Session
from vendor_layers.testing.kit.verdicts import FAILED, SKIPPED, UNSUPPORTED

# XML has no way to write these, and a backend's error may hold any, as a colour code does.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    values = {name: _legible(value) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, values)


def _legible(value: object) -> str:
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], str(value))


def write_junit(session: Session, file: Path) -> None:
    root = ElementTree.Element("testsuites")
    counts = Counter(verdict.status for verdict in session.verdicts.values())
    caseless = [cause for cause in work_list.to_dict(session)["causes"] if not cause["cases"]]
    counts[FAILED] += len(caseless)
    skipped = counts[SKIPPED] + counts[UNSUPPORTED]
    totals = {"tests": counts.total(), "failures": counts[FAILED], "skipped": skipped}
    suite = _add(root, "testsuite", name="vendor-layers conform", errors=0, **totals)
    for cause in caseless:
        name = f"test_conforms[{cause['kind']} {cause['name']}".rstrip() + "]"
        test = _add(suite, "testcase", classname="suite", name=name)
        _add(test, "failure", message=work_list.heading(cause)).text = _legible(cause["message"])
    for case, verdict in session.verdicts.items():
        test = _add(suite, "testcase", classname="suite", name=f"test_conforms[{case}]")
        properties = _add(test, "properties")
        facts = [("status", verdict.status), ("emulated", session.report["emulated"])]
        for name, value in [*facts, *(("reason", reason) for reason in verdict.reasons)]:
            _add(properties, "property", name=name, value=value)
        if verdict.status in (SKIPPED, UNSUPPORTED):
            _add(test, "skipped", message=verdict.reasons[0])
        elif verdict.status == FAILED:
            call = [f"Smallest call: {verdict.call}"] if verdict.call else []
            lines = [*verdict.reasons, *call, f"Repeat with: {session.setup.command(case)}"]
            _add(test, "failure", message=lines[0]).text = _legible("\n".join(lines))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        ElementTree.ElementTree(root).write(file, "utf-8", xml_declaration=True)
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error}. Give --junit-xml another file.") from error
