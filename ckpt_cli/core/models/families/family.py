"""A family is one type of model under one trainer's names. Its rules map a table to transformers' names, and back."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ckpt_cli.core.data.computed import Replicas
from ckpt_cli.core.errors import CkptError, Problem, UnsupportedError
from ckpt_cli.core.folding import folded_text
from ckpt_cli.core.formatting import shape_text
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.families.decoders import EMBEDDING, HEAD, Decoder, DecoderType, Settings
from ckpt_cli.core.models.mapping.mapper import Mapper, unmapped
from ckpt_cli.core.models.mapping.rules import Direction, Rule, loading
from ckpt_cli.core.table.checkpoint import Checkpoint, Tensor, amended
from ckpt_cli.core.table.keys import rekeyed

_ROUTER_BIAS = re.compile(r".*\.expert_bias(_E)?")
_TEXT = "text_config"
_LANGUAGE_MODEL = re.compile(r"^model\.")


@dataclass(frozen=True)
class Family:
    decoder_type: DecoderType
    rules: Sequence[Rule]
    variants: Sequence[Rule] = ()
    """For other releases' names. They are read, but written only to match a table that has them."""


@dataclass(frozen=True)
class ConfigVerdict:
    """What a run's own settings say of a config."""

    changes: Settings = field(default_factory=dict)
    """Top-level settings, with the values that make the config's model compute what the run's did."""
    contradictions: Sequence[str] = ()
    """Sizes that show it to be another model's config."""
    problems: Sequence[Problem] = ()
    """What no config can express, or nothing confirms."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Dialect(ABC):
    """All that is known of one trainer's names."""

    title: str
    families: Sequence[Family]

    @abstractmethod
    def recognises(self, checkpoint: Checkpoint) -> bool: ...

    @abstractmethod
    def confirm(self, checkpoint: Checkpoint, decoder: Decoder) -> ConfigVerdict: ...

    def doubts(self, checkpoint: Checkpoint, decoder: Decoder) -> Sequence[Problem]:
        """Reasons to think that the output's config is not the run's. Unlike a verdict, `--set` can remove them."""
        return ()

    def router_biases(self, checkpoint: Checkpoint) -> list[str]:
        """They stay in fp32: their small differences choose the experts."""
        return [name for name in checkpoint.tensors if _ROUTER_BIAS.fullmatch(name)]

    def with_settings(self, checkpoint: Checkpoint) -> Checkpoint:
        """With the run's settings in its metadata, where the methods below look, and from where a file keeps them."""
        return checkpoint

    def own(self, checkpoint: Checkpoint) -> Checkpoint:
        """The model's weights alone, under the names that the rules have."""
        return checkpoint

    def complete(self, table: Checkpoint, decoder: Decoder) -> Checkpoint:
        """Mends the mapped table where no rule can, as by cutting padding."""
        return table

    def prediction_heads(self, own: Checkpoint, config: ModelConfig) -> tuple[Checkpoint, Mapping[str, Tensor]]:
        """`own` without the layers that predict further tokens, and those under the names of a release."""
        return own, {}

    def describe(self, checkpoint: Checkpoint) -> Settings | None:
        """A whole config, if the run's settings and shapes give one."""
        return None

    def verdict_on(self, checkpoint: Checkpoint, config: ModelConfig) -> ConfigVerdict:
        _, decoder = self.family_for(config)
        verdict = self.confirm(checkpoint, decoder)
        if verdict.changes and config.model_type == decoder.type.inside:
            return replace(verdict, changes={_TEXT: {**config.settings[_TEXT], **verdict.changes}})
        return verdict

    def to_transformers(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        must_fit: bool = True,
        with_heads: bool = True,
        will_run: bool = True,
    ) -> Checkpoint:
        """Exactly the keys and shapes that `config` needs, from every tensor of the checkpoint, or a refusal."""
        family, decoder = self.family_for(config)
        if reasons := self.confirm(checkpoint, decoder).contradictions:
            raise decoder.misfit(reasons)
        own, heads = self.prediction_heads(self.own(checkpoint), config)
        if heads and not with_heads:
            own, heads = amended(own, notes=["Its prediction heads are left out, as transformers has none."]), {}
        if renamed := [name for name in own.entries if name.startswith("model.") and name in decoder.shapes]:
            message = f"has {self.title}'s rows under transformers' names: {folded_text(renamed, 2)}"
            raise CkptError("usage", message, checkpoint.location, "Leave the names as they are, and they are mapped.")
        note = f"{self.title}'s tensors were renamed and cut for '{config.model_type}', by {config.location}."
        table = self.mapped(amended(own, notes=[note]), [*family.variants, *family.rules], "load", decoder)
        table = self.complete(table, decoder)
        tensors = with_configs_ties(table, decoder)
        if must_fit:
            require_fit(tensors, own.absent, decoder)
        if will_run:
            table = amended(table, warnings=self.doubts(checkpoint, decoder))
        tensors = {name: tensors[name] for name in decoder.shapes if name in tensors} | tensors | dict(heads)
        is_inside = config.model_type == decoder.type.inside
        entries = (
            rekeyed(tensors, lambda name: _LANGUAGE_MODEL.sub("model.language_model.", name)) if is_inside else None
        )
        return replace(amended(table, entries or tensors), module_versions=None)

    def from_transformers(self, table: Checkpoint, config: ModelConfig, like: Checkpoint | None = None) -> Checkpoint:
        """The way back, from in-memory names. It takes the variants that `like` has, and restores no padding."""
        family, decoder = self.family_for(config)
        require_fit(table.tensors, table.absent, decoder)
        rules = family.rules
        if like is not None:
            rules = [*family.variants, *family.rules]
            used = {rule for step in loading(like.entries, rules) for rule in step.rules}
            rules = [rule for rule in rules if rule in used]
        return self.mapped(table, rules, "save", decoder)

    def family_for(self, config: ModelConfig) -> tuple[Family, Decoder]:
        families = {family.decoder_type.model_type: family for family in self.families}
        family, ending = families.get(config.model_type or ""), "ForCausalLM"
        around = next((each for each in self.families if (each.decoder_type.inside or "") == config.model_type), None)
        text = config
        if around is not None and isinstance(section := config.settings.get(_TEXT), dict):
            tie = {key: each for key, each in config.settings.items() if key == "tie_word_embeddings"}
            family, ending, text = around, "ForConditionalGeneration", replace(config, settings=section | tie)
        if family is None or not (config.class_name or ending).endswith(ending):
            found = f"'{config.model_type or ''}'" + (f" ({config.class_name})" if config.class_name else "")
            known = ", ".join(families)
            message = f"is for {found}, and {self.title}'s names are mapped only for language models of {known}"
            hint = f"One file, written without --base, keeps {self.title}'s names."
            raise UnsupportedError("model-family", message, config.location, hint)
        return family, Decoder(family.decoder_type, text, self.title)

    def mapped(self, table: Checkpoint, rules: Sequence[Rule], direction: Direction, decoder: Decoder) -> Checkpoint:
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
        differ = decoder.misfit(
            ["it ties the output layer to the embedding, but the two differ"], "tie_word_embeddings=false"
        )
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
        is_vocabulary = len(reasons) == len(reshaped) and set(reshaped) <= {EMBEDDING, HEAD}
        rows = tensors[reshaped[0]].shape[:1] if is_vocabulary else ()
        raise decoder.misfit(reasons, f"vocab_size={rows[0]}" if rows else None)
