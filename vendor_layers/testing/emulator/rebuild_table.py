"""Rebuild a chip's table from a checkout of PaddleCustomDevice or, for an XPU, of Paddle."""

from __future__ import annotations

import argparse
from pathlib import Path

from vendor_layers.errors import UsageError
from vendor_layers.testing.emulator import tables
from vendor_layers.testing.emulator.tables import reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the repository's root")
    parser.add_argument("--table", choices=list(tables.TITLES), default="npu", help="default: npu")
    parser.add_argument("--repository", default="", metavar="URL", help="to record as the source")
    parser.add_argument("--commit", default="", help="to record as the source")
    parser.add_argument("--output", type=Path, help="default: the table in use")
    arguments = parser.parse_args()
    try:
        table = reading.read_checkout(arguments.checkout, arguments.table)
    except (UsageError, OSError) as error:
        parser.error(str(error))
    table["source"] |= {"repository": arguments.repository, "commit": arguments.commit}
    output = arguments.output or tables.path(arguments.table)
    output.write_text(tables.as_text(table), encoding="utf-8")
    print(f"Wrote {len(table['kernels'])} kernels to {output}.")


if __name__ == "__main__":
    main()
