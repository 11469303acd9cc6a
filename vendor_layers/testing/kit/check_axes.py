"""Each further axis of the mesh, on the ranks that are otherwise the tensor group."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer

from vendor_layers import lora, mpu, ops
from vendor_layers.core import quant_formats
from vendor_layers.layers.expert_parts import STACKS
from vendor_layers.layers.experts import MixtureOfExperts
from vendor_layers.layers.grid import ColumnParallelLinear2D, RowParallelLinear2D
from vendor_layers.layers.linear import Linear
from vendor_layers.mesh.axes import current_mesh
from vendor_layers.mesh.degrees import Degrees
from vendor_layers.mesh.records import splits_of
from vendor_layers.ops.declaration import Draw
from vendor_layers.paddle_internals.layers import named_layers
from vendor_layers.quantization import quantize
from vendor_layers.testing.kit.case_run import CaseRun, NotApplicable

_WIDTH = 256  # each rank's features: the least that Ascend's fused kernels take
_MICRO_BATCHES = 3


def use_mesh_for(subject: str, degree: int) -> None:
    """Every rank calls this before each case."""
    least_factor = next((n for n in range(2, degree + 1) if degree % n == 0), 1)
    wanted = {
        "context_parallel": Degrees(context=degree),
        "expert_parallel": Degrees(expert=degree),
        "pipeline_parallel": Degrees(pipeline=degree),
        "tp_2d": Degrees(degree, tp_y=least_factor),
    }.get(subject, Degrees(degree))
    if current_mesh().degrees != wanted:
        mpu.destroy_model_parallel()
        mpu.initialize_model_parallel(
            wanted.tensor,
            wanted.pipeline,
            context_parallel_size=wanted.context,
            expert_parallel_size=wanted.expert,
            tp_y=wanted.tp_y,
        )


def _size(case_run: CaseRun, each: int) -> int:
    ranks = current_mesh().degrees.least_ranks
    if ranks == 1:
        raise NotApplicable("an axis of the mesh needs two ranks")
    return each * ranks + case_run.variant.endswith("uneven")


def _own(whole: np.ndarray, parameter: Any) -> np.ndarray:
    for shard in (split.shard for split in splits_of(parameter)):
        places = np.concatenate([np.arange(*span) for span in shard.ranges])
        whole = whole.take(places, shard.layout.axis)
    return whole


def _give(case_run: CaseRun, layer: nn.Layer, wholes: Mapping[str, np.ndarray]) -> None:
    layer.to(dtype=case_run.dtype)
    for name, parameter in layer.named_parameters():
        parameter.set_value(case_run.tensor(_own(wholes[name], parameter)))


def _compare_gradients(
    case_run: CaseRun, layer: nn.Layer, wholes: Mapping[str, np.ndarray]
) -> None:
    for name, parameter in layer.named_parameters():
        case_run.compare(f"gradient of {name}", parameter.grad, _own(wholes[name], parameter))


def _check_context(case_run: CaseRun) -> None:
    variant, length = case_run.variant, _size(case_run, 8)
    key_heads = _size(case_run, 1) if variant == "plain" else 1
    wholes = [
        case_run.values(2, length, heads, 64) for heads in (3 * key_heads, key_heads, key_heads)
    ]
    ids = (
        np.arange(length) // np.array([[length - 3], [5]]) if variant == "ring_documents" else None
    )
    mask = case_run.values(2, 1, length, length) > -0.5 if variant == "ring_mask" else None
    window = 11 if variant == "ring_window" else None
    reference = ops.declarations()["packed_attention"].reference
    wanted, gradients = reference(*wholes, True, mask, None, ids, window)
    grad, own = case_run.values(*wanted.shape), mpu.get_batch_on_this_cp_rank
    inputs = [case_run.tensor(own(whole), trained=True) for whole in wholes]
    query, key, value = inputs
    out = ops.attention(
        query,
        key,
        value,
        causal=True,
        mask=None if mask is None else paddle.to_tensor(mask),
        segment_ids=None if ids is None else paddle.to_tensor(own(ids)),
        window=window,
        group=mpu.get_context_parallel_group(),
        method="ring" if variant.startswith("ring") else "ulysses",
    )
    out.backward(case_run.tensor(own(grad)))
    case_run.compare("output", out, own(wanted))
    for name, x, whole in zip(("query", "key", "value"), inputs, gradients(grad), strict=True):
        case_run.compare(f"gradient of the {name}", x.grad, own(whole))


def _dense_swiglu(
    x: np.ndarray, grad: np.ndarray, ups: np.ndarray, downs: np.ndarray
) -> tuple[Any, ...]:
    """Of one expert or a stack. The output, and the gradient of each other argument."""
    inner, of_swiglu = ops.declarations()["swiglu"].reference(x @ ups)
    dup = of_swiglu(grad @ downs.swapaxes(-1, -2))[0]
    return inner @ downs, dup @ ups.swapaxes(-1, -2), x.T @ dup, inner.swapaxes(-1, -2) @ grad


def _dense_experts(
    x: np.ndarray, grad: np.ndarray, router: np.ndarray, *weights: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Likewise, with two experts for each token. After the stacks may come a shared expert's."""
    scores = np.exp(x @ router.T)
    shares = scores / scores.sum(1, keepdims=True)
    chosen = shares >= np.sort(shares, 1)[:, -2:-1]
    factors = (shares * chosen).T[..., None]
    each, dxs, *dweights = _dense_swiglu(x, factors * grad, *weights[:2])
    dshares = (each * grad).sum(2).T * chosen
    dscores = shares * (dshares - (shares * dshares).sum(1, keepdims=True))
    out, dx, *dshared = _dense_swiglu(x, grad, *weights[2:]) if weights[2:] else (0, 0)
    out, dx = out + (factors * each).sum(0), dx + dscores @ router + dxs.sum(0)
    return out, dx, dscores.T @ x, *dweights, *dshared


def _in_nf4(weight: np.ndarray) -> np.ndarray:
    if weight.ndim == 3:
        return np.stack(list(map(_in_nf4, weight)))
    codes, scales = quant_formats.encode("nf4", weight.T.astype("float32"))
    return quant_formats.decode("nf4", codes, scales).T.astype("float64")


def _adapt(layer: nn.Layer, wholes: dict[str, np.ndarray], draw: Draw) -> dict[str, np.ndarray]:
    """Quantise it and adapt its stacks. `wholes` become what it computes with."""
    lora.attach(quantize(layer, "nf4"), [f"experts.{stack}" for stack in STACKS], 4, 4)
    wholes |= {name: _in_nf4(whole) for name, whole in wholes.items() if "_proj" in name}
    factors: dict[str, np.ndarray] = {}
    for stack in STACKS:
        count, inputs, outputs = wholes[f"experts.{stack}"].shape
        down, up = draw(count, inputs, 4, scale=0.25), draw(count, 4, outputs, scale=0.25)
        factors |= {f"experts.lora_A_{stack}": down, f"experts.lora_B_{stack}": up}
        wholes[f"experts.{stack}"] += down @ up
    for name, parameter in layer.named_parameters():
        if name in factors:
            parameter.set_value(_own(factors[name], parameter).astype("float32"))
    return factors


def _check_experts(case_run: CaseRun) -> None:
    """The variants "all_gather" and "adapted" have padding and a shared expert too."""
    variant, data = case_run.variant, mpu.get_data_parallel_world_size()
    is_full, gathers = variant in ("all_gather", "adapted"), variant == "all_gather"
    count, tokens = _size(case_run, 2) + gathers, _size(case_run, 8 * data) + gathers
    draw, shapes = case_run.drawing_alike(), dict(zip(STACKS, [(32, 48), (24, 32)], strict=True))
    x, grad = draw(tokens, 32), draw(tokens, 32)
    is_real = np.arange(tokens) % 5 > 0 if is_full else np.ones(tokens, bool)
    options: dict[str, Any] = {"dispatcher": "all_gather" if gathers else "all_to_all"}
    options |= {"normalize": False, "shared_intermediate_size": 24 * is_full}
    layer = MixtureOfExperts(32, 24, count, **options)
    sizes: dict[str, tuple[int, ...]] = {"gate.weight": (count, 32)}
    sizes |= {f"experts.{stack}": (count, *shape) for stack, shape in shapes.items()}
    sizes |= {f"shared_expert.{stack}.weight": shapes[stack] for stack in STACKS if is_full}
    wholes = {name: draw(*shape, scale=0.25) for name, shape in sizes.items()}
    _give(case_run, layer, wholes)
    factors = _adapt(layer, wholes, draw) if variant == "adapted" else {}
    wanted, dx, *found = _dense_experts(x * is_real[:, None], grad, *wholes.values())
    gradients = {name: total / data for name, total in zip(wholes, found, strict=True)}

    def own(rows: np.ndarray) -> np.ndarray:
        return np.array_split(rows, data)[mpu.get_data_parallel_rank()]

    reducer = mpu.GradientReducer(layer, broadcast=not factors)  # Ascend cannot copy codes
    mine = case_run.tensor(own(x), trained=True)
    case_run.expect("grouped_matmul", *["quantized_matmul"] * bool(factors))
    out = layer(mine, paddle.to_tensor(own(is_real)) if is_full else None)[0]
    out.backward(case_run.tensor(own(grad)))
    reducer.finish()
    case_run.compare("output", out, own(wanted))
    case_run.compare("input gradient", mine.grad, own(dx))
    if not factors:
        _compare_gradients(case_run, layer, gradients)
    for stack in STACKS if factors else ():
        names, whole = [f"lora_{side}_{stack}" for side in "AB"], gradients[f"experts.{stack}"]
        down, up = (factors[f"experts.{name}"].swapaxes(1, 2) for name in names)
        for name, values in zip(names, (whole @ up, down @ whole), strict=True):
            factor = getattr(layer.experts, name)
            expected = _own(values, factor)
            case_run.compare(f"gradient of {name}", factor.grad, expected, dtype="float32")


def _check_grid(case_run: CaseRun) -> None:
    rows, width = _size(case_run, 4), _size(case_run, _WIDTH)
    x, grad = case_run.values(rows, width), case_run.values(rows, width)
    first, second = (case_run.values(width, width, scale=2**-4) for _ in range(2))
    layers = nn.Sequential(ColumnParallelLinear2D(width, width), RowParallelLinear2D(width, width))
    _give(case_run, layers, {"0.weight": first, "1.weight": second})
    mine = case_run.tensor(x, trained=True)
    case_run.expect("all_gather_matmul", "matmul_reduce_scatter")
    out = mpu.gather_from_2d_parallel_region(layers(mpu.scatter_to_2d_parallel_region(mine)))
    out.backward(case_run.tensor(grad))
    case_run.compare("output", out, x @ first @ second)
    case_run.compare("input gradient", mine.grad, grad @ second.T @ first.T)
    gradients = {"0.weight": x.T @ grad @ second.T, "1.weight": first.T @ x.T @ grad}
    _compare_gradients(case_run, layers, gradients)


def _check_pipeline(case_run: CaseRun) -> None:
    case_run.dispatcher.require_training()  # or only the last stage would learn of it
    is_v, variant = case_run.variant == "dualpipev", case_run.variant
    count = _size(case_run, 1 + is_v)
    parts = count + 1 if is_v else _MICRO_BATCHES
    rows = [2 if variant in ("plain", "uneven") else 1 + n % 3 for n in range(parts)]
    x, grad = (case_run.values(sum(rows), 16) for _ in range(2))
    weights = {f"{n}.weight": case_run.values(16, 16, scale=0.25) for n in range(count)}
    model = PipelineLayer(
        [LayerDesc(Linear, 16, 16, bias_attr=False) for _ in range(count)],
        loss_fn=lambda out, factors: (out.astype("float32") * factors).sum() * parts,
        use_dualpipev=is_v,
    )
    own = nn.LayerDict({name: layer for name, layer in named_layers(model) if name.isdigit()})
    _give(case_run, own, weights)
    if variant == "frozen" and "0" in own:
        own.pop("0").weight.stop_gradient = True
    cuts = np.cumsum(rows)[:-1]
    inputs = [case_run.tensor(part) for part in np.split(x, cuts)]
    factors = [paddle.to_tensor(part.astype("float32")) for part in np.split(grad, cuts)]
    mpu.pipeline_schedule(model, parts).forward_backward_pipeline([inputs, factors], None)
    seen, gradients = [x], {}
    for weight in weights.values():
        seen.append(seen[-1] @ weight)
    for (name, weight), before in reversed([*zip(weights.items(), seen, strict=False)]):
        gradients[name], grad = before.T @ grad, grad @ weight.T
    _compare_gradients(case_run, own, gradients)


CHECKS: dict[str, Callable[[CaseRun], None]] = {
    "context_parallel": _check_context,
    "expert_parallel": _check_experts,
    "pipeline_parallel": _check_pipeline,
    "tp_2d": _check_grid,
}
