"""Faults in a backend's own layers, and in its output head."""

import paddle

from planted.library import plant
from vendor_layers import mpu


def fault(name, variant):
    """The function is the layer's `forward`. It gets the layer and the right `forward`."""

    def declare(function):
        def layer(self, asked, portable):
            def forward(self, *inputs):
                return function(self, super(faulty, self).forward, *inputs)

            faulty = type(name, (portable,), {"forward": forward})
            return faulty if asked == name else portable

        plant(function.__name__, f"^{name}-{variant}", layer=layer)

    return declare


@fault("RowParallelLinear", "plain")
def the_bias_is_added_on_every_rank(layer, right, x):
    return right(x) + (layer.world_size - 1) * layer.bias.detach()


@fault("Linear", "updated")
def a_layer_packs_its_weight_once(layer, right, x):
    packed = vars(layer).setdefault("packed", layer.weight.detach().clone())
    return right(x) + x @ (packed - layer.weight.detach())


@fault("ColumnParallelLinear", "wide")
def a_layer_reads_1024_features(layer, right, x):
    return right(x * (paddle.arange(x.shape[-1]) < 1024).astype(x.dtype))


@fault("ColumnSequenceParallelLinear", "inference")
def a_layer_forgets_its_bias_in_inference(layer, right, x):
    return right(x) if paddle.is_grad_enabled() else right(x) - layer.bias


@fault("VocabParallelEmbedding", "wide")
def token_ids_have_16_bits(layer, right, ids):
    return right(ids % 65536)


@fault("ParallelCrossEntropy", "other_ignore_index")
def only_minus_100_is_ignored(layer, right, logits, target):
    layer.ignore_index = -100
    return right(logits, target)


def _head(self, x, weight, bias, transpose, gather):
    out = paddle.matmul(mpu.copy_to_tensor_model_parallel_region(x), weight, transpose_y=transpose)
    return mpu.gather_from_tensor_model_parallel_region(out) if gather else out


plant("the_output_head_drops_its_bias", "^parallel_matmul-bias", parallel_matmul=_head)
