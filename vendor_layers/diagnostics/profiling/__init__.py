"""`profile`: where the time goes, by layer and by rank. See docs/guides/speed.md."""

from vendor_layers.diagnostics.profiling.result import Profile
from vendor_layers.diagnostics.profiling.session import profile

__all__ = ["Profile", "profile"]
