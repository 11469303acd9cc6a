"""`vendor-layers patches`: prints a table's plan, and imports nothing that the table names."""

from __future__ import annotations

import argparse
import ast
import json
import warnings
from pathlib import Path

from vendor_layers import patching
from vendor_layers.errors import UsageError

HELP = "Show which patches of a table would apply, without importing anything that it names."

_OUR_TABLES = Path(__file__).parent.parent / "integrations"
_WORDS = {"true": True, "false": False, "none": None, "null": None, "": None}


class _Off(str):
    """`off` or `no`: false as a switch, yet still equal to 'off' as the name of a mode."""

    def __bool__(self) -> bool:
        return False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "tables", nargs="*", metavar="TABLE", help="a JSON patch table (default: our own tables)"
    )
    parser.add_argument(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        dest="options",
        metavar="KEY=VALUE",
        help="an option that conditions read as args.KEY",
    )
    parser.add_argument("--device", help="the value of `device` in conditions, such as npu")
    parser.add_argument("--backend", help="the value of `backend` in conditions, such as native")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")


def run(arguments: argparse.Namespace) -> int:
    # --set takes several values, so a table that follows it arrives among them.
    trailing = [text for text in arguments.options if "=" not in text and Path(text).is_file()]
    options = dict(_option(text) for text in arguments.options if text not in trailing)
    plan = patching.plan(
        [*arguments.tables, *trailing] or sorted(_OUR_TABLES.glob("*.json")),
        options,
        device=_name(arguments.device or options.get("device")),
        backend=_name(arguments.backend or options.get("backend")),
        resolve=False,
    )
    print(json.dumps(plan.to_dict(), indent=2) if arguments.json else plan)
    return 0


def _name(value: object) -> str | None:
    """A device or backend as the resolver spells it: lower case, and without an index."""
    return str(value or "").partition(":")[0].strip().lower() or None


def _option(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    key = key.strip().removeprefix("args.").replace("-", "_")
    if not equals or not all(part.isidentifier() for part in key.split(".")):
        raise UsageError(f"--set {text!r} is not an option. Write key=value, such as fused=true.")
    return key, _value(value.strip())


def _value(text: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.lower() in ("no", "off"):
        return _Off(text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return ast.literal_eval(text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text  # not a number, a list or a quoted string, so a bare word
