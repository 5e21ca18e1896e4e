"""The ids of a tokenizer's special tokens, and what must change in the configs that disagree with them."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Location

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
_ADDED_TOKENS_NBYTES = 4 << 20
_ADDED_TOKEN = re.compile(rb'"id":\s*(\d{1,9}),\s*"content":\s*("(?:[^"\\]|\\.)*")')


class Tokens:
    """`files` are a folder's side files, by their names."""

    def __init__(self, files: Mapping[str, Location]) -> None:
        self._files = files

    def settings_in(self, name: str) -> Mapping[str, Any]:
        with if_readable():
            if name in self._files and isinstance(settings := read_settings(self._files[name]), dict):
                return settings
        return {}

    @cached_property
    def _config(self) -> Mapping[str, Any]:
        return self.settings_in("tokenizer_config.json")

    @cached_property
    def added(self) -> dict[str, int]:
        """Special tokens are among them."""
        found = {text: each for text, each in self.settings_in("added_tokens.json").items() if type(each) is int}
        listed = self._config.get("added_tokens_decoder")
        for number, token in listed.items() if isinstance(listed, dict) else []:
            if re.fullmatch(r"[0-9]{1,9}", number) and (text := _text_of(token)):
                found[text] = int(number)
        if TOKENIZER_FILE in self._files:
            file = self._files[TOKENIZER_FILE].open()
            # They stand at the top of a file that is too large to parse for this.
            for number, quoted in _ADDED_TOKEN.findall(file.read(0, min(file.nbytes, _ADDED_TOKENS_NBYTES))):
                with suppress(ValueError):
                    found[json.loads(quoted)] = int(number)
        return found

    @property
    def last_added(self) -> int:
        return max(self.added.values(), default=-1)

    def id_of(self, role: str) -> int | None:
        """`role` is such as `eos_token`."""
        text = _text_of(self._config.get(role) or self.settings_in("special_tokens_map.json").get(role))
        return self.added.get(text) if text else None


def _text_of(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def id_changes(settings: Mapping[str, Any], end: int | None, pad: int | None, keeps_ends: bool) -> dict[str, Any]:
    """As Trainer makes them in a running model. With `keeps_ends` the ids that ended a text before still do."""
    changes: dict[str, Any] = {}
    before = settings.get("eos_token_id")
    ends = before if isinstance(before, list) else [before]
    if end is not None and end not in ends:
        is_list = before is not None and (keeps_ends or isinstance(before, list))
        changes["eos_token_id"] = [end, *ends] if is_list else end
    if pad is not None and pad != settings.get("pad_token_id"):
        changes["pad_token_id"] = pad
    return changes
