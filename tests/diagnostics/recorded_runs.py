"""A small transformer of plain Paddle layers, on packed documents, with faults to switch on."""

import numpy as np
import paddle
from paddle import nn

import vendor_layers as vl

VOCABULARY, HIDDEN, HEADS, LENGTH, BATCH, PAD = 48, 32, 2, 12, 4, 0
DOCUMENTS = np.repeat([0, 1, 2], [5, 4, 3])
POSITIONS = np.concatenate([np.arange(size) for size in (5, 4, 3)])


def rotated(x, positions):
    width = x.shape[-1]
    angles = positions[:, None] * np.tile(100.0 ** (-np.arange(0, width, 2) / width), 2)
    cos, sin = (paddle.to_tensor(f(angles), "float32").astype(x.dtype) for f in (np.cos, np.sin))
    first, second = paddle.split(x, 2, axis=-1)
    return x * cos + paddle.concat([second * -1, first], -1) * sin


class Attention(nn.Layer):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(HIDDEN, HIDDEN) for _ in range(4))
        self.documents, self.positions = DOCUMENTS, POSITIONS

    def forward(self, x):
        q, k, v = (
            part(x).reshape([0, 0, HEADS, -1]).transpose([0, 2, 1, 3])
            for part in (self.q, self.k, self.v)
        )
        scores = paddle.matmul(rotated(q, self.positions), rotated(k, self.positions), False, True)
        seen = np.tril(self.documents[:, None] == self.documents)
        mask = paddle.to_tensor(np.where(seen, 0, -1e4), "float32").astype(scores.dtype)
        mixed = paddle.matmul(nn.functional.softmax(scores * 0.25 + mask), v)
        return self.out(mixed.transpose([0, 2, 1, 3]).reshape([0, 0, HIDDEN]))


class Block(nn.Layer):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(HIDDEN), Attention()
        self.up, self.act, self.down = nn.Linear(HIDDEN, 48), nn.Silu(), nn.Linear(48, HIDDEN)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.dropout(self.down(self.act(self.up(x))))


class Model(nn.Layer):
    def __init__(self, blocks=2, dropout=0.0, seed=0, padding=None):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN, padding_idx=padding)
        self.blocks = nn.LayerList(Block(dropout) for _ in range(blocks))
        self.head = nn.Linear(HIDDEN, VOCABULARY)
        self.through = lambda block, x: block(x)
        draw = np.random.default_rng(seed).normal
        for name, parameter in self.named_parameters():
            values = draw(name.endswith("norm.weight"), 0.15, parameter.shape).astype("float32")
            if name == "embedding.weight":
                values[PAD] = 0
            parameter.set_value(values)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = self.through(block, x)
        return self.head(x)


def batch(step, seed=0):
    rows = np.random.default_rng([seed, step]).integers(1, VOCABULARY, (BATCH, LENGTH + 1))
    rows[:, 2] = PAD
    return rows


def loss_of(model, rows, **amp):
    ids, labels = paddle.to_tensor(rows[:, :-1]), paddle.to_tensor(rows[:, 1:])
    with paddle.amp.auto_cast(bool(amp), **amp):
        logits = model(ids)
    return nn.CrossEntropyLoss()(logits.astype("float32"), labels)


def adamw(model, rate=1e-3, clip=0.1, **options):
    clip = clip and nn.ClipGradByGlobalNorm(clip)
    return paddle.optimizer.AdamW(rate, parameters=model.parameters(), grad_clip=clip, **options)


def train(model, optimizer=None, steps=range(2), parts=(slice(None),), data=batch, **amp):
    optimizer = optimizer or adamw(model)
    for step in steps:
        for part in parts:
            (loss_of(model, data(step)[part], **amp) * (1 / len(parts))).backward()
        optimizer.step()
        optimizer.clear_grad()


def recorded(folder, model=None, *arguments, **options):
    with vl.record(folder):
        train(model or Model(), *arguments, **options)
    return folder


def with_documents_that_see_each_other():
    model = Model()
    model.blocks[1].attention.documents = DOCUMENTS * 0
    return model


def with_rotary_that_ignores_positions():
    """As a fused kernel would in DPO, where the second answer's positions start again."""
    model = Model()
    model.blocks[0].attention.positions = POSITIONS * 0
    return model


def with_a_pad_embedding_that_never_learns():
    return Model(padding=PAD)


# With the cause that `compare` must give, and the layer that it must name.
FAULTS = {
    with_documents_that_see_each_other: ("output", "blocks.1.attention"),
    with_rotary_that_ignores_positions: ("output", "blocks.0.attention"),
    with_a_pad_embedding_that_never_learns: ("gradient", "embedding"),
}


def resumed(folder, spoil=lambda optimizer, model: optimizer, **amp):
    """The third and fourth steps of a run, with the optimizer that `spoil` returns."""
    model = Model()
    train(model, optimizer := adamw(model), **amp)
    return recorded(folder, model, spoil(optimizer, model), range(2, 4), **amp)


def losing_the_state(optimizer, model):
    return adamw(model)


def with_nan_in_the_state(optimizer, model):
    power = optimizer._accumulators["beta1_pow_acc"][model.blocks[0].up.weight.name]
    power.set_value(np.full(power.shape, np.nan, "float32"))
    return optimizer


def place(result):
    assert not result, result
    return result.first.cause, result.first.layer


def assert_agree(a, b, *kinds):
    """And every one of these kinds was compared, by default all that a training step has."""
    result = vl.compare(a, b)
    assert result, result
    compared = {x.kind for x in result.measurements if x.verdict == "agrees"}
    assert compared >= set(kinds or ("weight", "output", "gradient", "update")), result
    return result


def left_out(result):
    return {x.name for x in result.measurements if x.verdict == "not compared"}
