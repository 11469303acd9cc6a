"""The conformance kit behind `vendor-layers conform`. Only the checks import Paddle."""
