"""Patch tables: conditional changes to other libraries that can be inspected and undone.

Does not import Paddle.
"""

from vendor_layers.patching.engine import Handle, apply, installed
from vendor_layers.patching.engine import applied as applied  # for explain(); not public
from vendor_layers.patching.planning import Plan, plan
from vendor_layers.patching.table import Patch, Table, load_table

__all__ = ["Handle", "Patch", "Plan", "Table", "apply", "installed", "load_table", "plan"]
