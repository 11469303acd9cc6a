"""`Replay`: a step of decoding without its Python, as device graphs give it.

A replay is right if the function would make the same kernel calls again and do nothing else.
`call_tracer` allows it only calls with no other effect, `snapshot` notices a change in anything
that its Python can read, and the backend's `Recording` accounts for each tensor the kernels read.
"""

from vendor_layers.decoding.step import Replay

__all__ = ["Replay"]
