"""Rebuild the table of Ascend's kernels from a checkout of PaddleCustomDevice."""

from __future__ import annotations

import argparse
from pathlib import Path

from vendor_layers.errors import UsageError
from vendor_layers.testing.emulator import ascend_kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds backends/npu")
    parser.add_argument("--repository", default="", metavar="URL", help="to record as the source")
    parser.add_argument("--commit", default="", help="to record as the source")
    parser.add_argument(
        "--output", type=Path, default=ascend_kernels.TABLE, help="default: the table in use"
    )
    arguments = parser.parse_args()
    try:
        table = ascend_kernels.read_checkout(arguments.checkout)
    except UsageError as error:
        parser.error(str(error))
    source = {"repository": arguments.repository, "commit": arguments.commit}
    text = ascend_kernels.as_text({"source": source | {"folder": ascend_kernels.FOLDER}} | table)
    arguments.output.write_text(text, encoding="utf-8")
    print(f"Wrote {len(table['kernels'])} kernels to {arguments.output}.")


if __name__ == "__main__":
    main()
