"""Takes secrets, and the folders of the user's machine, out of the settings that go into an export."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckpt_cli.core.containers.nodes import Instance, Ordered
from ckpt_cli.core.errors import UnsupportedError, some_of
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.io.secrets import (
    MASK,
    Names,
    is_secret,
    masked_text,
    member_names,
    names_a_secret,
    text_in,
    without_known_shapes,
    words_of,
)
from ckpt_cli.core.models.config import CONFIG
from ckpt_cli.core.models.model_files import TOKENIZER_CONFIG, is_settings

_PATH = re.compile(r"(/|~\w*/|[A-Za-z]:[\\/]|\\\\|(s3a?|gs|gcs|az|abfss?|hdfs|file)://)[^\n/\\]*[/\\]+[^/\\\n][^\n]*")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_IN_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?$")
_ORIGIN = ("_name_or_path", "name_or_path")
"""Loaders overwrite these with the folder that they were given."""
_MODELS_OWN_TEXT = re.compile(
    r"(\w+_)?chat_template|added_tokens_decoder|label2id|id2label|prompts|(\w+_)?special_tokens"
)
_LOADED = re.compile(
    r"(^|_)(model|pretrained|base|backbone|encoder|decoder|teacher|tower|vae|tokenizer|processor|vocab|config|ckpt"
    r"|checkpoint|weights|embeddings?|labels?)(_|$)"
)
_NAMES_A_PATH = re.compile(
    r"(path|dir|directory|folder|file|root)s?$|(^|_)(data|datasets?|output|logs?|cache|save|resume|callbacks)(_|$)"
)
_FEWEST_WORDS = 50
_HYPERPARAMETERS = ("hyper_parameters", "hparams", "module_arguments")
_CODE = re.compile(r".*\.(py|jinja|md|sh)", re.IGNORECASE)
_TEXT_SETTINGS = re.compile(r".*\.(ya?ml|toml|ini|cfg|env)", re.IGNORECASE)
_OTHER_TEXT = re.compile(r".*\.(txt|log|csv|jsonl|ipynb)", re.IGNORECASE)


@dataclass
class Redaction:
    """One export's changes, each by the setting's name and never by its value."""

    run: Location
    added: Collection[str] = ()
    """Files that no loader reads. Others may be vocabularies, in which any word may stand."""
    secrets: list[str] = field(default_factory=list)
    cut: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)

    @property
    def notes(self) -> list[str]:
        parts = (
            ("Left out the secret in", self.secrets),
            ("Left out the folders of", self.cut),
            ("Kept the full path, which a loader may need, in", self.kept),
        )
        said = [f"{verb} {some_of(dict.fromkeys(names))}." for verb, names in parts if names]
        return [" ".join(said)] if said else []

    def of_file(self, name: str, content: bytes) -> bytes:
        """The same bytes, unless there is something to take out."""
        if is_settings(name) or (name in self.added and name.lower().endswith(".json")):
            try:
                settings = json.loads(content)
            except (ValueError, RecursionError):
                return self._of_text(name, content, is_code=False)
            clean = _Walk(self, name).whole(settings)
            return (
                content if json.dumps(clean) == json.dumps(settings) else (json.dumps(clean, indent=2) + "\n").encode()
            )
        is_code = bool(_CODE.fullmatch(name) or (name in self.added and _OTHER_TEXT.fullmatch(name)))
        return self._of_text(name, content, is_code) if is_code or _TEXT_SETTINGS.fullmatch(name) else content

    def _of_text(self, name: str, content: bytes, is_code: bool) -> bytes:
        text = content.decode("latin-1")  # which gives back every other byte as it was
        clean = without_known_shapes(text) if is_code else masked_text(text)
        self.secrets += [name] if clean != text else []
        return clean.encode("latin-1")

    def of_client_state(self, state: Mapping[Any, Any]) -> Mapping[Any, Any]:
        clean: Mapping[Any, Any] = _Walk(self, None).whole(dict(state))
        return clean


class _Walk:
    """Copies JSON or a pickle's nodes. What was one object stays one, and tensors are not touched."""

    def __init__(self, redaction: Redaction, file: str | None) -> None:
        self._redaction, self._file = redaction, file
        self._has_vocabulary = re.search(r"tokenizer|processor", posixpath.basename(file or "")) is not None
        self._copies: dict[tuple[int, bool], Any] = {}

    def whole(self, root: Any) -> Any:
        try:
            return self._node(root, ())
        except RecursionError:
            raise UnsupportedError("limit", "a setting is nested too deeply to be written back", self._file) from None

    def _node(self, node: Any, names: Names) -> Any:
        if (self._file and names and _MODELS_OWN_TEXT.fullmatch(names[-1])) or _is_vocabulary(node):
            return node
        if is_secret(names, node, self._has_vocabulary) or (_is_opaque(node) and names_a_secret(names)):
            # A loader that gets no token goes on without one, whereas a mask would be sent as the token.
            self._redaction.secrets.append(self._label(names))
            return None
        if isinstance(node, str):
            return self._text(node, names)
        if (raw := _bytes_in(node)) is not None:
            return self._bytes(node, raw, names)
        if type(node) not in (dict, Ordered, list, tuple, Instance):
            return node
        identity = (id(node), names_a_secret(names))
        if identity not in self._copies:
            self._copy(node, names, identity)
        return self._copies[identity]

    def _copy(self, node: Any, names: Names, identity: tuple[int, bool]) -> None:
        """Each copy is known before its members are made, since they may lead back to it."""
        if isinstance(node, Instance):
            self._copies[identity] = replace(node)
            self._fill(self._copies[identity], names)
        elif isinstance(node, dict):
            copy = self._copies[identity] = Ordered(state=node.state) if isinstance(node, Ordered) else {}
            for (key, member), inner in zip(node.items(), _member_names(node, names), strict=True):
                if not self._is_found_by_loader(key, member):
                    copy[self._key(key, names, copy)] = self._node(member, inner)
        else:
            members = (self._node(each, inner) for each, inner in zip(node, _member_names(node, names), strict=True))
            if isinstance(node, tuple):
                self._copies[identity] = tuple(members)
            else:
                self._copies.setdefault(identity, []).extend(members)

    def _fill(self, node: Instance, names: Names) -> None:
        if node.class_name.startswith("pathlib") and all(isinstance(part, str) for part in node.args):
            path = "/".join(node.args).replace("//", "/", 1)
            node.args = node.args if (clean := self._text(path, names)) == path else (clean,)
            return
        if node.class_name.startswith("omegaconf") and isinstance(node.state, dict):
            node.state = {
                key: self._node(member, names if key in ("_val", "_content") else ())
                for key, member in node.state.items()
            }
            return
        node.args, node.kwargs, node.appended, node.state = (
            self._node(each, names) for each in (node.args, node.kwargs, node.appended, node.state)
        )
        if node.assigned is not None:
            node.assigned = [
                (key, self._node(member, (*names, key) if isinstance(key, str) else names))
                for key, member in node.assigned
            ]

    def _is_found_by_loader(self, key: object, member: object) -> bool:
        """Old releases saved where the tokenizer's files were. Without that, a loader looks in the folder itself."""
        is_tokenizers = posixpath.basename(self._file or "") == TOKENIZER_CONFIG
        return (
            is_tokenizers and str(key).endswith("_file") and isinstance(member, str) and bool(_PATH.fullmatch(member))
        )

    def _key(self, key: Any, names: Names, taken: Mapping[Any, Any]) -> Any:
        """`ModelCheckpoint` keys its scores by path."""
        clean = self._text(key, names) if isinstance(key, str) and "/" in key.replace("\\", "/") else key
        return f"{clean} ({len(taken) + 1})" if clean in taken else clean

    def _text(self, text: str, names: Names) -> str:
        clean, key = masked_text(text), names[-1] if names else ""
        if clean != text:
            self._redaction.secrets.append(self._label(names))
        if key in _ORIGIN and (len(names) == 1 or not self._is_model(clean)):
            return clean if self._is_hub_id(clean) else _last_name(clean)
        if key.endswith("_token") or not self._is_users_path(clean, names):
            return clean
        # Only these are given to the model's constructor, so only here does the user need to know.
        if self._file is None and not any(name in _HYPERPARAMETERS for name in names[:1]):
            return _last_name(clean)
        is_needed = self._is_model(clean) or (_LOADED.search(words_of(" ".join(names))) and not self._holds_run(clean))
        (self._redaction.kept if is_needed else self._redaction.cut).append(self._label(names))
        return clean if is_needed else _last_name(clean)

    def _bytes(self, node: Any, raw: bytes, names: Names) -> Any:
        """They may be an array's, which would not load with fewer of them."""
        text = text_in(raw)
        if not text:
            return node
        clean = MASK if is_secret(names, text) else masked_text(text)
        if clean == text:
            return node
        self._redaction.secrets.append(self._label(names))
        return clean.encode().ljust(len(raw))

    def _is_users_path(self, text: str, names: Names) -> bool:
        """`/v1/chat/completions` is none, and neither is `org/name`."""
        if not _PATH.fullmatch(text):
            return re.fullmatch(r"[\w./-]*\w/\w[\w./-]*", text) is not None and self._holds_run(text)
        top = re.match(r"(\w+:/)?/[^/]+", text)
        is_near_run = top is None or self._holds_run(top[0])
        return is_near_run or any(_NAMES_A_PATH.search(words_of(name)) for name in names)

    def _is_model(self, path: str) -> bool:
        return Location(posixpath.join(path, CONFIG)).is_file() and not self._holds_run(path)

    def _holds_run(self, path: str) -> bool:
        run = self._redaction.run
        if run.is_remote:
            return f"{run}/".startswith(f"{path.rstrip('/')}/")
        return "\0" not in path and run.real_path().is_relative_to(Location(path).real_path())

    def _is_hub_id(self, text: str) -> bool:
        """`project/run` has the same form as `org/name`."""
        run = self._redaction.run
        above = str(run).split("/") if run.is_remote else run.real_path().parts
        return bool(_HUB_ID.fullmatch(text)) and text.partition("/")[0] not in above

    def _label(self, names: Names) -> str:
        setting = masked_text(".".join(names))
        return f"{setting} of {self._file}" if self._file else setting


def _member_names(container: Any, names: Names) -> list[Names]:
    """OmegaConf wraps each value in an object, and a flag among them names the one that follows."""

    def bare(member: Any) -> Any:
        return member.attributes.get("_val") if isinstance(member, Instance) else member

    if isinstance(container, dict):
        return member_names({key: bare(member) for key, member in container.items()}, names)
    return member_names([bare(member) for member in container], names)


def _is_vocabulary(node: Any) -> bool:
    """Words with their ids, or one added token. Any word may be among them, such as "password"."""
    if not isinstance(node, dict):
        return False
    is_token = isinstance(node.get("content"), str) and "lstrip" in node
    return is_token or (len(node) >= _FEWEST_WORDS and all(type(each) is int for each in node.values()))


def _bytes_in(node: Any) -> bytes | None:
    """torch's pickles spell bytes as a call that encodes a text."""
    if isinstance(node, Instance) and node.class_name == "_codecs.encode" and node.args:
        return str(node.args[0]).encode("latin1", "replace")
    return node if isinstance(node, bytes) else None


def _is_opaque(node: Any) -> bool:
    """Bytes, or an object that is made from its arguments, which would not load with one of them taken out."""
    if not isinstance(node, Instance):
        return isinstance(node, bytes)
    return node.state is None and node.assigned is None and node.appended is None


def _last_name(path: str) -> str:
    if cached := _IN_HUB_CACHE.search(path):
        return f"{cached[1]}/{cached[2]}"
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]
