"""Writes the table of reference/operations.md from the declarations. `make docs` runs it."""

from __future__ import annotations

import inspect
import re
import sys
from pathlib import Path

from vendor_layers import ops

PAGE = Path(__file__).parent / "reference" / "operations.md"
HEADING = "| Operation | Result | A backend's method takes |\n|---|---|---|\n"


def row(operation: ops.Operation) -> str:
    signature = inspect.signature(operation.function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = signature.replace(parameters=bare, return_annotation=signature.empty)
    summary = (inspect.getdoc(operation.function) or "").partition("\n\nArgs:")[0]
    arguments = ", ".join(inspect.signature(operation.portable).parameters)
    return f"| `{operation.name}{call}` | {' '.join(summary.split())} | `{arguments}` |\n"


def main() -> None:
    table = HEADING + "".join(row(declared) for _, declared in sorted(ops.declarations().items()))
    text = PAGE.read_text(encoding="utf-8")
    current = re.sub(re.escape(HEADING) + r"(\|.*\n)*", lambda _: table, text)
    if "--check" not in sys.argv:
        PAGE.write_text(current, encoding="utf-8")
    elif current != text or HEADING not in text:
        sys.exit(f"{PAGE.name} does not match the declarations. Run `make docs`.")


if __name__ == "__main__":
    main()
