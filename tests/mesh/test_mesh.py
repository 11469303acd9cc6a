"""The groups along each axis, and the meshes that are refused."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from meshes import FOUR, ME, use_mesh

from vendor_layers import mpu
from vendor_layers.errors import UsageError
from vendor_layers.mesh.degrees import Degrees


@FOUR
def test_experts_are_shared_out_among_neighbouring_data_ranks():
    use_mesh(expert=2)
    assert mpu.get_data_parallel_group().ranks == [0, 1, 2, 3]
    assert mpu.get_expert_model_parallel_group().ranks == [[0, 1], [2, 3]][ME // 2]
    assert mpu.get_expert_model_parallel_rank() == ME % 2
    use_mesh(tensor=2, expert=2)
    assert mpu.get_expert_model_parallel_group().ranks == [ME % 2, 2 + ME % 2]
    assert mpu.get_expert_model_parallel_world_size() == mpu.get_data_parallel_world_size() == 2


@FOUR
def test_x_ranks_are_neighbours_and_attention_spans_context_and_y():
    use_mesh(x=2, y=2)
    assert mpu.get_tp_x_group().ranks == [[0, 1], [2, 3]][ME // 2]
    assert mpu.get_tp_y_group().ranks == mpu.get_attention_group().ranks == [ME % 2, 2 + ME % 2]
    assert (mpu.get_tp_y_rank(), mpu.get_tp_x_rank()) == divmod(ME, 2)
    use_mesh(context=2, y=2)
    assert (mpu.get_tp_x_world_size(), mpu.get_tp_y_world_size()) == (1, 2)
    assert mpu.get_context_parallel_group().ranks == [ME % 2, 2 + ME % 2]
    assert mpu.get_attention_group().ranks == [0, 1, 2, 3]
    assert mpu.get_context_parallel_positions(11) == [range(6), range(6, 11)][ME // 2]
    assert list(mpu.get_attention_positions(11)) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10]][ME]
    mpu.initialize_model_parallel()  # keeps them
    assert mpu.get_tp_y_world_size() == mpu.get_context_parallel_world_size() == 2
    with pytest.raises(UsageError, match="destroy_model_parallel"):
        mpu.initialize_model_parallel(expert_parallel_size=2)


@FOUR
def test_a_mesh_that_cannot_work_is_refused_with_those_that_would():
    with pytest.raises(UsageError, match=r"--ranks 6 .* pipeline size 2 times expert size 2;"):
        use_mesh(pipeline=2, expert=3)
    with pytest.raises(UsageError, match="1 by 4 or 2 by 2 or 4 by 1"):
        use_mesh(tensor=4, x=3)
    with pytest.raises(UsageError, match="context_parallel_size must be a whole number"):
        use_mesh(context=0)
    with pytest.raises(UsageError, match=r"rank 2: context size 2\n  rank 3: pipeline size 2"):
        use_mesh(**{"pipeline" if ME == 3 else "context": 2})
    assert not mpu.model_parallel_is_initialized()


def test_without_groups_every_axis_has_one_rank():
    assert mpu.get_context_parallel_group().nranks == mpu.get_attention_group().nranks == 1
    assert mpu.get_attention_positions(5) == range(5)


@given(st.lists(st.integers(1, 6), min_size=5, max_size=5), st.integers(1, 24))
def test_every_suggested_mesh_fits(sizes, world):
    x, y, *others = sizes
    suggested = Degrees(x * y, *others, y).nearest(world)
    assert suggested
    for mesh in suggested:
        assert world % math.prod([mesh.tensor, mesh.pipeline, mesh.context, mesh.expert]) == 0
        assert mesh.tensor % mesh.tp_y == 0
