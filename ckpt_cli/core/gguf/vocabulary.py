"""A tokenizer, whichever files it was read from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gguf import TokenType

from ckpt_cli.core.errors import UnsupportedError
from ckpt_cli.core.io.location import Location

SPACE = "\u2581"


@dataclass(frozen=True)
class AddedToken:
    content: str
    is_special: bool
    options: frozenset[str] = frozenset()
    """Which of `lstrip`, `rstrip`, `single_word` and `normalized` it has."""

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> AddedToken:
        options = frozenset(key for key in ("lstrip", "rstrip", "single_word", "normalized") if saved.get(key))
        return cls(saved["content"], bool(saved.get("special")), options)


@dataclass
class Vocabulary:
    location: Location
    pieces: dict[int, str]
    pre: str | None = None
    """llama.cpp's name for the pre-tokenizer of byte-level BPE. None for SentencePiece."""
    merges: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    types: dict[int, TokenType] = field(default_factory=dict)
    """Of the pieces that are not normal."""
    added: dict[int, AddedToken] = field(default_factory=dict)
    named: dict[str, int] = field(default_factory=dict)
    """The ids that the file itself gives `bos`, `eos` and `unk`."""
    space_prefix: str = "never"
    """SentencePiece begins a text with a space: `first`, or `always`, which is after each added token too."""
    normalizes_spaces: bool = False
    """The space is put there by the normalizer, which also changes the text of a `normalized` added token."""
    around: tuple[list[int], list[int]] | None = None
    """The ids that are put before and after every text. None where `tokenizer_config.json` decides."""


def unknown_tokenizer(location: Location, what: str) -> UnsupportedError:
    hint = "llama.cpp has a fixed set of tokenizers, and would give this one's texts other ids."
    return UnsupportedError("unknown-tokenizer", f"cannot go into a GGUF file, as {what}", location, hint)
