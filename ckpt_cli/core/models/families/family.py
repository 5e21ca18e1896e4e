"""A family is one type of model under one trainer's names. Its rules map a table to transformers' names, and back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ckpt_cli.core.data.computed import Replicas
from ckpt_cli.core.errors import CkptError, UnsupportedError, some_of
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoders import EMBEDDING, HEAD, Decoder, DecoderType
from ckpt_cli.core.models.mapping.mapper import Mapper, unmapped
from ckpt_cli.core.models.mapping.rules import Direction, Rule, loading
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended


@dataclass(frozen=True)
class Family:
    decoder_type: DecoderType
    rules: Sequence[Rule]
    variants: Sequence[Rule] = ()
    """For other releases' names. They are read, but written only to match a table that has them."""


@dataclass(frozen=True)
class Dialect:
    """All that is known of one trainer's names."""

    title: str
    recognises: Callable[[Checkpoint], bool]
    families: Sequence[Family]
    confirm: Callable[[Checkpoint, Decoder], Sequence[str]]
    """Refuses a config that the run's own settings contradict. It returns notes on what nothing confirms."""
    complete: Callable[[Checkpoint, Decoder], Checkpoint] | None = None
    """Mends the mapped table where no rule can, as by cutting padding."""
    derived: Collection[str] = ()
    """Tensors that the model makes for itself."""

    def to_transformers(self, checkpoint: Checkpoint, config: ModelConfig) -> Checkpoint:
        """Exactly the keys and shapes that `config` needs, from every tensor of the checkpoint, or a refusal."""
        family, decoder = self._family_for(config)
        unconfirmed = self.confirm(checkpoint, decoder)
        own = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in self.derived}
        note = f"{self.title}'s tensors were renamed and cut for '{config.model_type}', by {config.location}."
        table = self._mapped(amended(checkpoint, own, [note]), [*family.variants, *family.rules], "load", decoder)
        if self.complete is not None:
            table = self.complete(table, decoder)
        tensors = with_configs_ties(table, decoder)
        require_fit(tensors, checkpoint.absent, decoder)
        table = amended(table, {name: tensors[name] for name in decoder.shapes}, unconfirmed)
        return replace(table, module_versions=None)

    def from_transformers(self, table: Checkpoint, config: ModelConfig, like: Checkpoint | None = None) -> Checkpoint:
        """The way back, from in-memory names. It takes the variants that `like` has, and restores no padding."""
        family, decoder = self._family_for(config)
        require_fit(table.tensors, table.absent, decoder)
        rules = family.rules
        if like is not None:
            rules = [*family.variants, *family.rules]
            used = {rule for step in loading(like.entries, rules) for rule in step.rules}
            rules = [rule for rule in rules if rule in used]
        return self._mapped(table, rules, "save", decoder)

    def _family_for(self, config: ModelConfig) -> tuple[Family, Decoder]:
        families = {family.decoder_type.model_type: family for family in self.families}
        family = families.get(config.model_type or "")
        if family is None or not (config.class_name or "ForCausalLM").endswith("ForCausalLM"):
            found = f"'{config.model_type or ''}'" + (f" ({config.class_name})" if config.class_name else "")
            known = some_of(families)
            message = f"is for {found}, and {self.title}'s names are mapped only for language models of {known}"
            hint = f"One file, written without --base, keeps {self.title}'s names."
            raise UnsupportedError("model-family", message, config.location, hint)
        return family, Decoder(family.decoder_type, config, self.title)

    def _mapped(self, table: Checkpoint, rules: Sequence[Rule], direction: Direction, decoder: Decoder) -> Checkpoint:
        def misfit(reason: str, names: Sequence[str]) -> CkptError:
            return decoder.misfit([f"in {folded_text(names, 4)}, {reason}"])

        naming = "transformers'" if direction == "load" else f"{self.title}'s"
        refusal = partial(unmapped, table, naming, "One file, written without --base, keeps the names that it has.")
        mapper = Mapper(table, direction, decoder.settings, refusal, misfit)
        mapper.add_by_rules(list(table.entries), rules)
        return mapper.result()


def with_configs_ties(table: Checkpoint, decoder: Decoder) -> dict[str, Tensor]:
    tensors = {name: replace(tensor, tied_to=None) for name, tensor in table.tensors.items()}
    if not decoder.settings.get("tie_word_embeddings") or EMBEDDING not in tensors:
        return tensors
    embedding = tensors[EMBEDDING]
    if (head := tensors.get(HEAD)) is not None:  # a head that was trained apart must not be dropped as a copy
        differ = decoder.misfit(["it ties the output layer to the embedding, but the two differ"])
        if (head.shape, head.dtype) != (embedding.shape, embedding.dtype):
            raise differ
        embedding = replace(embedding, data=Replicas([embedding.data, head.data], lambda: differ))
    return tensors | {EMBEDDING: embedding, HEAD: replace(embedding, tied_to=EMBEDDING)}


def require_fit(tensors: dict[str, Tensor], absent: Collection[str], decoder: Decoder) -> None:
    """A tensor that no rule matched still has its old name, so the config has no place for it."""
    wanted = decoder.shapes
    reshaped = [name for name in wanted if name in tensors and tensors[name].shape != wanted[name]]
    reasons = [
        f"it makes {name} {shape_text(wanted[name])}, and not {shape_text(tensors[name].shape)}"
        for name in reshaped[:2]
    ]
    if surplus := [name for name in (*tensors, *absent) if name not in wanted]:
        reasons.append(f"it has no place for {folded_text(surplus, 4)}")
    if lacking := [name for name in wanted if name not in tensors]:
        reasons.append(f"it needs {folded_text(lacking, 4)}")
    if reasons:
        raise decoder.misfit(reasons)
