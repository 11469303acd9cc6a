"""Random layouts through chains of degrees, against slices that NumPy works out."""

import dataclasses
import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from checkpoint_files import expected_shard, succeeds, write_whole
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

from vendor_layers.checkpoint.formats.native import manifest
from vendor_layers.checkpoint.formats.read_plan import plan
from vendor_layers.checkpoint.formats.reader import Reader
from vendor_layers.checkpoint.formats.stored import Piece, Stored
from vendor_layers.checkpoint.offline import resharding
from vendor_layers.core.layout import Layout, Shard

DEGREES = st.integers(1, 7)


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=3))
    if not shape or draw(st.integers(0, 5)) == 5:
        return Layout(tuple(shape))
    axis = draw(st.integers(0, len(shape) - 1))
    granularity, kv_heads = draw(st.integers(1, 3)), draw(st.none() | st.integers(1, 3))
    counts = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    parts = tuple(count * granularity * (kv_heads or 1) for count in counts)
    shape[axis] = sum(parts)
    return Layout(tuple(shape), axis, parts, granularity, kv_heads)


def counting(layout, dtype):
    return np.arange(math.prod(layout.shape)).astype(dtype).reshape(layout.shape)


def stored_at(layout, degree):
    degree = 1 if layout.axis is None else degree
    pieces = tuple(Piece.of(layout, degree, rank, f"file{rank}") for rank in range(degree))
    return Stored("w", "int32", layout, degree, pieces)


@settings(max_examples=300)
@given(layouts(), DEGREES, DEGREES, st.integers(-2, 2))
def test_the_planned_byte_ranges_are_exactly_the_shard(layout, source, degree, other_axis):
    whole, target = counting(layout, "int32"), layout
    if 0 <= other_axis < len(layout.shape) and other_axis != layout.axis:
        target = Layout(layout.shape, other_axis)
    for rank in range(degree):
        expected = expected_shard(whole, target, degree, rank)
        found, fetched = np.full(expected.shape, -1, "int32"), 0
        for copy in plan(stored_at(layout, source), Shard(target, degree, rank)):
            data = expected_shard(whole, layout, source, copy.piece.rank).tobytes()
            starts, length = copy.byte_ranges(4)
            block = b"".join(data[start : start + length] for start in starts)
            found[copy.target] = np.frombuffer(block, "int32").reshape(copy.shape)
            fetched += len(block)
        np.testing.assert_array_equal(found, expected)
        assert fetched == expected.nbytes


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(layouts(), st.sampled_from(["uint8", "float16", "int64"])), min_size=1, max_size=4
    ),
    st.lists(DEGREES, min_size=2, max_size=4),
    st.sampled_from([1, 64, 1 << 20]),
)
def test_every_shard_is_its_slice_along_a_chain_of_degrees(drawn, chain, chunk):
    tensors = {
        f"t{i}": (layout, counting(layout, dtype)) for i, (layout, dtype) in enumerate(drawn)
    }
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.object(resharding, "CHUNK", chunk),
        mock.patch("os.fsync"),
    ):
        source = write_whole(Path(name) / "start", tensors)
        for step, degree in enumerate(chain):
            target = Path(name) / str(step)
            succeeds("reshard", source, target, "--degree", degree)
            contents = manifest.read(source)
            for rank in range(degree):
                file = target / ("model" if degree == 1 else f"model-rank{rank:05d}")
                file = file.with_suffix(".safetensors")
                written, reader = load_file(file) if file.exists() else {}, Reader(contents)
                for key, (layout, whole) in tensors.items():
                    expected = expected_shard(whole, layout, degree, rank)
                    read = reader.read(contents.tensors["model"][key], Shard(layout, degree, rank))
                    np.testing.assert_array_equal(read, expected, strict=True)
                    if layout.axis is not None or rank == 0:
                        np.testing.assert_array_equal(written[key], expected, strict=True)
                reader.settle([reader.shares])
            source = target


@settings(max_examples=40)
@given(layouts(), DEGREES)
def test_the_ranks_shares_of_a_checksum_add_up_without_another_read(layout, degree):
    with tempfile.TemporaryDirectory() as name, mock.patch("os.fsync"):
        folder = write_whole(Path(name) / "c", {"w": (layout, counting(layout, "int32"))})
        contents = manifest.read(folder)
        readers = [Reader(contents) for _ in range(degree)]
        for rank, reader in enumerate(readers):
            reader.read(contents.tensors["model"]["w"], Shard(layout, degree, rank))
    for reader in readers:  # the files have gone, so another read would fail
        assert reader.settle(other.shares for other in readers) is None


# Four query heads and two key-value heads, of width 2.
SEPARATE = Layout((8, 16), 1, (8, 4, 4), granularity=2, kv_heads=2)
GROUPED = Layout((8, 16), 1, granularity=8)


@pytest.mark.parametrize(
    ("layout", "columns"),
    [
        (SEPARATE, [[0, 1, 2, 3, 8, 9, 12, 13], [4, 5, 6, 7, 10, 11, 14, 15]]),
        (SEPARATE, [[0, 1, 8, 9, 12, 13], [2, 3, 8, 9, 12, 13], [4, 5, 6, 7, 10, 11, 14, 15]]),
        (GROUPED, [list(range(8)), list(range(8, 16))]),
    ],
)
def test_fused_qkv_and_its_bias_split_by_their_declared_order(tmp_path, layout, columns):
    values = np.arange(16, dtype="float32")
    bias = dataclasses.replace(layout, shape=(16,), axis=0)
    write_whole(tmp_path / "a", {"w": (layout, np.tile(values, (8, 1))), "b": (bias, values)})
    succeeds("reshard", tmp_path / "a", tmp_path / "b", "--degree", len(columns))
    for rank, expected in enumerate(columns):
        shard = load_file(tmp_path / "b" / f"model-rank{rank:05d}.safetensors")
        assert (shard["w"].tolist(), shard["b"].tolist()) == ([expected] * 8, expected)


def test_a_rank_needs_only_the_source_ranks_that_overlap_it():
    layout = Layout((12, 2), 0)
    copies = plan(stored_at(layout, 4), Shard(layout, 3, 1))
    assert [(c.piece.rank, *c.byte_ranges(4)) for c in copies] == [(1, [8], 16), (2, [0], 16)]
