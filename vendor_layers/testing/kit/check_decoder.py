"""A backend's part in `generate`: a whole decoder, and the choice of tokens."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from vendor_layers.backend import Rotation, TokenRule
from vendor_layers.mesh.parallel_group import ParallelGroup
from vendor_layers.ops.declaration import TOLERANCES
from vendor_layers.testing.kit.case_run import CaseRun
from vendor_layers.testing.kit.cases import RANDOM
from vendor_layers.testing.kit.decoder_reference import logits_of
from vendor_layers.testing.kit.decoder_samples import OPTIONS, Bfloat16, Design, shards_of

_FORMS = ("float32", "bfloat16", "int8", "nf4")
_LEAST_MARGIN = 0.03  # between routers' scores, so that no rounding picks another expert
# How many ids each text gets in each call. A text with none sits that call out.
Calls = Sequence[Sequence[int]]
_USUAL: Calls = ((1, 0, 0), (1, 5, 18), (1, 1, 1), (0, 2, 1))
_CALLS: dict[str, Calls] = {
    "many": ((1,) * 19, (2,) * 11 + (0,) * 8, (1,) * 19),
    "long": ((3, 530), (140, 1), (1, 3)),
}


def _tensors(case_run: CaseRun, part: Any) -> Any:
    if isinstance(part, np.ndarray):
        dtype = "bfloat16" if isinstance(part, Bfloat16) else part.dtype.name
        return case_run.tensor(np.asarray(part), dtype=dtype.replace("float64", "float32"))
    if not isinstance(part, tuple | list):
        return part
    members = [_tensors(case_run, member) for member in part]
    return members if isinstance(part, list) else type(part)(*members)


def _design(case_run: CaseRun) -> Design:
    choose, words = case_run.choose, case_run.variant.split("_")
    if case_run.variant == RANDOM:
        sizes = choose(64, 192, 13, 70), choose(64, 320, 7, 45), choose(16, 64, 4, 22)
        options = [name for name in OPTIONS if choose(True, False)]
        return Design(choose(*_FORMS), options, *sizes, choose(1, 130, 259))
    design = Design(next((form for form in _FORMS if form in words), "float32"), words)
    return design._replace(hidden=77, inner=45, head_width=6) if "unaligned" in words else design


def _run(case_run: CaseRun, design: Design, calls: Calls) -> None:
    case_run.running = design
    pairs = np.arange(design.head_width // 2)
    rotations = [  # each text has its own, and the second of them turns half of a head
        [Rotation(0.7**pairs / (1 + text), 1.1), Rotation(0.5 ** pairs[::2])]
        for text in range(len(calls[0]))
    ]
    margin = 0.0
    while margin < _LEAST_MARGIN:
        shards = shards_of(design, seed := case_run.next_seed(), case_run.degree)
        draw = np.random.default_rng(seed).integers
        texts = [draw(design.words * case_run.degree, size=n).tolist() for n in np.sum(calls, 0)]
        pairs_of_text = zip(texts, rotations, strict=True)
        expected = [logits_of(shards, case_run.rank, *pair) for pair in pairs_of_text]
        margin = min(margin for _, margin in expected)
    if "nan" in design.options:  # the last product of all, since routers must not see it
        shards[0].blocks[-1].mlp_norm.weight[5] = np.nan
        expected = [(logits * np.nan, 0) for logits, _ in expected]
    comm = case_run.communicator() if case_run.degree > 1 else None
    decoder = case_run.dispatcher.attempt(
        "decoder", _tensors(case_run, shards[case_run.rank]), comm
    )
    if decoder is None if comm is None else ParallelGroup().on_any_rank(decoder is None, "decoder"):
        return
    is_rounded = design.form in ("int8", "nf4")
    case_run.tolerance = max(case_run.tolerance, TOLERANCES["float16"] * is_rounded)
    caches, lengths = list(map(decoder.new_cache, rotations)), np.zeros(len(texts), int)
    for counts in calls:
        rows, ends = np.flatnonzero(counts), lengths + counts
        ids = [texts[row][lengths[row] : ends[row]] for row in rows]
        logits = decoder.extend([caches[row] for row in rows], ids)
        wanted = np.stack([expected[row][0][ends[row] - 1] for row in rows])
        case_run.compare(f"logits after {ends.tolist()} tokens", logits, wanted)
        lengths = ends


def check_decoder(case_run: CaseRun) -> None:
    case_run.require_claimed()
    tolerance = case_run.tolerance
    for _ in range((40 if case_run.thorough else 8) if case_run.variant == RANDOM else 1):
        _run(case_run, _design(case_run), _CALLS.get(case_run.variant.split("_")[-1], _USUAL))
        case_run.tolerance = tolerance


def _rule(case_run: CaseRun, vocabulary: int, chance: np.random.Generator) -> TokenRule:
    choose, is_greedy = case_run.choose, case_run.variant == "greedy"
    seen, banned = (
        chance.permutation(vocabulary)[: choose(0, 3, vocabulary // 2)].tolist() for _ in range(2)
    )
    return TokenRule(
        0.0 if is_greedy else choose(1.0, 0.3, 5.0, 1e-30),
        *(choose(0, 1, 7, 50, 10**6), choose(1.0, 0.87, 0.31, 0.0), choose(0.0, 0.11, 1.0)),
        *(choose(1.3, 0.6), seen, banned, int(chance.integers(2**63))),
    )


def check_choice(case_run: CaseRun) -> None:
    case_run.require_claimed()
    chance = np.random.default_rng(case_run.next_seed())
    for vocabulary, _ in itertools.product((1, 7, 64, 131, 5003), range(4)):
        values = case_run.values(6, vocabulary, scale=3).astype("float32")
        values[1], values[2, : vocabulary // 2] = values[1].round(), -np.inf  # ties, and a mask
        if case_run.variant == "not_finite":
            values[3, chance.integers(vocabulary)], values[4, -1], values[5] = (
                np.nan,
                np.inf,
                -np.inf,
            )
        rules = {row: _rule(case_run, vocabulary, chance) for row in (5, 1, 2, 3, 4)}
        case_run.running = f"{vocabulary} logits"
        found = case_run.dispatcher.attempt("choose_tokens", paddle.to_tensor(values), rules)
        wanted = [rule.choose(values[row]) for row, rule in rules.items()]
        if found is not None and list(found) != wanted:
            case_run.problems.append(f"of {vocabulary} tokens it chose {found}, not {wanted}")
