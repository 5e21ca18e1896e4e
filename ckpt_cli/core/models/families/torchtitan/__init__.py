"""torchtitan's Llama, Qwen3, Qwen3-MoE and DeepSeek-V3."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoders import Decoder
from ckpt_cli.core.models.families.family import ConfigVerdict
from ckpt_cli.core.models.families.flat import EMBEDDING, FlatDialect
from ckpt_cli.core.models.families.mixtures import DEEPSEEK_V3, QWEN3_MOE
from ckpt_cli.core.models.families.torchtitan import saved_rope
from ckpt_cli.core.models.families.torchtitan.rules import FAMILIES, QUERY_NAMES
from ckpt_cli.core.models.families.torchtitan.stock import unlike_stock
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor
from ckpt_cli.core.table.select import without
from ckpt_cli.core.trainers.torchtitan import FRAMEWORK

_BIAS = re.compile(r"layers\.\d+\.(moe|feed_forward)\.expert_bias(_E)?")


class TorchtitanNames(FlatDialect):
    def recognises(self, checkpoint: Checkpoint) -> bool:
        """In its own saves, also the models that have no family here, so that they are refused by name."""
        return (checkpoint.framework == FRAMEWORK and EMBEDDING in checkpoint.entries) or super().recognises(checkpoint)

    def confirm(self, checkpoint: Checkpoint, decoder: Decoder) -> ConfigVerdict:
        if table := saved_rope.table_in(checkpoint, decoder):
            return saved_rope.verdict_of(checkpoint, table, decoder)
        is_latent = decoder.type is DEEPSEEK_V3
        routing = "routing, " if is_latent or decoder.type is QWEN3_MOE else ""
        return ConfigVerdict(
            {"rope_interleave": True} if is_latent and not decoder.settings["rope_interleave"] else {},
            notes=[f"torchtitan saves no settings, so nothing confirms the config's heads, {routing}RoPE and epsilon."],
        )

    def doubts(self, checkpoint: Checkpoint, decoder: Decoder) -> Sequence[Problem]:
        is_rope_known = saved_rope.table_in(checkpoint, decoder) is not None
        lost = _lost_biases(self.own(checkpoint)) if decoder.type is QWEN3_MOE else ()
        return [*unlike_stock(checkpoint, decoder, is_rope_known), *lost]

    def complete(self, table: Checkpoint, decoder: Decoder) -> Checkpoint:
        return without(table, set(filter(_BIAS.fullmatch, table.entries))) if decoder.type is QWEN3_MOE else table

    def prediction_heads(self, own: Checkpoint, config: ModelConfig) -> tuple[Checkpoint, Mapping[str, Tensor]]:
        if heads := [name for name in own.entries if name.startswith("mtp_layers.")]:
            message = f"has layers that predict further tokens, which are not mapped: {folded_text(heads, 2)}"
            hint = "The model's own predictions do without them: add --exclude '*mtp_layers.*'."
            raise CkptError("config-misfit", message, own.location, hint)
        return own, {}


def _lost_biases(own: Checkpoint) -> Iterator[Problem]:
    """A stock Qwen3 leaves its routers' bias at zero in 0.2, and has none in 0.4."""
    if names := [name for name in own.tensors if _BIAS.fullmatch(name) and own.read(name).any()]:
        message = f"chose its experts with a bias, for which 'qwen3_moe' has no place: {folded_text(names, 2)}"
        hint = "Without it, tokens may go to other experts than in the run. One file, without --base, keeps the bias."
        yield Problem("setting-ignored", message, str(own.location), hint, (*names,))


TORCHTITAN = TorchtitanNames("torchtitan", FAMILIES, QUERY_NAMES)
