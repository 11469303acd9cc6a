"""Trains at tensor degree 2 in each host, and writes the losses and transports."""

import json
import sys
from pathlib import Path

import paddle
import train

import vendor_layers as vl

folder = Path(sys.argv[1])
sys.argv[1:] = [*sys.argv[2:], "--losses", str(folder / "losses.json")]
train.main()
report = vl.explain().to_dict()
(folder / f"{paddle.distributed.get_rank()}.json").write_text(json.dumps(report))
