"""Small models in plain Paddle layers, and the plans that split them."""

import paddle
from paddle import nn
from support import draw

import vendor_layers as vl
from vendor_layers import ops

VOCABULARY, WIDTH, HEAD, INNER = 23, 12, 2, 21
SIZES = (12, 4, 4)  # six query heads on two key-value heads
IDS = (draw(7, 2) * 50).astype("int64") % VOCABULARY
IDS[0, 0] = 3


class TiedHead(nn.Layer):
    def __init__(self, table):
        super().__init__()
        self.weight = table
        self.bias = self.create_parameter([VOCABULARY])

    def forward(self, x):
        return paddle.matmul(x, self.weight, transpose_y=True) + self.bias


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv_proj, self.o_proj = nn.Linear(WIDTH, sum(SIZES)), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, INNER), nn.Linear(INNER, WIDTH, bias_attr=False)

    def forward(self, x):  # [sequence, batch, width]
        sizes = list(getattr(self.qkv_proj, "output_sizes_per_partition", SIZES))
        fused = self.qkv_proj(self.norm(x)).transpose([1, 0, 2])
        heads = [part.reshape([0, 0, -1, HEAD]) for part in paddle.split(fused, sizes, -1)]
        x = x + self.o_proj(ops.attention(*heads, causal=True).flatten(2).transpose([1, 0, 2]))
        return x + self.down(self.up(x).tanh())


class Model(nn.Layer):
    def __init__(self, tied=True, padding=None):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding)
        self.blocks = nn.LayerList([Block(), Block()])
        self.head = TiedHead(self.embed.weight) if tied else nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def build(**options):
    paddle.seed(0)
    return Model(**options)


def plan(sequence_parallel=False):
    heads = {"granularity": HEAD, "kv_heads": 2, "sequence_parallel": sequence_parallel}
    prefix = "sequence_" * sequence_parallel
    return {
        "embed": f"{prefix}embedding",
        "*.norm": f"{prefix}replicated",
        "*.qkv_proj": vl.Colwise(output_sizes=SIZES, **heads),
        "*.o_proj": vl.Rowwise(**heads),
        "*.up": f"{prefix}colwise",
        "*.down": f"{prefix}rowwise",
        "head": f"{prefix}head",
    }


def split(sequence_parallel=False, **options):
    return vl.parallelize(build(**options), plan(sequence_parallel))


def logits(model):
    return model(paddle.to_tensor(IDS))


def backward(model):
    out = logits(model)
    (out * paddle.to_tensor(draw(*out.shape), out.dtype)).sum().backward()
    return out.numpy()


def calls(operation):
    return vl.explain().to_dict()["operations"][operation]["calls"]
