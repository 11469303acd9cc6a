"""The conformance kit behind `vendor-layers conform`."""
