"""A backend's blocks of attention: their statistics, their share of a gradient, and dropout."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from vendor_layers.backend import AttentionOptions, AttentionResult
from vendor_layers.backend.contract import ATTENTION_BLOCKS
from vendor_layers.ops.attention import segments
from vendor_layers.ops.declaration import Axis, Choose, Draw, Family, Reference, Sample
from vendor_layers.tensors import dtype_name
from vendor_layers.testing.kit.arrays import at_least_float32, to_array
from vendor_layers.testing.kit.case_run import CaseRun
from vendor_layers.testing.kit.examine import examine
from vendor_layers.testing.kit.subject import Subject

FORWARD, BACKWARD = ATTENTION_BLOCKS
_LOWEST = -(2.0**100)  # a bias that swallows every score, in float64 too
_PLAIN: dict[str, Any] = {"batch": 2, "queries": 19, "keys": 70, "heads": 4, "key_heads": 2}
_SQUARE = {"queries": 70, "causal": True}
# What each variant changes.
_VARIANTS: dict[str, dict[str, Any]] = {
    "causal": _SQUARE,
    "scaled": {"scale": 0.1, "queries": 33, "keys": 5},
    "wider_values": {"value_width": 24},
    "blind_queries": {"mask": "bools"},
    "causal_mask": {**_SQUARE, "mask": "bools"},
    "bias": {"mask": "floats"},
    "lowest_bias": {"mask": "lowest"},
    "documents": {**_SQUARE, "lengths": (5, 47, 1, 17)},
    "window": {**_SQUARE, "window": 7},
}
_AXES = {"queries": Axis((5, 18), 1025), "keys": Axis((5, 19), 1025), "group": Axis((1, 2), 9)}


def _sample(draw: Draw, with_whole: bool, **changes: Any) -> Sample:
    given = _PLAIN | changes
    batch, queries, keys, heads, key_heads = (given[name] for name in _PLAIN)
    value_width, ids = given.get("value_width", 16), None
    bias = draw(batch, heads, queries, keys) if "mask" in given else np.zeros(1)
    masks = {
        "bools": (bias > -0.5) & (bias[..., :1] > -1),
        "floats": 3 * bias,
        "lowest": np.full((1, 1, 1, keys), _LOWEST),
    }
    if lengths := given.get("lengths"):
        ids = [np.arange(len(lengths)).repeat(np.roll(lengths, row)) for row in range(batch)]
    arguments = {
        "query": draw(batch, queries, heads, 16),
        "key": draw(batch, keys, key_heads, 16),
        "value": draw(batch, keys, key_heads, value_width),
        "mask": masks.get(given.get("mask", "")),
        "causal": given.get("causal", False),
        "scale": given.get("scale", 0.25),
        "ids": None if ids is None else np.stack(ids),
        "window": given.get("window"),
        "floor": _LOWEST * (given.get("mask") == "lowest"),
    }
    if with_whole:
        arguments["out"] = draw(batch, queries, heads, value_width)
        arguments["grad"] = draw(batch, queries, heads, value_width)
        arguments["others"] = draw(batch, queries, heads, 1)
    return Sample(arguments, constant=("mask",), wide=("mask",))


def _sized(
    with_whole: bool, draw: Draw, choose: Choose, queries: int, keys: int, group: int
) -> Sample:
    causal = choose(False, False, True) and max(queries, keys) < 300
    if causal:
        queries = keys = max(queries, keys)
    sizes = {"queries": queries, "keys": keys, "heads": 2 * group, "batch": choose(1, 2)}
    return _sample(draw, with_whole, causal=causal, **sizes, **choose({}, {}, {"mask": "bools"}))


def _by_head(x: np.ndarray, heads: int) -> np.ndarray:
    return x.repeat(heads // x.shape[2], 2).swapaxes(1, 2)


def _softmax(
    query: np.ndarray,
    key: np.ndarray,
    mask: np.ndarray | None,
    causal: bool,
    scale: float,
    ids: np.ndarray | None,
    window: int | None,
    **_: Any,
) -> tuple[np.ndarray, ...]:
    """The exponentials, with each query's peak taken out, that peak, and their sum."""
    (queries, heads), keys = query.shape[1:3], key.shape[1]
    scores = query.swapaxes(1, 2) @ _by_head(key, heads).swapaxes(2, 3) * scale
    visible = np.tri(queries, keys, 0 if causal else keys, bool)
    if window is not None:
        visible = visible & ~np.tri(queries, keys, -window, bool)
    if ids is not None:
        visible = visible & (ids[:, None, :, None] == ids[:, None, None, :])
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    scores = np.where(visible, scores, -np.inf)
    peak = scores.max(-1, keepdims=True)
    peak = np.where(peak == -np.inf, 0, peak)
    return (weights := np.exp(scores - peak)), peak, weights.sum(-1, keepdims=True)


def _attended(value: np.ndarray, floor: float, kept: Any = 1, **call: Any) -> Reference:
    """The output, and the log-sum-exp above `floor`."""
    weights, peak, total = _softmax(**call)
    out = weights * kept @ _by_head(value, weights.shape[1]) / np.maximum(total, 1)
    return (out.swapaxes(1, 2), (peak - floor + np.log(total)).swapaxes(1, 2)), tuple


def _whole(others: np.ndarray, **call: Any) -> tuple[np.ndarray, ...]:
    """The weights, the peak and the total, as if there were other keys, with higher scores too."""
    weights, peak, total = _softmax(**call)
    others = others.swapaxes(1, 2)
    higher = peak + others.clip(0)
    weights = weights * np.exp(peak - higher)
    total = weights.sum(-1, keepdims=True) + np.exp(others.clip(max=0))
    return weights / total, higher, total


def _gradients(
    value: np.ndarray, out: np.ndarray, grad: np.ndarray, kept: Any = 1, **call: Any
) -> Reference:
    query, key, weights = call["query"], call["key"], _whole(**call)[0]
    heads, mean = query.shape[2], (grad * out).sum(-1, keepdims=True).swapaxes(1, 2)
    slopes = grad.swapaxes(1, 2) @ _by_head(value, heads).swapaxes(2, 3) * kept
    slopes = weights * (slopes - mean) * call["scale"]

    def by_key_head(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        each = left.swapaxes(2, 3) @ right.swapaxes(1, 2)
        return each.reshape(len(each), key.shape[2], -1, *each.shape[2:]).sum(2).swapaxes(1, 2)

    dquery = (slopes @ _by_head(key, heads)).swapaxes(1, 2)
    return (dquery, by_key_head(slopes, query), by_key_head(weights * kept, grad)), tuple


def _arguments(call: dict[str, Any]) -> tuple[Any, ...]:
    documents = None if call["ids"] is None else segments.documents_of(call["ids"].numpy())
    given = call["causal"], call["mask"], call["scale"], documents, call["window"]
    options = AttentionOptions(*given, call.get("dropout", 0.0), call.get("seed", 0))
    return call["query"], call["key"], call["value"], options


def _run_forward(case_run: CaseRun, **call: Any) -> tuple[Tensor, Tensor] | None:
    found = case_run.dispatcher.attempt(FORWARD, *_arguments(call))
    if found is None:
        return None
    out, peak, total = found
    return out, peak - call["floor"] + total.log()


def _run_backward(case_run: CaseRun, **call: Any) -> Any:
    arrays = {name: to_array(x) if isinstance(x, Tensor) else x for name, x in call.items()}
    if call["mask"] is not None and call["mask"].dtype == paddle.bool:
        arrays["mask"] = arrays["mask"].astype(bool)
    wide = at_least_float32(dtype_name(call["query"].dtype))
    statistics = (np.ascontiguousarray(x.swapaxes(1, 2), wide) for x in _whole(**arrays)[1:])
    whole = AttentionResult(call["out"], *map(paddle.to_tensor, statistics))
    found = case_run.dispatcher.attempt(BACKWARD, *_arguments(call), whole, call["grad"])
    return None if found is None else tuple(found)


def check_block(case_run: CaseRun) -> None:
    case_run.require_claimed()
    if case_run.variant == "dropout":
        _check_dropout(case_run)
        return
    is_backward = case_run.subject == BACKWARD
    subject = Subject(
        case_run.subject,
        partial(_run_backward if is_backward else _run_forward, case_run),
        lambda variant, draw: _sample(draw, is_backward, **_VARIANTS.get(variant, {})),
        _gradients if is_backward else _attended,
        Family(
            _AXES, partial(_sized, is_backward), lambda **sizes: 4 * int(np.prod([*sizes.values()]))
        ),
        non_finite=("plain",),
        statistics=() if is_backward else (1,),
        differentiable=False,
    )
    examine(case_run, subject)


def _check_dropout(case_run: CaseRun) -> None:
    """With one-hot values the output is the weights, which shows the mask."""
    chance, tokens = 0.25, 80
    sizes = {"queries": tokens, "keys": tokens}
    call = dict(_sample(case_run.drawing(), True, **sizes, value_width=tokens).arguments)
    call["query"], call["key"] = (case_run.values(2, tokens, n, tokens, scale=0.5) for n in (4, 2))
    call |= {"scale": tokens**-0.5, "dropout": chance, "seed": 2**61 + 5}
    one_hot = np.broadcast_to(np.eye(tokens)[:, None], call["value"].shape)

    def run(function: Any, **changes: Any) -> Any:
        given = call | changes
        tensors = {n: case_run.tensor(x) for n, x in given.items() if isinstance(x, np.ndarray)}
        return function(case_run, **given | tensors)

    seeds = call["seed"], call["seed"] + 1
    shown = [run(_run_forward, value=one_hot, seed=seed) for seed in seeds]
    case_run.expect(FORWARD)
    if shown[0] is None:
        return
    kept, other = (to_array(out).swapaxes(1, 2) != 0 for out, _ in shown)
    alike = 1 - 2 * chance * (1 - chance)  # the share on which two independent masks agree
    shares = {
        "the share of the weights that is kept": (kept.mean(), 1 - chance),
        "the agreement between the masks of two seeds": ((kept == other).mean(), alike),
    }
    for axis, name in enumerate(("rows", "heads", "queries", "keys")):
        agreement = (kept == np.roll(kept, 1, axis)).mean()
        shares[f"the agreement between the masks of neighbouring {name}"] = agreement, alike
    for what, (found, wanted) in shares.items():
        if abs(found - wanted) > 0.02:  # over six standard deviations
            case_run.problems.append(f"with dropout, {what} is {found:.3f}, not about {wanted}")
    if case_run.subject == FORWARD:
        out, lse = run(_run_forward)
        wanted_out, wanted_lse = _attended(**call, kept=kept / (1 - chance))[0]
        case_run.compare("output, with the mask of an earlier call of this seed,", out, wanted_out)
        case_run.compare("log-sum-exp", lse, wanted_lse, dtype=at_least_float32(case_run.dtype))
    elif (gradients := run(_run_backward)) is None:
        case_run.problems.append(f"it has refused a call with dropout that {FORWARD} took")
    else:
        expected = _gradients(**call, kept=kept / (1 - chance))[0]
        for name, x, values in zip(("query", "key", "value"), gradients, expected, strict=True):
            case_run.compare(f"gradient of the {name}, with forward's mask,", x, values)
