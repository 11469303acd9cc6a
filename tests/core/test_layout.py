import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vendor_layers.core.layout import Layout

DEGREES = st.integers(1, 9)


@st.composite
def layouts(draw):
    granularity, kv_heads = draw(st.integers(1, 3)), draw(st.none() | st.integers(1, 4))
    units = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    parts = tuple(count * granularity * (kv_heads or 1) for count in units)
    shape = draw(st.lists(st.integers(1, 3), max_size=2))
    axis = draw(st.integers(0, len(shape)))
    return Layout((*shape[:axis], sum(parts), *shape[axis:]), axis, parts, granularity, kv_heads)


def numbered(layout):
    return np.arange(np.prod(layout.shape)).reshape(layout.shape)


@given(layouts().filter(lambda layout: layout.kv_heads is None), DEGREES)
def test_each_part_is_split_as_numpy_splits_its_units(layout, degree):
    starts = np.cumsum((0, *layout.parts))
    units = [np.arange(a, b).reshape(-1, layout.granularity) for a, b in itertools.pairwise(starts)]
    for rank in range(degree):
        mine = np.concatenate([np.array_split(part, degree)[rank].ravel() for part in units])
        expected = numbered(layout).take(mine, layout.axis)
        np.testing.assert_array_equal(layout.take(numbered(layout), degree, rank), expected)


@given(layouts(), DEGREES)
def test_every_index_has_one_owner_and_merging_restores_the_whole(layout, degree):
    owned = [
        index
        for rank in range(degree)
        for span, owns in zip(layout.ranges(degree, rank), layout.owns(degree, rank), strict=True)
        for index in range(*span)
        if owns
    ]
    assert sorted(owned) == list(range(sum(layout.parts)))
    shards = [layout.take(numbered(layout), degree, rank) for rank in range(degree)]
    np.testing.assert_array_equal(layout.merge(shards), numbered(layout))
    assert Layout.from_dict(layout.to_dict()) == layout


@given(st.integers(1, 5), st.integers(2, 5), DEGREES)
def test_query_heads_stay_with_their_key_value_head(kv_heads, group, degree):
    queries = kv_heads * group
    layout = Layout((queries + kv_heads,), 0, (queries, kv_heads), 1, kv_heads)
    for rank in range(degree):
        query_span, key_span = layout.ranges(degree, rank)
        needed = {head // group for head in range(*query_span)}
        assert not needed or needed == {head - queries for head in range(*key_span)}
