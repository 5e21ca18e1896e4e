"""A tokenizer as llama.cpp's metadata, and the ways in which llama.cpp would give a text other ids."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gguf import TokenType

from ckpt_cli.core.errors import CkptError, Problem, some_of
from ckpt_cli.core.gguf.text_model import TextModel
from ckpt_cli.core.gguf.tokenizer_files import TokenizerFiles, well_formed
from ckpt_cli.core.gguf.tokenizer_json import BYTE_PIECES
from ckpt_cli.core.gguf.vocabulary import SPACE, AddedToken, Vocabulary, unknown_tokenizer
from ckpt_cli.core.models.config import CONFIG, read_config
from ckpt_cli.core.models.model_files import TOKENIZER_CONFIG, model_files_in
from ckpt_cli.core.models.side_files import SideFiles
from ckpt_cli.core.table.checkpoint import Checkpoint

_KEY = "tokenizer.ggml."
_NAMED_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
_MORE_END_KEYS = ("eot_token_id", "eom_token_id")
# llama.cpp stops at these whatever the file says.
_KNOWN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
# In a model of this name, llama.cpp drops the whitespace after every added token but three, which it must find.
_PHI3, _PHI3_UNSTRIPPED = "Phi-3", frozenset({"<unk>", "<s>", "<|endoftext|>"})
_NEVER_MERGED = -1e9
_RUNS_TOKENIZER = "Save the run's tokenizer beside the checkpoint."
# What transformers' config classes for these families take where no id is given.
_CLASS_DEFAULT_IDS = ([1], [2], [32000])


@dataclass
class GgufTokenizer:
    keys: dict[str, Any] = field(default_factory=dict)
    model_name: str | None = None
    """What `general.name` must be, if llama.cpp goes by it."""
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def tokenizer_for(side: SideFiles, model: TextModel, source: Checkpoint) -> GgufTokenizer:
    files = TokenizerFiles(model_files_in(side.folders).by_name)
    vocabulary = files.vocabulary(source.location)
    with well_formed(vocabulary.location):
        builder = _Builder(vocabulary, files, model)
        builder.add_tokens()
        builder.add_ends(side.assignments)
        builder.add_templates()
        builder.check_added_tokens()
        builder.check_settings()
    builder.check_growth(source)
    return builder.result


class _Builder:
    def __init__(self, vocabulary: Vocabulary, files: TokenizerFiles, model: TextModel) -> None:
        self.result = GgufTokenizer()
        self._vocabulary, self._files, self._model = vocabulary, files, model
        self._rows = model.count("vocab_size")
        self._texts = vocabulary.pieces | {index: token.content for index, token in vocabulary.added.items()}
        self._ids = {text: index for index, text in self._texts.items()}
        self._named = self._named_ids()
        self._added = {index: token for index, token in vocabulary.added.items() if index < self._rows}

    def _named_ids(self) -> dict[str, int]:
        named = dict(self._vocabulary.named)
        for name in _NAMED_KEYS:
            token = self._files.settings.get(f"{name}_token")
            text = token["content"] if isinstance(token, dict) else token
            if text in self._ids:
                named[name] = self._ids[text]
        return named

    def _set(self, **values: Any) -> None:
        self.result.keys |= {_KEY + key: value for key, value in values.items()}

    def _differs(self, what: str, hint: str | None = None) -> None:
        self.result.problems.append(Problem("tokenizer-differs", what, str(self._vocabulary.location), hint))

    def add_tokens(self) -> None:
        vocabulary, rows = self._vocabulary, self._rows
        if min(self._texts) < 0 or max([*vocabulary.pieces, *self._named.values()]) >= rows:
            message = f"has {max(self._texts) + 1:,} tokens, but the model has rows for {rows:,}"
            raise CkptError("base-differs", message, vocabulary.location, "Put the run's tokenizer beside it.")
        if beyond := [repr(text) for index, text in self._texts.items() if index >= rows]:
            self.result.notes.append(f"Left out added tokens that the model has no rows for: {some_of(beyond, 3)}.")
        # llama.cpp wants a token for each row, and no two alike.
        tokens = [self._texts.get(index, f"[PAD{index}]") for index in range(rows)]
        if len(set(tokens)) < rows:
            twice = (repr(text) for text, count in Counter(tokens).items() if count > 1)
            raise unknown_tokenizer(vocabulary.location, f"it has several ids for {some_of(twice, 3)}")
        "".join([*tokens, *vocabulary.merges]).encode()  # raises here for what could not be written later
        types = self._types()
        self._set(model="gpt2" if vocabulary.pre else "llama", pre=vocabulary.pre or "default")
        self._set(tokens=tokens, token_type=[int(types.get(index, TokenType.NORMAL)) for index in range(rows)])
        if vocabulary.pre:
            self._set(merges=vocabulary.merges)
            return
        if not self._ids.keys() >= BYTE_PIECES:
            raise unknown_tokenizer(vocabulary.location, "it has no piece for each byte to fall back on")
        self._set(scores=[vocabulary.scores.get(text, _NEVER_MERGED) for text in tokens])
        self._set(add_space_prefix=vocabulary.space_prefix != "never")
        if vocabulary.space_prefix == "first":
            self.result.notes.append(
                "llama.cpp puts a space after every added token, where this tokenizer has one only at a text's start."
            )

    def _types(self) -> dict[int, TokenType]:
        vocabulary = self._vocabulary
        types = {index: TokenType.UNUSED for index in range(self._rows) if index not in self._texts} | vocabulary.types
        for index, token in self._added.items():
            if token.is_special:
                types[index] = TokenType.CONTROL
            elif not self._is_merged(token):
                types[index] = TokenType.USER_DEFINED
        listed = {self._ids[text] for text in self._files.special_texts() if text in self._ids}
        types |= dict.fromkeys([*(listed - self._added.keys()), *self._named.values()], TokenType.CONTROL)
        if vocabulary.pre is None and "unk" in self._named:
            types[self._named["unk"]] = TokenType.UNKNOWN
        return types

    def _is_merged(self, token: AddedToken) -> bool:
        """Gemma lists runs of spaces as added tokens. Merges make them, and only a normal piece prints as spaces."""
        return SPACE in token.content and token.content in self._vocabulary.scores

    def add_ends(self, assignments: Mapping[str, Any]) -> None:
        """The first token, and every token that the tokenizer, the config or the generation config ends at."""
        named, generation = dict(self._named), self._files.section("generation_config.json")
        if "eos_token_id" in assignments:  # the user's take the place of those in both configs
            generation |= {"eos_token_id": assignments["eos_token_id"], "_from_model_config": False}
        ends = list(dict.fromkeys([*_listed(named.get("eos")), *self._configured("eos_token_id", generation)]))
        if not ends:
            message = "has no end token, and neither has the config, so llama.cpp would stop at a token of its choice"
            raise CkptError("bad-config", message, self._vocabulary.location, "Set `eos_token`, and save it again.")
        named["eos"], *others = ends
        others.sort(key=lambda index: self._texts[index] in _KNOWN_ENDS)
        self._set(**dict(zip(_MORE_END_KEYS, others, strict=False)))
        if lost := [repr(self._texts[index]) for index in others[2:] if self._texts[index] not in _KNOWN_ENDS]:
            self._differs(f"has more end tokens than GGUF holds, so llama.cpp would not stop at {some_of(lost)}")
        before, after = self._vocabulary.around or self._around_by_settings(named)
        named.setdefault("bos", next(iter([*before, *self._configured("bos_token_id", generation)]), named["eos"]))
        if before not in ([], [named["bos"]]) or after not in ([], [named["eos"]]):
            raise unknown_tokenizer(self._vocabulary.location, "it puts other tokens around a text than bos and eos")
        self._set(**{_NAMED_KEYS[name]: index for name, index in named.items()})
        self._set(add_bos_token=bool(before), add_eos_token=bool(after))

    def _configured(self, key: str, generation: Mapping[str, Any]) -> list[int]:
        """`generate` goes by the generation config, and by the model's only where that is silent."""
        ids = _listed(generation.get(key)) or _listed(self._model.settings.get(key))
        if ids in _CLASS_DEFAULT_IDS and (generation.get(key) is None or generation.get("_from_model_config")):
            # A model's config may have its class's default ids, which are ordinary text in another vocabulary.
            ids = [index for index in ids if index in self._added or index in self._named.values()]
        ids = [index for index in ids if index in range(self._rows)]
        if key == "eos_token_id" and (blank := [str(index) for index in ids if index not in self._texts]):
            self._differs(f"has no token for the model's {key} {some_of(blank)}", _RUNS_TOKENIZER)
        return [index for index in ids if index in self._texts]

    def _around_by_settings(self, named: Mapping[str, int]) -> tuple[list[int], list[int]]:
        settings = self._files.settings
        has_first = settings.get("add_bos_token", self._vocabulary.pre is None)
        return _listed(named.get("bos")) if has_first else [], [named["eos"]] if settings.get("add_eos_token") else []

    def add_templates(self) -> None:
        templates = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in self._files.templates().items()}
        "".join(templates.values()).encode()
        if "default" in templates:
            self.result.keys["tokenizer.chat_template"] = templates.pop("default")
        if templates:
            self.result.keys["tokenizer.chat_templates"] = list(templates)
            self.result.keys |= {f"tokenizer.chat_template.{name}": text for name, text in templates.items()}

    def check_added_tokens(self) -> None:
        """llama.cpp matches an added token's text wherever it stands, and takes no whitespace with it."""
        vocabulary, tokens = self._vocabulary, list(self._added.values())
        unlike = [each for each in tokens if "rstrip" in each.options]
        if self._ids.keys() >= {*_PHI3_UNSTRIPPED, "</s>"}:
            as_phi = [each for each in tokens if ("rstrip" in each.options) == (each.content in _PHI3_UNSTRIPPED)]
            if len(as_phi) < len(unlike):
                self.result.model_name, unlike = _PHI3, as_phi
        found = {each.content: "rstrip" for each in unlike}
        for token in tokens:
            options = token.options & {"lstrip", "single_word"}
            is_changed = vocabulary.space_prefix != "never" or " " in token.content
            if vocabulary.normalizes_spaces and is_changed:
                options |= token.options & {"normalized"}
            if options:
                found[token.content] = min(options)
        if found:
            listed = some_of(f"{text!r} ({option})" for text, option in found.items())
            self._differs(f"has added tokens that llama.cpp would match otherwise, beside spaces or in words: {listed}")

    def check_settings(self) -> None:
        """transformers applies these on loading, so the vocabulary's own file does not show them."""
        new = [repr(text) for text in self._files.special_texts() if text not in self._ids]
        if new and max(self._texts) + 1 < self._rows:
            hint = "Load the tokenizer with transformers and save it again, which gives them ids."
            self._differs(f"lacks special tokens that {TOKENIZER_CONFIG} names: {some_of(new)}", hint)
        if self._files.settings.get("split_special_tokens"):
            self._differs(f"has split_special_tokens in {TOKENIZER_CONFIG}, and llama.cpp matches them whole")

    def check_growth(self, source: Checkpoint) -> None:
        """A base's tokenizer does not have the tokens for which training added rows."""
        folder, count = self._vocabulary.location.parent, max(self._texts) + 1
        if folder in source.model.folders or not (folder / CONFIG).is_file():
            return
        if count <= (before := read_config(folder / CONFIG).vocabulary or 0) < self._rows:
            message = f"has {count:,} tokens, but training grew the model from {before:,} rows to {self._rows:,}"
            self._differs(message, _RUNS_TOKENIZER)


def _listed(value: int | Sequence[int] | None) -> list[int]:
    if value is None:
        return []
    return [value] if isinstance(value, int) else list(value)
