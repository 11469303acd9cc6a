"""Which stored tensors answer to a model's, and which way round they lie. For load and export."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vendor_layers.checkpoint.formats.huggingface import experts
from vendor_layers.checkpoint.formats.huggingface import folder as huggingface
from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.stored import Contents, Stored, some
from vendor_layers.checkpoint.formats.values import layout_of
from vendor_layers.core.layout import Layout
from vendor_layers.errors import CheckpointError, UsageError

Rename = Mapping[str, str] | Callable[[str], str] | None
Transpose = bool | str | Iterable[str] | Mapping[str, bool] | None
_Shapes = list[tuple[int, ...]]

# A model's own ending for a name, and the one that published files may have instead.
_OTHER_ENDINGS = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "lm_head.weight": "embed_out.weight",
    "lm_head.decoder.bias": "lm_head.bias",
    "predictions.decoder.bias": "predictions.bias",
    "._mean": ".running_mean",
    "._variance": ".running_var",
}
# These architectures keep these layers as [in, out], in a class that transformers calls Conv1D.
_UPRIGHT_TYPES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_UPRIGHT_LAYER = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
_EMBEDDING = re.compile(
    r"(^|\.)(shared|embed_tokens|tokens_embed|embed_in|wte|w|(word_|tok_)?embeddings)\.weight$"
)
_HEAD = re.compile(
    r"(^decoder|(^|\.)((generator_)?lm_head|(lm_head|predictions)\.decoder|vocab_projector|embed_out"
    r"|proj_out|output_projection|pred_layer\.proj))\.weight$"
)
_COMPUTED = re.compile(r"\.(inv_freq|position_ids|num_batches_tracked|attn\.(masked_)?bias)$")


@dataclass(frozen=True)
class TensorRequest:
    """A model's tensor. `is_linear` is None if a checkpoint has not recorded it."""

    names: Sequence[str]
    layout: Layout
    is_linear: bool | None


@dataclass(frozen=True)
class Source:
    """`stored` is its one part, or the `parts` of a fused layer or a stack, as one tensor."""

    stored: Stored
    parts: tuple[Stored, ...]
    is_transposed: bool = False
    is_by_tie: bool = False


def is_head(name: str) -> bool:
    return _HEAD.search(name) is not None


def is_table(name: str) -> bool:
    """Whether it has a row for each token."""
    return is_head(name) or _EMBEDDING.search(name) is not None


def may_be_upright(name: str) -> bool:
    """Whether transformers keeps a linear layer's weight of this name as `[in, out]` in GPT-2."""
    return _UPRIGHT_LAYER.search(name) is not None


def is_computed(name: str) -> bool:
    """Whether it is one of the tables in published files that models now make for themselves."""
    return _COMPUTED.search(name) is not None


def renamed(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """Each of `names`, under what `rename` calls it."""
    if rename is None:
        return {name: name for name in names}
    if isinstance(rename, Mapping):
        rename = _substitution(rename, names := list(names))
    elif not callable(rename):
        raise UsageError(f"rename takes a dict or a function of a name, not {rename!r}.")
    found: dict[str, str] = {}
    for name in names:
        if found.setdefault(new := rename(name) or name, name) != name:
            raise UsageError(f"rename gives both {found[new]} and {name} the name {new}.")
    return found


def _substitution(rules: Mapping[str, str], names: list[str]) -> Callable[[str], str]:
    def rename(name: str) -> str:
        if name in rules:
            return rules[name]
        for pattern, replacement in patterns.items():
            name = re.sub(pattern, replacement, name)
        return name

    patterns = {key: value for key, value in rules.items() if key not in names}
    current = names
    for pattern, replacement in patterns.items():
        try:
            results = [re.subn(pattern, replacement, name) for name in current]
        except (re.error, TypeError) as error:
            raise UsageError(f"rename has the faulty rule {pattern!r}: {error}.") from error
        if not any(count for _, count in results):
            raise UsageError(
                f"rename's {pattern!r} matches no stored name, such as {some(names, 3)}. Its keys "
                "are stored names or regular expressions for them, and its values are the model's."
            )
        current = [name for name, _ in results]
    return rename


def with_base_prefix(stored: Collection[str], wanted: Collection[str]) -> Callable[[str], str]:
    """A bare model's names and those of one with a head differ by one prefix, such as `bert.`.

    Returns the function from a wanted name to the stored one. It takes the prefix that finds the
    most names, and none if two find equally many.
    """
    missing, spare = set(wanted) - set(stored), set(stored) - set(wanted)
    found: dict[tuple[str, bool], dict[str, str]] = {}
    for longer, shorter, is_stored in ((spare, missing, True), (missing, spare, False)):
        for name in longer:
            prefix, _, rest = name.partition(".")
            if rest in shorter:
                pair = {rest: name} if is_stored else {name: rest}
                found.setdefault((prefix, is_stored), {}).update(pair)
    most = max(map(len, found.values()), default=0)
    best = [pairs for pairs in found.values() if len(pairs) == most]
    chosen = best[0] if len(best) == 1 else {}
    return lambda name: chosen.get(name, name)


def spellings_of(name: str) -> list[str]:
    """A model's own name for a tensor, and those that published files may have instead."""
    endings = _OTHER_ENDINGS.items()
    others = [name.removesuffix(own) + other for own, other in endings if name.endswith(own)]
    mixtrals = re.sub(r"(^|\.)mlp(?=\.(gate|experts)\.)", r"\1block_sparse_moe", name)
    return [name, *others, *[mixtrals] * (mixtrals != name)]


def _published_names(need: TensorRequest) -> list[str]:
    """Every name under which a published folder may hold the tensor, or a part of it."""
    ways = experts.spellings(need.names[0], need.layout)
    names = [*need.names, *(name for way in ways for parts in way for name in parts)]
    fused = [part for name in need.names for part in huggingface.parts_of(name)]
    return [form for name in names for form in spellings_of(name)] + fused


def _rules(transpose: Transpose) -> dict[str, bool]:
    if transpose is None or isinstance(transpose, bool):
        return {}
    given: Any = [transpose] if isinstance(transpose, str) else transpose
    if isinstance(given, Iterable):
        rules = dict(given) if isinstance(given, Mapping) else dict.fromkeys(given, True)
        if all(isinstance(pattern, str) for pattern in rules):
            return rules
    raise UsageError(f"transpose takes a bool, name patterns, or a dict, not {transpose!r}.")


class Naming:
    """The conventions of published folders apply to every format but ours.

    Attributes:
        used: The stored names that `sources` has found.
        rules: The patterns of `transpose`. `ruled` has those that have applied.
    """

    def __init__(
        self,
        contents: Contents,
        needs: Sequence[TensorRequest],
        rename: Rename,
        transpose: Transpose,
    ) -> None:
        self._contents, self._tensors = contents, contents.tensors["model"]
        self._is_published = contents.format != manifest.FORMAT
        self._known = renamed([*self._tensors, *contents.aliases], rename)
        self._for_linear = transpose if isinstance(transpose, bool) else None
        self.rules = _rules(transpose)
        self.used: set[str] = set()
        self.ruled: set[str] = set()
        wanted = [n for need in needs for n in _published_names(need)] if self._is_published else []
        self._prefixed = with_base_prefix(self._known, wanted)
        self._are_upright = self._upright_layers(needs)
        found = {name: self._prefixed(name) for name in wanted}
        added = {new.removesuffix(name) for name, new in found.items() if new in self._known}
        prefix = added.pop() if len(added) == 1 else ""
        is_bare = prefix.endswith(".") and not any(name.startswith(prefix) for name in wanted)
        outside = {stored for name, stored in self._known.items() if not name.startswith(prefix)}
        self._outside_base = outside if is_bare else set()

    def is_task_head(self, name: str) -> bool:
        """Whether a stored tensor lies outside the base model, and the model is only that.

        A language model's head does not count: a model may lack one because it ties it.
        """
        return name in self._outside_base and not is_head(name)

    def _find(self, name: str) -> Stored | None:
        for form in spellings_of(name) if self._is_published else [name]:
            if (key := self._known.get(self._prefixed(form))) is not None:
                return self._tensors.get(self._contents.aliases.get(key, key))
        return None

    @property
    def is_tied(self) -> bool:
        """transformers 4 leaves the key out only where it is true."""
        config = self._contents.config
        return bool(config) and bool(config.get("tie_word_embeddings", True))

    @property
    def tables(self) -> list[Stored]:
        """The stored copies of the token embedding: the embedding's own first, and then heads."""
        found = [stored for name, stored in self._tensors.items() if _EMBEDDING.search(name)]
        shared = [stored for stored in found if stored.name.endswith("shared.weight")]
        if len(found) > 1 and not shared:  # several models' own
            return []
        if self.is_tied and self._contents.from_torch:
            found += [stored for name, stored in self._tensors.items() if is_head(name)]
        return shared + [stored for stored in found if stored not in shared]

    def sources(self, need: TensorRequest) -> list[Source]:
        """One for each stored tensor that answers to any of its names."""
        found: dict[str, Source] = {}
        for name in need.names:
            if (stored := self._find(name)) is not None:
                found[stored.name] = Source(stored, (stored,), self._is_transposed(need, stored))
            elif self._is_published and (
                fused := self._fused(need, name) or self._stacked(need, name)
            ):
                found[name] = fused
        sources = list(found.values()) or self._by_tie(need)
        for source in sources:
            for part in source.parts:
                self.used |= {part.name, *(part.encoding or {}).get("tensors", {}).values()}
        return sources

    def _fused(self, need: TensorRequest, name: str) -> Source | None:
        names = huggingface.parts_of(name)
        parts = [part for part in map(self._find, names) if part is not None]
        if not names or len(parts) < len(names):
            return None
        if len(need.layout.parts) != len(parts):
            raise CheckpointError(
                f"{name} stands for {', '.join(names)}, but its layer does not "
                f"declare {len(parts)} fused parts. Build it with output_sizes."
            )
        shapes = [layout_of(part).shape for part in parts]
        expected: _Shapes = [(need.layout.shape[0], size) for size in need.layout.parts]
        is_transposed = self._orientation(need, parts[0], shapes, expected)
        axis = 0 if is_transposed else len(need.layout.shape) - 1
        return Source(huggingface.fuse(name, parts, axis), tuple(parts), is_transposed)

    def _stacked(self, need: TensorRequest, name: str) -> Source | None:
        for way in experts.spellings(name, need.layout):
            found = [[part for part in map(self._find, names) if part] for names in way]
            if list(map(len, found)) == list(map(len, way)):
                first, (_, rows, columns) = found[0][0], need.layout.shape
                matrix = TensorRequest(need.names, Layout((rows, columns // len(way[0]))), True)
                is_transposed = self._is_transposed(matrix, first)
                stored = experts.stack(name, found, 1 if is_transposed else 2)
                return Source(stored, tuple(p for parts in found for p in parts), is_transposed)
        return None

    def _by_tie(self, need: TensorRequest) -> list[Source]:
        """A published folder holds one copy of what its configuration ties."""
        is_embedding = any(map(_EMBEDDING.search, need.names))
        if not (is_embedding or (self.is_tied and any(map(is_head, need.names)))):
            return []
        tables = self.tables[:1] if self._contents.config else []
        if tables and need.is_linear is None:
            return [Source(t, (t,), self._is_transposed(need, t), True) for t in tables]
        return [Source(table, (table,), bool(need.is_linear), True) for table in tables]

    def _upright_layers(self, needs: Sequence[TensorRequest]) -> bool | None:
        """Whether layers with GPT-2's names lie as its do. Other architectures use them too."""
        votes = set()
        for need in needs:
            stored = self._find(need.names[0]) if need.is_linear else None
            if stored and may_be_upright(stored.name) and len({*need.layout.shape}) == 2:
                votes.add(stored.layout.shape == need.layout.shape)
        model_type = self._contents.config.get("model_type")
        if model_type in _UPRIGHT_TYPES:
            return True
        return votes.pop() if len(votes) == 1 else False if model_type else None

    def _is_transposed(self, need: TensorRequest, stored: Stored) -> bool:
        shape = layout_of(stored).shape
        if self._is_published and experts.is_stack(need.names[0], need.layout):
            need, shape = TensorRequest(need.names, Layout(need.layout.shape[1:]), True), shape[1:]
        return self._orientation(need, stored, [shape], [need.layout.shape])

    def _orientation(
        self, need: TensorRequest, stored: Stored, shapes: _Shapes, expected: _Shapes
    ) -> bool:
        names = [*need.names, stored.name]
        for pattern, answer in self.rules.items():
            if pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names):
                self.ruled.add(pattern)
                return bool(answer) and len(need.layout.shape) == 2
        if need.is_linear is False or len(need.layout.shape) != 2:
            return False
        said = self._contents.from_torch
        if said and may_be_upright(stored.name):
            said = None if self._are_upright is None else not self._are_upright
        said = said if self._for_linear is None else self._for_linear
        if said is False or (said and need.is_linear):
            return said
        flipped = [shape[::-1] for shape in expected]
        if shapes == expected == flipped and min(expected[0]) > 1:
            raise CheckpointError(
                f"Nothing says whether {need.names[0]} is [in, out] or [out, in] in "
                f"{self._contents.folder}, and it is square. Pass transpose=True for PyTorch's "
                "linear layers or False for Paddle's, or patterns for the weights to transpose."
            )
        return shapes == flipped

    def require_fit(self, need: TensorRequest, source: Source) -> None:
        theirs = layout_of(source.stored)
        ours = need.layout.transposed if source.is_transposed else need.layout
        where = f"{source.stored.name} in {self._contents.folder}"
        if theirs.shape != ours.shape:
            may_flip = len(ours.shape) == 2 and theirs.shape == ours.shape[::-1]
            raise CheckpointError(
                f"{where} has shape {list(theirs.shape)}, but the model needs {list(ours.shape)}. "
                + (
                    f"If it only lies the other way round, pass transpose={{'{need.names[0]}': "
                    f"{not source.is_transposed}}}."
                    if may_flip
                    else "Build the model with the sizes that were saved."
                )
            )
        if theirs.axis == ours.axis and theirs.parts != ours.parts:
            raise CheckpointError(
                f"{where} has fused parts {list(theirs.parts)}, but the model declares "
                f"{list(ours.parts)}. Build the layer with the output_sizes that were saved."
            )


def require_ruled(patterns: Iterable[str], ruled: Collection[str]) -> None:
    if idle := [pattern for pattern in patterns if pattern not in ruled]:
        raise UsageError(
            f"transpose has {idle[0]!r}, which matches no tensor. Give shell patterns of whole "
            "names, such as '*.fc.weight'."
        )
