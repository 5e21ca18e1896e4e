"""The tiny models behind the corpus cases made by make_deepspeed_cases.py.

Every model has `batch(generator)`, which draws one micro-batch as an (inputs, labels) pair, and a
`forward(inputs, labels)` that returns the loss. Sizes are odd so that partitions need padding.
"""

import torch
import torch.nn.functional as F
from torch import nn

MICRO_BATCH = 2


def token_batch(vocab, generator):
    inputs, labels = torch.randint(vocab, (2, MICRO_BATCH, 9), generator=generator)
    return inputs, labels


def token_loss(logits, labels):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


class MLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up_proj = nn.Linear(width, hidden)
        self.down_proj = nn.Linear(hidden, width)

    def forward(self, x):
        return self.down_proj(torch.tanh(self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = MLP(width, hidden)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class ExpertBlock(nn.Module):
    """A Block whose MLP is a DeepSpeed mixture of experts."""

    def __init__(self, width, hidden, experts, ep_size):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.moe = MoE(width, MLP(width, hidden), num_experts=experts, ep_size=ep_size, k=2)

    def forward(self, x):
        output, _, _ = self.moe(self.norm(x))
        return x + output


# Extras: small layers, each adding one awkward kind of state_dict entry to TinyLM.


class BatchNorm(nn.BatchNorm1d):
    """Computes in the dtype of its statistics, which DeepSpeed may leave in fp32."""

    def forward(self, x):
        dtype = self.running_mean.dtype
        self.num_batches_tracked += 1
        y = F.batch_norm(
            x.flatten(0, 1).to(dtype),
            self.running_mean,
            self.running_var,
            self.weight.to(dtype),
            self.bias.to(dtype),
            training=True,
        )
        return y.view_as(x).to(x.dtype)


class Buffers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("inv_freq", 1 / torch.arange(3.0, width + 3))
        self.register_buffer("half_table", torch.randn(3, 5).half())
        self.register_buffer("tokens_seen", torch.tensor(2**40 + 1))  # does not fit in fp32
        self.register_buffer("positions", torch.arange(-2, 7, dtype=torch.int32))
        self.register_buffer("codes", torch.tensor([0, 7, 255], dtype=torch.uint8))
        self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).tril())
        self.register_buffer("transposed", torch.randn(5, 3).t())  # not contiguous
        self.register_buffer("cache", torch.randn(width), persistent=False)

    def forward(self, x):
        self.tokens_seen += x.shape[0] * x.shape[1]
        return x + self.inv_freq.to(x.dtype)


class TinyParams(nn.Module):
    """A scalar, and parameters with fewer elements than there are ranks."""

    def __init__(self, width):
        super().__init__()
        self.scalar = nn.Parameter(torch.zeros(()))
        self.one = nn.Parameter(torch.zeros(1))
        self.two = nn.Parameter(torch.zeros(2, 1))

    def forward(self, x):
        return x * (1 + self.scalar) + x.roll(1, -1) * self.one + x.roll(2, -1) * self.two.prod()


class EmptyParams(nn.Module):
    """Two zero-sized parameters of different shapes around a normal one."""

    def __init__(self, width):
        super().__init__()
        self.rows = nn.Parameter(torch.zeros(0, width))
        self.shift = nn.Parameter(torch.zeros(width))
        self.columns = nn.Parameter(torch.zeros(3, 0))

    def forward(self, x):
        return x + self.shift


class TensorExtraState(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.history = torch.zeros(3)

    def forward(self, x):
        self.history = torch.cat([self.history[1:], x.detach().abs().max().float()[None] / 3])
        return x + super().forward(x)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


class DictExtraState(TensorExtraState):
    def get_extra_state(self):
        return {"recipe": "delayed", "margin": 2, "history": self.history}

    def set_extra_state(self, state):
        self.history = state["history"]


class Fp32Gate(nn.Module):
    """Works whether or not its parameter is kept in fp32 beside 16-bit ones."""

    def __init__(self, width):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return x * self.gate.sigmoid().to(x.dtype)


class Reused(nn.Module):
    """One module, with parameters and buffers, registered under two names."""

    def __init__(self, width):
        super().__init__()
        self.first = self.second = BatchNorm(width)

    def forward(self, x):
        return self.second(torch.tanh(self.first(x)))


EXTRAS = {
    "bn": BatchNorm,
    "tables": Buffers,
    "tiny": TinyParams,
    "empty": EmptyParams,
    "tensor_state": TensorExtraState,
    "dict_state": DictExtraState,
    "fp32": Fp32Gate,
    "reused": Reused,
}


class TinyLM(nn.Module):
    """Embedding, residual blocks, optional extras, norm and head.

    `experts` gives the number of experts in each block, 0 for a dense one.
    """

    def __init__(self, vocab=19, width=7, hidden=11, experts=(0, 0), ep_size=1, tied=False, extras=()):
        super().__init__()
        self.vocab = vocab
        self.embed = nn.Embedding(vocab, width)
        self.layers = nn.ModuleList(
            ExpertBlock(width, hidden, count, ep_size) if count else Block(width, hidden) for count in experts
        )
        self.extras = nn.ModuleDict({name: EXTRAS[name](width) for name in extras})
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def batch(self, generator):
        return token_batch(self.vocab, generator)

    def forward(self, inputs, labels):
        x = self.embed(inputs)
        for layer in [*self.layers, *self.extras.values()]:
            x = layer(x)
        return token_loss(self.head(self.norm(x)), labels)


def pipeline_lm(vocab=19, width=7, hidden=11, stages=2):
    """A PipelineModule whose first and last layers are one tied embedding; layer 2 has no state."""
    from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

    layers = [
        TiedLayerSpec("embed", nn.Embedding, vocab, width),
        LayerSpec(Block, width, hidden),
        torch.tanh,
        LayerSpec(Block, width, hidden),
        LayerSpec(nn.LayerNorm, width),
        TiedLayerSpec("embed", nn.Embedding, vocab, width, forward_fn=lambda embed, x: F.linear(x, embed.weight)),
    ]
    model = PipelineModule(layers, num_stages=stages, loss_fn=token_loss, partition_method="uniform")
    model.batch = lambda generator: token_batch(vocab, generator)
    return model


def tiny_mixtral(vocab=19, width=8, hidden=8, experts=4, layers=1):
    """AutoEP only recognises known architectures, so this one comes from transformers."""
    from transformers import MixtralConfig, MixtralForCausalLM

    class TinyMixtral(MixtralForCausalLM):
        def batch(self, generator):
            return token_batch(vocab, generator)

        def forward(self, inputs, labels):
            return token_loss(super().forward(input_ids=inputs).logits, labels)

    return TinyMixtral(
        MixtralConfig(
            vocab_size=vocab,
            hidden_size=width,
            intermediate_size=hidden,
            num_hidden_layers=layers,
            num_attention_heads=2,
            num_key_value_heads=1,
            num_local_experts=experts,
            use_cache=False,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    )
