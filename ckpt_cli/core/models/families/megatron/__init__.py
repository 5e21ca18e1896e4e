"""megatron-core's GPTModel and HybridModel, as Megatron-LM, Megatron Bridge, NeMo and verl save them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckpt_cli.core.errors import CkptError, Problem
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import counted
from ckpt_cli.core.layouts.megatron import records
from ckpt_cli.core.layouts.megatron.names import as_gpt_model, is_weight, on_one_rank, wrapper_of
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoders import EMBEDDING, HEAD, Decoder, Settings
from ckpt_cli.core.models.families.family import ConfigVerdict, Dialect
from ckpt_cli.core.models.families.megatron import prediction
from ckpt_cli.core.models.families.megatron.describing import described
from ckpt_cli.core.models.families.megatron.rules import FAMILIES
from ckpt_cli.core.models.families.megatron.settings import RunSettings, with_settings
from ckpt_cli.core.models.families.megatron.translation import Translation
from ckpt_cli.core.models.families.run_record import differing_names
from ckpt_cli.core.models.mapping.operations import constant, plus
from ckpt_cli.core.table import cutting
from ckpt_cli.core.table.checkpoint import Checkpoint, Role, Tensor, amended

_NORM = re.compile(r".*norm(_embedding|_hidden)?\.weight")
_OF_NO_EFFECT = ("seq_length", "tensor_model_parallel_size", "moe_router_load_balancing_type")
_SAMPLED_NORMS = 16
_TABLES = (EMBEDDING, HEAD)


class MegatronNames(Dialect):
    def recognises(self, checkpoint: Checkpoint) -> bool:
        is_read_as_such = checkpoint.layout.startswith("megatron") and checkpoint.framework == records.FRAMEWORK
        return is_read_as_such or wrapper_of(checkpoint.entries) is not None

    def with_settings(self, checkpoint: Checkpoint) -> Checkpoint:
        return with_settings(checkpoint)

    def own(self, checkpoint: Checkpoint) -> Checkpoint:
        wrapper = wrapper_of(checkpoint.entries) or ""
        weights = {
            name.removeprefix(wrapper): replace(each, tied_to=each.tied_to.removeprefix(wrapper))
            if each.tied_to
            else each
            for name, each in checkpoint.tensors.items()
            if is_weight(name)
        }
        unstacked = as_gpt_model(on_one_rank(weights, {}, checkpoint.location))
        return amended(checkpoint, {**unstacked, **checkpoint.absent})

    def confirm(self, checkpoint: Checkpoint, decoder: Decoder) -> ConfigVerdict:
        verdict = Translation(RunSettings(checkpoint), decoder).verdict()
        count, key = prediction.count_in(checkpoint.entries), "num_nextn_predict_layers"
        if count and decoder.type.has_latent_attention and decoder.settings.get(key) != count:
            return replace(verdict, changes={**verdict.changes, key: count})
        return verdict

    def doubts(self, checkpoint: Checkpoint, decoder: Decoder) -> Sequence[Problem]:
        if decoder.type.has_centred_norms or RunSettings(checkpoint).values or not _look_centred(self.own(checkpoint)):
            return ()
        message = "has norms that seem to be stored minus one, and none of the run's settings to confirm it"
        hint = "Export the run's own save, which has them. If the norms are as trained, accept this."
        return [Problem("setting-unknown", message, str(checkpoint.location), hint)]

    def describe(self, checkpoint: Checkpoint) -> Settings | None:
        return described(self.own(checkpoint))

    def complete(self, table: Checkpoint, decoder: Decoder) -> Checkpoint:
        table = _without_padding(table, decoder)
        tensors, notes = _with_norms_of(table, decoder), []
        if EMBEDDING in tensors and HEAD not in tensors and not decoder.settings.get("tie_word_embeddings"):
            tensors[HEAD] = tensors[EMBEDDING]
            notes.append(f"The run tied its output layer to the embedding, so {HEAD} is a copy of that.")
        if RunSettings(table).values.get("moe_router_enable_expert_bias") is False:
            biases = {name: shape for name, shape in decoder.shapes.items() if name.endswith("correction_bias")}
            tensors = {
                name: Tensor(shape, constant(0, shape[0]), Role.BUFFER) for name, shape in biases.items()
            } | tensors
        return amended(table, tensors, notes)

    def prediction_heads(self, own: Checkpoint, config: ModelConfig) -> tuple[Checkpoint, Mapping[str, Tensor]]:
        heads = {name: each for name, each in own.tensors.items() if name.startswith(prediction.PREFIX)}
        if not heads:
            return own, {}
        family, decoder = self.family_for(config)
        more = prediction.rules_of(decoder)
        rules = [*family.variants, *(more or ()), *family.rules]
        mapped = self.mapped(amended(own, prediction.as_decoder_layers(heads)), rules, "load", decoder)
        if more is None or any(name.startswith("decoder.") for name in mapped.entries):
            message = f"has layers that predict further tokens, with no place in '{config.model_type}': "
            hint = "The model's own predictions do without them: add --exclude '*mtp.*'."
            raise CkptError("config-misfit", message + folded_text(heads, 2), own.location, hint)
        vocabulary = decoder.size("vocab_size")
        tables = {name: _first_rows(own.tensors[name], vocabulary) for name in records.TABLES if name in own.tensors}
        rest = amended(own, {name: each for name, each in own.entries.items() if name not in heads})
        return rest, prediction.as_released(_with_norms_of(mapped, decoder), tables, decoder)


def _with_norms_of(table: Checkpoint, decoder: Decoder) -> dict[str, Tensor]:
    """A run may store its norms minus one. Without a record, it is taken to have stored them as its family does."""
    is_centred = decoder.type.has_centred_norms
    offset = bool(RunSettings(table).get("layernorm_zero_centered_gamma", is_centred)) - is_centred
    return {
        name: plus(each, offset) if offset and _NORM.fullmatch(name) else each for name, each in table.tensors.items()
    }


def _look_centred(own: Checkpoint) -> bool:
    """A norm's scales start at one, and training leaves nearly all of them above zero."""
    names = [name for name in own.tensors if name.endswith(("norm.weight", "layer_norm_weight"))]
    sampled = [own.read(name) for name in names[:_SAMPLED_NORMS]]
    return 4 * sum(int((each <= 0).sum()) for each in sampled) > sum(each.size for each in sampled)


def _first_rows(tensor: Tensor, count: int) -> Tensor:
    return cutting.narrow(tensor, 0, 0, count) if tensor.shape[:1] > (count,) else tensor


def _without_padding(table: Checkpoint, decoder: Decoder) -> Checkpoint:
    embedding, vocabulary = table.tensors.get(EMBEDDING), decoder.size("vocab_size")
    if embedding is None or embedding.shape[:1] <= (vocabulary,):
        return table
    padded = embedding.shape[0]
    tables = {name: each for name in _TABLES if (each := table.tensors.get(name)) and each.shape[:1] == (padded,)}
    cut = {name: _first_rows(each, vocabulary) for name, each in tables.items()}
    note = f"Cut {counted(padded - vocabulary, 'row')} of padding from the vocabulary."
    return amended(table, {**table.entries, **cut}, [note], list(_cut_too_much(padded, RunSettings(table), decoder)))


def _cut_too_much(padded: int, run: RunSettings, decoder: Decoder) -> Iterator[Problem]:
    vocabulary = decoder.size("vocab_size")
    multiple = run.number("make_vocab_size_divisible_by", 0) * run.number("tensor_model_parallel_size", 1)
    is_known_larger = run.number("vocab_size", 0) > vocabulary
    if is_known_larger or (multiple and padded - vocabulary >= multiple):
        message = f"has {vocabulary:,} tokens, and the run's {padded:,} rows are more than those with padding"
        hint = "If the run added tokens, their rows would be cut off: keep them with --set vocab_size=N."
        yield Problem("base-differs", message, str(decoder.config.location), hint)


def differing_run_settings(one: Checkpoint, other: Checkpoint) -> list[str]:
    """Those that both runs record, and that change what their weights compute."""
    if not (MEGATRON.recognises(one) and MEGATRON.recognises(other)):
        return []
    own, theirs = (RunSettings(with_settings(each)).values for each in (one, other))
    return [name for name in differing_names(own, theirs) if name not in _OF_NO_EFFECT] if own and theirs else []


MEGATRON = MegatronNames("Megatron", FAMILIES)
