"""verl's MegatronCheckpointManager at its defaults: weights in `model/huggingface`, and masters without names."""

from managers import verl_megatron

RANKS = verl_megatron.RANKS
PRUNE_FLAGS = ("--dtype", "bf16")


def train(job):
    verl_megatron.train(job, verl_megatron.Bridge())
