import pytest
from hypothesis import given
from hypothesis import strategies as st

from vendor_layers.errors import UsageError
from vendor_layers.training.buckets import plan_buckets

SIZES = st.lists(st.integers(0, 100), min_size=1, max_size=30)


def assert_covers(buckets, count):
    assert all(buckets)
    assert [index for bucket in buckets for index in bucket] == list(range(count))


@given(SIZES, st.integers(1, 300))
def test_only_a_single_gradient_exceeds_the_size(sizes, limit):
    buckets = plan_buckets(sizes, limit)
    assert_covers(buckets, len(sizes))
    for bucket in buckets:
        filled = [sizes[index] for index in bucket if sizes[index]]
        assert sum(filled) <= limit or len(filled) == 1


@given(SIZES, st.data())
def test_indices_end_buckets(sizes, data):
    lasts = sorted(data.draw(st.sets(st.integers(0, len(sizes) - 1), min_size=1)))
    buckets = plan_buckets(sizes, indices=lasts)
    assert_covers(buckets, len(sizes))
    assert {bucket[-1] for bucket in buckets} == {*lasts, len(sizes) - 1}


@given(SIZES, st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_percentages_cover_everything(sizes, weights):
    buckets = plan_buckets(sizes, percentages=[100 * w / sum(weights) for w in weights])
    assert_covers(buckets, len(sizes))
    assert len(buckets) <= len(weights)


def test_percentages_follow_the_bytes():
    assert plan_buckets([30, 30, 10, 20, 10], percentages=[60, 30, 10]) == [
        range(2),
        range(2, 4),
        range(4, 5),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": []}, "non-empty list"),
        ({"indices": "1,2"}, "non-empty list"),
        ({"indices": [-1]}, "at least 0"),
        ({"indices": [1.5]}, "whole number"),
        ({"indices": [2, 1]}, "increasing order"),
        ({"indices": [4]}, "numbered 0 to 3"),
        ({"percentages": []}, "non-empty list"),
        ({"percentages": [110, -10]}, "above 0"),
        ({"percentages": ["50", "50"]}, "above 0"),
        ({"percentages": [50, 30]}, "add up to 100"),
        ({"bucket_size": 0}, "at least 1"),
        ({"bucket_size": 8, "indices": [1]}, "only one"),
    ],
)
def test_a_bad_plan_is_a_clear_error(options, message):
    with pytest.raises(UsageError, match=message):
        plan_buckets([1, 2, 3, 4], **options)
