"""What a table's weights are a model of: its config, its class, its naming and its ties."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from ckpt_cli.core.io.location import Location
from ckpt_cli.core.models.config import ModelConfig
from ckpt_cli.core.models.folders import Surroundings
from ckpt_cli.core.names import EMBEDDING, LM_HEAD

# Every table has this record, and most jobs never ask for a class. So its modules are imported only when one does.
if TYPE_CHECKING:
    from ckpt_cli.core.models.architecture import Architecture
    from ckpt_cli.core.models.naming import NameReading, Naming, Shapes

TieGroups = Sequence[Sequence[str]]
"""Each group has the names of one tensor, its source first."""


@dataclass(frozen=True)
class BuiltModule:
    """What a module that was built says of loading into it, and no file records."""

    base_prefix: str = ""
    optional: Sequence[str] = ()
    """Patterns of the keys that the module can do without."""
    ignored: Sequence[str] = ()
    """Patterns of the keys that the module has no use for."""


@dataclass(frozen=True, eq=False)
class Model:
    """Each fact is worked out when it is first asked for, and kept. A table with other entries gets its own record."""

    surroundings: Surroundings = field(default_factory=Surroundings)
    config_source: Surroundings | ModelConfig | None = None
    built: BuiltModule | None = None
    """None unless the table is that of a module, whose names and ties are then the ones that count."""
    entries: Mapping[str, object] = field(default_factory=dict, repr=False)

    @classmethod
    def found_in(cls, surroundings: Surroundings) -> Model:
        return cls(surroundings, surroundings)

    def under(self, config: ModelConfig | None) -> Model:
        """The same weights, read by another config."""
        return self if config is self.config else replace(self, config_source=config)

    @property
    def folders(self) -> Sequence[Location]:
        """Where the trainer may have left the config and the tokenizer. The first folder wins."""
        return self.surroundings.folders

    @property
    def config(self) -> ModelConfig | None:
        source = self.config_source
        return source.config if isinstance(source, Surroundings) else source

    @cached_property
    def shapes(self) -> Shapes:
        return {name: getattr(entry, "shape", None) for name, entry in self.entries.items()}

    @cached_property
    def architecture(self) -> Architecture | None:
        """None unless transformers has this model."""
        from ckpt_cli.core.models.architecture import architecture_of

        return architecture_of(self.config, self.entries)

    @cached_property
    def reading(self) -> NameReading:
        from ckpt_cli.core.models.naming import NameReading, reading_of

        if self.architecture is None:
            return NameReading("same", [])
        return reading_of(self.shapes, self.architecture)

    @property
    def naming(self) -> Naming:
        return self.reading.naming

    @cached_property
    def prefixes(self) -> list[str]:
        """Each prefix under which most names are the model's. It is the empty one if no wrapper is around them."""
        from ckpt_cli.core.models.naming import prefixes_of

        return prefixes_of(self.entries, self.config)

    @cached_property
    def ties(self) -> TieGroups:
        """The ties that loading makes by this config, under the table's names. A name need not be in the table."""
        if self.built is not None or self.config is None:
            return []
        if self.architecture is None:
            return self.usual_ties if self.config.settings.get("tie_word_embeddings") else []
        if not self.architecture.has_ties:
            return []
        own = {name: name for name in self.architecture.tied_names} | self._by_memory_name(self.architecture)
        pairs = []
        for target, sources in self.architecture.ties(own).items():
            if len({own[source] for source in sources}) == 1:
                pairs.append((own[sources[0]], own[target]))
        return joined(pairs)

    @property
    def usual_ties(self) -> TieGroups:
        """`lm_head` with the only token embedding, unless the config unties them. Other evidence must confirm it."""
        if self.config is not None and self.config.unties_head:
            return []
        embeddings = list(filter(EMBEDDING.search, self.entries))
        return [[embeddings[0], LM_HEAD]] if len(embeddings) == 1 else []

    def _by_memory_name(self, architecture: Architecture) -> dict[str, str]:
        """The table's name for each tensor that loading only renames, with the base model's prefix and without."""
        if self.naming in ("hub", "mixed"):
            names = {step.targets[0]: step.names[0] for step in self.reading.steps if step.converter is None}
        else:
            names = {name: name for name in self.entries}
        return {architecture.spelled(name): own for name, own in names.items()} | names


def joined(groups: Iterable[Sequence[str]]) -> TieGroups:
    """Groups that share a name become one, in which the earlier group's names come first."""
    homes: dict[str, list[str]] = {}
    for group in groups:
        home = next((homes[name] for name in group if name in homes), [])
        for name in group:
            if homes.get(name) is not home:
                moved = homes.get(name, [name])
                home += moved
                homes.update(dict.fromkeys(moved, home))
    return list({id(home): home for home in homes.values()}.values())
