"""Reads a model's tokenizer, its chat templates and its settings for generation from the files beside it."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ckpt_cli.core.containers.safetensors_file import parse_json
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.gguf.sentencepiece_model import read_sentencepiece_model
from ckpt_cli.core.gguf.tokenizer_json import read_tokenizer_json
from ckpt_cli.core.gguf.vocabulary import AddedToken, Vocabulary, unknown_tokenizer
from ckpt_cli.core.io.location import Location, corrupt
from ckpt_cli.core.io.text import text_of
from ckpt_cli.core.models.model_files import TOKENIZER_CONFIG

# Without `tokenizer.json`, the class says how a text is split.
_CLASSES = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2"}
_MORE_TEMPLATES = "additional_chat_templates/"


@contextmanager
def well_formed(location: Location) -> Iterator[None]:
    """These files are deep, and any field may be missing or of another type."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError, struct.error) as error:
        raise corrupt(location, f"it is not a tokenizer as transformers saves one: {error!r:.120}") from None


class TokenizerFiles:
    def __init__(self, files: Mapping[str, Location]) -> None:
        self._files = files
        own = self.section(TOKENIZER_CONFIG)
        # transformers reads the older file only where the newer does not list the added tokens.
        self.settings = own if "added_tokens_decoder" in own else own | self.section("special_tokens_map.json")

    def section(self, name: str) -> dict[str, Any]:
        location = self._files.get(name)
        return parse_json(location.read_whole(), location, "content") if location else {}

    def vocabulary(self, source: Location) -> Vocabulary:
        readers = {
            "tokenizer.json": read_tokenizer_json,
            "tokenizer.model": read_sentencepiece_model,
            "merges.txt": self._from_merges,
        }
        name = next((name for name in readers if name in self._files), None)
        if name is None:
            message = "has no tokenizer.json or tokenizer.model beside it, and a GGUF file holds the tokenizer"
            hint = "Save the run's tokenizer beside the checkpoint, or give a model that has it as --base MODEL."
            raise CkptError("no-tokenizer", message, source, hint)
        with well_formed(self._files[name]):
            vocabulary = readers[name](self._files[name])
            plain = {index: AddedToken(text, False) for text, index in self.section("added_tokens.json").items()}
            listed = self.settings.get("added_tokens_decoder") or {}
            vocabulary.added = plain | vocabulary.added | {int(key): AddedToken.of(listed[key]) for key in listed}
        if vocabulary.around is None and vocabulary.pre is None and self.settings.get("add_prefix_space") is False:
            vocabulary.space_prefix = "never"
        # These classes build their own pre-tokenizer, so the setting counts whatever `tokenizer.json` says.
        if vocabulary.pre and self._class_name in _CLASSES and self.settings.get("add_prefix_space"):
            raise unknown_tokenizer(vocabulary.location, f"{TOKENIZER_CONFIG} sets add_prefix_space")
        return vocabulary

    @property
    def _class_name(self) -> str:
        return str(self.settings.get("tokenizer_class")).removesuffix("Fast")

    def special_texts(self) -> list[str]:
        """The first, end and further special tokens that the settings name. transformers adds any that is new."""
        tokens = [self.settings.get("bos_token"), self.settings.get("eos_token")]
        for key in ("additional_special_tokens", "extra_special_tokens"):
            listed = self.settings.get(key) or []
            tokens += listed.values() if isinstance(listed, dict) else listed
        return [token["content"] if isinstance(token, dict) else token for token in tokens if token]

    def _from_merges(self, location: Location) -> Vocabulary:
        name = self._class_name
        if name not in _CLASSES or "vocab.json" not in self._files:
            raise unknown_tokenizer(location, f"there is no tokenizer.json to say how {name:.60} splits a text")
        merges = [line for line in self._text("merges.txt").split("\n") if line and not line.startswith("#version")]
        pieces = {index: piece for piece, index in self.section("vocab.json").items()}
        return Vocabulary(location, pieces, _CLASSES[name], merges)

    def templates(self) -> dict[str, str]:
        """By name. Files of their own take the place of those in the settings."""
        found = {
            name.removeprefix(_MORE_TEMPLATES).removesuffix(".jinja"): self._text(name)
            for name in self._files
            if name.startswith(_MORE_TEMPLATES)
        }
        if "chat_template.jinja" in self._files:
            found["default"] = self._text("chat_template.jinja")
        saved = self.settings.get("chat_template") or self.section("chat_template.json").get("chat_template")
        if found or not saved:
            return found
        if isinstance(saved, list):
            return {each["name"]: each["template"] for each in saved}
        return saved if isinstance(saved, dict) else {"default": saved}

    def _text(self, name: str) -> str:
        """With its line ends as Python's `open` gives them, which is how transformers reads it."""
        return text_of(self._files[name].read_whole(), self._files[name], "corrupt").replace("\r\n", "\n")
