"""The exception types. Every message names the cause and, where there is one, the remedy."""


class VendorLayersError(Exception):
    """The base of every error that this package raises on purpose."""


class UsageError(VendorLayersError, ValueError):
    """An argument, a tensor or a setting is not one that the call accepts."""


class UnsupportedError(VendorLayersError, NotImplementedError):
    """The request is valid, but its result could not be guaranteed right."""


class BackendError(VendorLayersError, RuntimeError):
    """A device, backend or vendor class that was asked for cannot be used."""


class FallbackError(BackendError):
    """A slower path was about to run while VENDOR_LAYERS_STRICT is on."""


class CollectiveError(VendorLayersError, RuntimeError):
    """A rank died, stalled, or made a different call from the others."""


class PatchError(VendorLayersError):
    """A patch table is malformed or cannot be applied."""


class CheckpointError(VendorLayersError):
    """A checkpoint cannot be written, or is not what its reader needs."""


class RecordError(VendorLayersError):
    """The record of a run cannot be written, or cannot be read."""


class FallbackWarning(UserWarning):
    """A slower path runs in place of the preferred one. Results are still right."""
