"""What `paddle_internals.lazy` and the conversion of layers rely on."""

import numpy as np
import paddle
from paddle import nn

from vendor_layers.paddle_internals import layers, lazy


def test_lazy_parameters_change_shape_and_initializer_in_place():
    start = nn.initializer.Constant(2.0)
    with paddle.LazyGuard():
        with lazy.lazily():
            pass
        weight = nn.Linear(4, 6, start).weight
    assert lazy.is_lazy(weight) and isinstance(lazy.initializer_of(weight), type(start))
    lazy.replace_shape(weight, [4, 3], "float64")
    lazy.initialize_later(weight, start)
    weight.initialize()
    assert not lazy.is_lazy(weight)
    np.testing.assert_array_equal(weight.numpy(), np.full((4, 3), 2.0), strict=True)


def test_lazy_replacing_values_keeps_a_parameter_trainable():
    layer = nn.Linear(4, 6, bias_attr=False)
    layer(paddle.ones([1, 4])).sum().backward()
    layer.weight.clear_gradient(False)
    lazy.replace_values(layer.weight, paddle.zeros([4, 3]))
    layer(paddle.ones([1, 4])).sum().backward()
    np.testing.assert_array_equal(layer.weight.grad.numpy(), np.ones((4, 3)))


def test_layers_tell_an_embeddings_options_and_a_static_forward():
    table = nn.Embedding(4, 2, padding_idx=-1)
    assert layers.padding_id(table) == 3 and layers.is_plain_lookup(table)
    assert not layers.is_static(table) and layers.is_static(paddle.jit.to_static(table))
