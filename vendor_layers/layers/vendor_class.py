"""Puts a vendor's class behind our layer's signature and guarantees.

The vendor's classes keep Paddle's constructors and so Paddle's limits: a running fleet, even
splits, and none of our keywords. A call outside them gets the portable layer, on record.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import paddle
from paddle import Tensor, nn

from vendor_layers.backend import Refusal
from vendor_layers.errors import BackendError
from vendor_layers.mesh import collectives
from vendor_layers.mesh.axes import TENSOR, current_mesh
from vendor_layers.mesh.propagation import declared
from vendor_layers.mesh.random import get_rng_tracker
from vendor_layers.mesh.records import copy_marks, has_partial_gradient, mark_partial
from vendor_layers.paddle_internals import lazy, parameters
from vendor_layers.parallel.tensor.functional import QUANTISED, is_even, sequence_length_of
from vendor_layers.parallel.tensor.quantized_weight import encoding_of
from vendor_layers.resolver import resolve
from vendor_layers.tensors.placement import FEATURES, TOKENS, UNKNOWN, WHOLE, Placement

# An even split of one part is the same whatever these say; any other is refused.
_OUR_KEYWORDS = ("granularity", "output_sizes", "kv_heads")
_UNEVEN_INPUT = Refusal(
    "the vendor's class takes only equal, non-empty shares of the input",
    "Pad the sequence to a multiple of the degree.",
)


def _refuse_layout(twin: Any, name: str) -> Refusal | None:
    shard = twin._shard
    if twin.model_parallel_group is not current_mesh().groups.get(TENSOR, NotImplemented):
        return Refusal(
            "the vendor's class runs only on fleet's own tensor group",
            "Call mpu.initialize_model_parallel() first, and pass no other mp_group.",
        )
    if len(shard.layout.parts) > 1 or shard.has_replicas or not is_even(shard):
        return Refusal(
            "the vendor's class takes only one part, split evenly, with no replicated heads",
            "Choose sizes that the degree divides, and separate layers for fused parts.",
        )
    if twin.fuse_matmul_bias and resolve().implementations["fused_matmul_bias"] is None:
        return Refusal("this Paddle has no fused matmul and bias", "Leave fuse_matmul_bias off.")
    if "Sequence" in name and not twin.is_mp:
        return Refusal("the vendor's sequence-parallel classes need two or more ranks")
    if name.startswith("Row") and twin.is_mp and not twin.input_is_parallel:
        return Refusal(
            "Paddle's layer, which the vendor's follows, gets the input gradient wrong unless "
            "input_is_parallel is True",
            "Pass input_is_parallel=True, after a column layer with gather_output=False.",
        )
    if name.startswith("ColumnSequence") and twin.gather_output:
        return Refusal("the vendor's class cannot gather its output", "Pass gather_output=False.")
    return None


class _ConstructorCall:
    """A constructor call, with the portable layer that it describes."""

    def __init__(self, vendor: type, portable: type, args: Any, kwargs: dict[str, Any]) -> None:
        self.twin = portable(*args, **kwargs)
        # Only what the caller gave: the vendor's full signatures are not published.
        given = dict(inspect.signature(portable).bind(*args, **kwargs).arguments)
        self.sizes = given.pop("in_features"), given.pop("out_features")
        self.keywords = {key: value for key, value in given.items() if key not in _OUR_KEYWORDS}
        self.keywords["has_bias"] = self.twin.bias is not None
        if (attr := self.keywords.pop("weight_attr", None)) is not None:
            attr = self.keywords["weight_attr"] = parameters.own_attributes(attr)
            attr.initializer, attr.name = nn.initializer.Constant(0.0), None  # the twin drew it
        self.refusal = _refuse_layout(self.twin, portable.__name__)
        try:
            inspect.signature(vendor.__init__).bind(None, *self.sizes, **self.keywords)  # type: ignore[misc]
        except TypeError as error:
            self.refusal = self.refusal or Refusal(f"the vendor's constructor refuses: {error}")

    def build(self, layer: Any, vendor: Any) -> None:
        """Initialise `layer` as the vendor's, with the twin's values and attributes."""
        twin = self.twin
        with get_rng_tracker().fork():  # seeds the stream that Paddle's constructor asks for
            vendor.__init__(layer, *self.sizes, **self.keywords)
        for name, ours in twin.named_parameters():
            theirs = getattr(layer, name, None)
            if theirs is None or theirs.shape != ours.shape:
                raise BackendError(
                    f"The vendor's {vendor.__name__} has no {name} of shape {list(ours.shape)}, "
                    "as Paddle's layer has. Set VENDOR_LAYERS_BACKEND=native."
                )
            if lazy.is_lazy(ours):
                lazy.initialize_later(theirs, lazy.initializer_of(ours))
            else:
                with paddle.no_grad():
                    theirs.copy_(ours, False)
            copy_marks(theirs, ours)
        for name, value in vars(twin).items():
            vars(layer).setdefault(name, value)
        parameters.share_parameter_table(twin, layer)  # so that it can take over any call
        vars(layer)["_twin"] = twin  # not a sublayer
        if layer.bias is not None and has_partial_gradient(layer.bias):
            mark_partial(layer.bias, False)
            vars(layer)["_completes_bias"] = True


def _refuse_input(twin: Any, name: str, x: Tensor, length: int | None) -> Refusal | None:
    peers = twin._peers
    if encoding_of(twin.weight) is not None:
        return QUANTISED
    if name.startswith("ColumnSequence"):
        shares = peers.shares("sequence", sequence_length_of(x), length)
    elif name.startswith("RowSequence"):
        shares = peers.split(sequence_length_of(x))
    else:
        shares = ()
    return _UNEVEN_INPUT if len(set(shares)) > 1 or 0 in x.shape else None


def _placements(twin: Any, name: str) -> tuple[Placement, Placement]:
    """Of its input and its output."""
    outer = TOKENS if "Sequence" in name else WHOLE
    if name.startswith("Row"):
        return FEATURES, outer
    return outer, WHOLE if twin.gather_output else FEATURES


class _Choosing(type(nn.Layer)):  # type: ignore[misc]
    """Builds the vendor's layer or the portable one. Both count as instances of the class."""

    vendor: type
    portable: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if "portable" not in vars(cls):  # a subclass, which must be built as itself
            return super().__call__(*args, **kwargs)
        request = _ConstructorCall(cls.vendor, cls.portable, args, kwargs)
        if request.refusal:
            resolve().fallbacks.record(cls.portable.__name__, request.refusal)
            return request.twin
        layer: Any = object.__new__(cls)
        request.build(layer, cls.vendor)
        return layer

    def __instancecheck__(cls, instance: object) -> bool:
        stands_for_portable = "portable" in vars(cls) and isinstance(instance, cls.portable)
        return stands_for_portable or super().__instancecheck__(instance)


@functools.cache
def guarded(vendor: Any, portable: Any, module: str) -> type:
    """A class for `Backend.layer`, shown as part of `module`, from one that follows Paddle's."""
    name = portable.__name__
    if name == "Linear":
        return vendor  # it has no keyword of ours, and no split

    class Guarded(vendor, metaclass=_Choosing):
        _completes_bias = False

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            request = _ConstructorCall(vendor, portable, args, kwargs)
            if refusal := request.refusal:
                raise BackendError(
                    f"{type(self).__name__} derives from the vendor's {name}, and "
                    f"{refusal.reason}. {refusal.remedy} Or set VENDOR_LAYERS_BACKEND=native."
                )
            request.build(self, vendor)

        def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
            peers = self._twin._peers
            if refusal := _refuse_input(self._twin, name, x, kwargs.get("sequence_length")):
                peers.dispatcher.fallbacks.record(name, refusal)
                return self._twin.forward(x, **kwargs)
            peers.dispatcher.calls[name] += 1
            if peers.degree == 1:
                return super().forward(x)
            takes, gives = _placements(self._twin, name)  # the graph cannot show the vendor's
            return declared(self._product(declared(x, peers, takes, takes)), peers, UNKNOWN, gives)

        def _product(self, x: Tensor) -> Tensor:
            bias, peers = self.bias, self._twin._peers
            if not self._completes_bias or has_partial_gradient(bias):
                return super().forward(x)
            # The vendor leaves this gradient to Paddle's hooks; ours is complete without them.
            parameters.parameter_table(self)["bias"] = collectives.copy_to(bias, peers.comm)
            try:
                return super().forward(x)
            finally:
                parameters.parameter_table(self)["bias"] = bias

    functools.update_wrapper(Guarded.__init__, portable.__init__, assigned=())  # its signature
    Guarded.vendor, Guarded.portable = vendor, portable
    Guarded.__name__ = Guarded.__qualname__ = vendor.__name__
    Guarded.__module__ = module
    return Guarded
