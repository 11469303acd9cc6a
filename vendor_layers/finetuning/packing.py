"""Documents packed into rows. The tokens stay on the disk, and only their index is in memory."""

from __future__ import annotations

import bisect
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from vendor_layers.errors import UsageError
from vendor_layers.finetuning import reading
from vendor_layers.finetuning.recipe import USUAL_LENGTH, Recipe
from vendor_layers.finetuning.tokenizing import Encoder
from vendor_layers.models.conversations import Conversation

TRAINING, HELD_OUT = "training", "held_out"
IGNORED = -100
_TOKENS, _TOKEN_BYTES = "tokens.int32", 4
_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS = 0.1, 16_000
_WIDTH_STEP = 32  # few distinct shapes, since an accelerator may compile for each


class Batch(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray


@dataclass
class _Documents:
    """One file's. `offsets` has each one's start in the file of tokens, and the last one's end."""

    offsets: array[int]
    longest_chat: tuple[int, str] = (0, "")
    notes: list[str] = field(default_factory=list)

    def pieces(self, length: int) -> tuple[np.ndarray, np.ndarray]:
        """The start and size of each, and its document.

        A document's first token is never scored, so each piece starts with the last of the one
        before it.
        """
        offsets = np.asarray(self.offsets)
        counts = -(-(np.diff(offsets) - 1) // (length - 1))
        owners = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        starts = offsets[owners] + within * (length - 1)
        return np.stack([starts, np.minimum(length, offsets[owners + 1] - starts)], 1), owners


def _tokenized(path: Path, recipe: Recipe, encoder: Encoder, tokens: BinaryIO) -> _Documents:
    found, blank, first_blank = _Documents(array("q", [tokens.tell() // _TOKEN_BYTES])), 0, ""
    with tqdm(desc=f"Reading {path}", unit=" tokens", delay=2, leave=False, disable=None) as bar:
        for record in reading.records(path, recipe.encoding):
            if isinstance(record, Conversation):
                parts = iter([ids := encoder.conversation(record)])
                if len(ids) > found.longest_chat[0]:
                    found.longest_chat = len(ids), record.place
            else:
                parts = encoder.text(record)
            for ids in parts:
                tokens.write(ids.tobytes())
                bar.update(len(ids))
            if (end := tokens.tell() // _TOKEN_BYTES) - found.offsets[-1] > 1:
                found.offsets.append(end)
            else:
                tokens.seek(found.offsets[-1] * _TOKEN_BYTES)
                blank, first_blank = blank + 1, first_blank or record.place
    if len(found.offsets) == 1:
        raise UsageError(f"{path} has no text to learn from.")
    if blank:
        found.notes.append(f"{first_blank} has no text. {blank} such row(s) are left out.")
    return found


def _row_length(asked: int | None, longest_chat: tuple[int, str], positions: int | None) -> int:
    """A conversation is never cut, since an answer would lose its question or its end."""
    (needed, place), most = longest_chat, positions or math.inf
    if needed > most:
        raise UsageError(
            f"{place} has {needed} tokens, but the model has only {positions} positions. Shorten "
            "that conversation, or leave it out."
        )
    if asked is not None and needed > asked:
        raise UsageError(
            f"{place} has {needed} tokens, and is the longest conversation. Give --length "
            f"{needed} or more, or shorten it."
        )
    return asked or int(min(max(USUAL_LENGTH, needed), most))


def _held_out(
    owners: np.ndarray, tokens: int, share: float | None, draws: np.random.Generator
) -> np.ndarray:
    """Which pieces. Whole documents, unless there are too few of them."""
    usual = min(_HELD_OUT_SHARE, _MOST_HELD_OUT_TOKENS / tokens)
    has_few = (owners[-1] + 1) * (share or usual) < 1
    units = np.arange(len(owners)) if has_few else owners
    count = int(units[-1]) + 1
    if share is None:  # each of a few short rows may be the only one that teaches something
        chosen = int(count * usual) or int(count > owners[-1] + 1)
    else:
        chosen = max(int(round(count * share, 6)), share > 0)
    if chosen >= count:
        raise UsageError("--held-out leaves nothing to train on. Give more data, or --held-out 0.")
    return np.isin(units, draws.choice(count, chosen, replace=False))


def _rows_of(sizes: np.ndarray, length: int) -> np.ndarray:
    """Each piece goes to the fullest row that has room for it."""
    by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []
    rows, count = np.empty(len(sizes), np.int64), 0
    for piece, size in enumerate(map(int, sizes)):
        if (index := bisect.bisect_left(rooms, size)) < len(rooms):
            room = rooms[index]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[index]
        else:
            row, room, count = count, length, count + 1
        rows[piece], room = row, room - size
        if room > 1:
            if not by_room[room]:
                bisect.insort(rooms, room)
            by_room[room].append(row)
    return rows


def prepare(
    folder: Path,
    data: Path,
    held_out_data: Path | None,
    recipe: Recipe,
    encoder: Encoder,
    positions: int | None,
) -> list[str]:
    """Write the rows to `folder`. Returns what the user should be told."""
    with (folder / _TOKENS).open("wb") as tokens:
        files = [_tokenized(p, recipe, encoder, tokens) for p in (data, held_out_data) if p]
    length = _row_length(recipe.length, max(file.longest_chat for file in files), positions)
    draws, (pieces, owners) = np.random.default_rng(recipe.seed), files[0].pieces(length)
    if held_out_data is None:
        is_held_out = _held_out(owners, int(pieces[:, 1].sum()), recipe.held_out, draws)
        splits = {TRAINING: pieces[~is_held_out], HELD_OUT: pieces[is_held_out]}
    else:
        splits = {TRAINING: pieces, HELD_OUT: files[1].pieces(length)[0]}
    for name, pieces in splits.items():
        pieces = pieces[draws.permutation(len(pieces))]
        rows = _rows_of(pieces[:, 1], length)
        offsets = np.concatenate([[0], np.bincount(rows).cumsum()])
        pieces = pieces[np.argsort(rows, kind="stable")]
        np.savez(folder / f"{name}.npz", pieces=pieces, offsets=offsets, length=length)
    return [note for file in files for note in file.notes]


class Rows:
    """The rows of one split, as `prepare` wrote them."""

    def __init__(self, folder: Path, split: str) -> None:
        with np.load(folder / f"{split}.npz") as index:
            self._pieces, self._offsets = index["pieces"], index["offsets"]
            self.length = int(index["length"])
        self._tokens = folder / _TOKENS
        self._epoch, self._order = -1, np.arange(0)
        self.tokens = int(self._pieces[:, 1].sum())

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def _pieces_of(self, row: int) -> np.ndarray:
        return self._pieces[self._offsets[row] : self._offsets[row + 1]]

    def sizes(self, rows: Sequence[int]) -> list[int]:
        return [int(self._pieces_of(row)[:, 1].sum()) for row in rows]

    def of_step(self, step: int, recipe: Recipe) -> list[int]:
        """Each epoch takes every row once, in an order that depends only on it and the seed."""
        epoch, index = divmod(step - 1, math.ceil(len(self) / recipe.batch))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([recipe.seed, epoch]).permutation(len(self))
        return self._order[index * recipe.batch : (index + 1) * recipe.batch].tolist()

    def micro_batches(
        self, rows: Sequence[int], most: int, rank: int, ranks: int, least_width: int = 1
    ) -> list[Batch]:
        """One data rank's share. All ranks get as many, of one shape, filled up with padding."""
        width = min(self.length, math.ceil(max(self.sizes(rows)) / _WIDTH_STEP) * _WIDTH_STEP)
        each, own = math.ceil(len(rows) / ranks), rows[rank::ranks]
        size = math.ceil(each / most)
        shape = size, max(width, least_width)
        return [self._batch(own[start : start + size], shape) for start in range(0, each, size)]

    def _batch(self, rows: Sequence[int], shape: tuple[int, int]) -> Batch:
        batch = Batch(*(np.full(shape, filling, np.int64) for filling in (0, IGNORED, 0)))
        with self._tokens.open("rb") as file:
            for line, row in enumerate(rows):
                at = 0
                for segment, (start, size) in enumerate(self._pieces_of(row).tolist(), 1):
                    file.seek(start * _TOKEN_BYTES)
                    stored = np.frombuffer(file.read(size * _TOKEN_BYTES), np.int32)
                    batch.ids[line, at : at + size] = np.maximum(stored, ~stored)
                    labels = np.where(stored < 0, IGNORED, stored)
                    batch.labels[line, at + 1 : at + size] = labels[1:]
                    batch.segment_ids[line, at : at + size] = segment
                    at += size
        return batch
