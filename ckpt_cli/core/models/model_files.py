"""The files that loaders read beside a model's weights: those that they know by name, and those that these refer to.

An export is made to be uploaded, so nothing else goes into it.
"""

from __future__ import annotations

import posixpath
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpt_cli.core.adapters.config import ADAPTER_CONFIG
from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import if_readable
from ckpt_cli.core.io.location import Listed, Location
from ckpt_cli.core.io.secrets import is_secret, words_of
from ckpt_cli.core.layouts.files import MODEL_FILES
from ckpt_cli.core.models import remote_code
from ckpt_cli.core.models.config import CONFIG, ModelConfig
from ckpt_cli.core.models.folders import SETTINGS_FAMILIES, TEMPLATES, TOKENIZER
from ckpt_cli.core.trainers.registry import POINTER_FILES, is_save_file

TOKENIZER_CONFIG = "tokenizer_config.json"
_MODULES = "modules.json"
QUANTIZATION_FILES = re.compile(r"\w*quant\w*_config\.json")
_SENTENCE_TRANSFORMERS = re.compile(r"modules\.json|(config_sentence_transformers|sentence_\w+_config)\.json")
_FAMILIES = (*SETTINGS_FAMILIES, QUANTIZATION_FILES, _SENTENCE_TRANSFORMERS)
# The names below are those of transformers 5.27 and sentence-transformers 6.3.
_ALONE = re.compile(
    r"audio_tokenizer_config\.json|speaker_embeddings_path\.json|spk_dict\.pt|attention_mask\.safetensors"
)
_WITH_A_TOKENIZER = re.compile(
    r"(byte_maps|emoji|entity_vocab|target_vocab|vocab-(src|tgt)|word_(pronunciation|shape)|alphabet)\.json|dict\.txt"
)
_IN_A_MODULE = re.compile(r"(router|lstm|cnn|wordembedding|(whitespace|phrase)tokenizer)_config\.json|idf\.json")
_LICENCE = re.compile(
    # In capitals it is a licence among any words. In small letters it may be `license_plates.txt`.
    r"(([A-Za-z]+[-_ ]){0,3}(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)S?([-_ ][A-Za-z0-9]+)*(\.[A-Z]{3,}|(\.\d+)*)"
    r"|(?i:((model|code|third.party)[-_ ])?(licen[cs]e|notice|copying|use_policy)s?([-_ ](model|code|mit|apache))?))"
    r"(?i:\.(txt|md|rst))?"
)
_FOR_TRAINING = re.compile(r"zero_to_\w+\.py|training_args\.bin|.*\.index\.json")
_ARGUMENTS = re.compile(r"(\w+_)?(args|arguments|hparams)\.\w+|(ds|deepspeed|fsdp)_config.*")
_OF_TRAINING = re.compile(r"(^|_)(train|training|eval|valid|validation|test)(_|$)")
_KEY_FILE = re.compile(r"\..*|.*\.(env|pem|key|p12|pfx)|id_(rsa|ecdsa|ed25519).*|.*service.account.*", re.IGNORECASE)
_NOT_A_LOADERS_KEY = re.compile(
    r"(^|_)(train|training|eval|valid|validation|val|test|data|datasets?|logs?|logging|output|cache|resume|script"
    r"|deepspeed|args|arguments)(_|$)|^name_or_path$"
)
_FOLDER_KEY = re.compile(r"(path|dir|folder)$")
_DEEPEST = 4


@dataclass
class ModelFiles:
    by_name: dict[str, Location] = field(default_factory=dict)
    missing_code: dict[str, Location] = field(default_factory=dict)
    """The modules that no folder has, each with the file that names it."""
    added: set[str] = field(default_factory=set)
    """The names that only `--side-file` asked for."""


def model_files_in(folders: Sequence[Location], for_adapter: bool = False) -> ModelFiles:
    """Each name from the first folder that has it. Files that only work together come from one folder."""
    return _Search(folders).run(for_adapter)


def config_in(folders: Sequence[Location]) -> Location | None:
    """A trainer may keep its own settings under this name, and they give way to a model's config."""
    found = [each / CONFIG for each in folders if (each / CONFIG).is_file()]
    if len(found) > 1 and isinstance(_settings(found[0]), dict):
        return next(filter(_is_a_models, found), found[0])
    return next(iter(found), None)


def _is_a_models(config: Location) -> bool:
    return ModelConfig(config, _section(config)).is_a_models


def is_known(name: str) -> bool:
    """Whether loaders look for this name in a model's folder."""
    return any(each.fullmatch(name) for each in (*_FAMILIES, _ALONE)) or is_licence(name)


def is_trainers_own(name: str) -> bool:
    """Whether it is a save's weights, or what a trainer keeps beside them for itself."""
    return is_save_file(name) or name in (*POINTER_FILES, ADAPTER_CONFIG) or bool(_FOR_TRAINING.fullmatch(name))


def is_settings(name: str) -> bool:
    """Unlike a vocabulary, whose keys are words, such a file is keys and values."""
    pattern = r".*(config|args|arguments|params|settings).*\.json|modules\.json|speaker_embeddings_path\.json"
    return re.fullmatch(pattern, posixpath.basename(name)) is not None


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name)) and not _looks_private(name)


def _looks_private(name: str) -> bool:
    return any(
        _KEY_FILE.fullmatch(part) or is_secret((part.partition(".")[0],), "a-credential") for part in name.split("/")
    )


def _settings(location: Location | None) -> Any:
    with if_readable():
        if location is not None:
            return read_settings(location)
    return None


def _section(location: Location | None) -> Mapping[str, Any]:
    return settings if isinstance(settings := _settings(location), dict) else {}


def _references(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text of a config that may name a file for its loader, with the words of its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for member in value:
            yield from _references(member, key)
    elif isinstance(value, dict):
        for name, member in value.items():
            if not _NOT_A_LOADERS_KEY.search(words := words_of(str(name))):
                yield from _references(member, words)


class _Search:
    """Names are only ever looked up in listings, so none that a file gives can lead out of its folder."""

    def __init__(self, folders: Sequence[Location]) -> None:
        self._folders = folders
        self._listings: dict[Location, Mapping[str, Listed]] = {}
        self._files = ModelFiles()
        self._unread: list[tuple[str, Location]] = []
        """Files whose references are still to be followed, each with the one of `folders` that it is in."""

    def run(self, for_adapter: bool) -> ModelFiles:
        found, config = self._files.by_name, config_in(self._folders)
        for folder in self._folders:
            # A template belongs to its tokenizer, which may hold it inside. Only a processor's is apart from that.
            taken = [each for each in _FAMILIES if any(each.fullmatch(name.partition("/")[0]) for name in found)]
            taken += [QUANTIZATION_FILES] if CONFIG in found else []
            is_own_template = TOKENIZER in taken and TEMPLATES not in taken and not self._holds_template()
            taken += [TEMPLATES] if TOKENIZER in taken else []
            for name in self._known_in(folder, with_tokenizer=TOKENIZER not in taken):
                is_free = not any(family.fullmatch(name.partition("/")[0]) for family in taken)
                # With a config.json beside it, an adapter would be taken for a whole model.
                is_unwanted = for_adapter and (name == CONFIG or QUANTIZATION_FILES.fullmatch(name))
                is_unwanted = is_unwanted or (name == CONFIG and folder / name != config)
                if (is_free or (is_own_template and name == "chat_template.json")) and not is_unwanted:
                    self._take(name, folder)
        for name, folder in self._unread:
            if name.endswith(".py"):
                needs = remote_code.imported_by(name, found[name].read_whole())
                self._take_code(needs, folder, found[name])
            elif name == _MODULES:
                self._follow_modules(folder)
            elif is_settings(name):
                self._follow_settings(name, folder)
        return self._files

    def _holds_template(self) -> bool:
        files = self._files.by_name
        return any("chat_template" in _section(files.get(name)) for name in (TOKENIZER_CONFIG, "processor_config.json"))

    def _listing(self, folder: Location) -> Mapping[str, Listed]:
        if folder not in self._listings:
            self._listings[folder] = {}
            with if_readable():  # a file can be readable in a folder that is not
                self._listings[folder] = folder.listing()
        return self._listings[folder]

    def _look_up(self, name: str, folder: Location) -> Listed | None:
        first, _, rest = name.partition("/")
        listed = self._listing(folder).get(first)
        if listed is None or not rest:
            return listed
        return self._look_up(rest, folder / first) if listed.is_folder else None

    def _is_file(self, name: str, folder: Location) -> bool:
        return (listed := self._look_up(name, folder)) is not None and not listed.is_folder

    def _is_folder(self, name: str, folder: Location) -> bool:
        return (listed := self._look_up(name, folder)) is not None and listed.is_folder

    def _file_names(self, folder: Location) -> list[str]:
        return [name for name, listed in self._listing(folder).items() if not listed.is_folder]

    def _take(self, name: str, folder: Location) -> None:
        if name not in self._files.by_name:
            self._files.by_name[name] = folder / name
            self._unread.append((name, folder))

    def _take_from_any(self, name: str, first: Location) -> bool:
        folder = next((each for each in (first, *self._folders) if self._is_file(name, each)), None)
        if folder is not None:
            self._take(name, folder)
        return folder is not None

    def _known_in(self, folder: Location, with_tokenizer: bool = True, depth: int = 0) -> Iterator[str]:
        names = self._file_names(folder)
        yield from filter(is_known, names)
        if with_tokenizer and TOKENIZER_CONFIG in names:
            yield from filter(_WITH_A_TOKENIZER.fullmatch, names)
            if not any(re.match(r"tokenizer\.json|vocab\.|.*\.model", name) for name in filter(is_known, names)):
                yield from (name for name in names if name.endswith(".model"))  # transformers' last resort
        for name in (name for name, listed in self._listing(folder).items() if listed.is_folder):
            inner: Sequence[str] = ()
            if TEMPLATES.fullmatch(name):
                inner = [each for each in self._file_names(folder / name) if each.endswith(".jinja")]
            elif name == "custom_generate":
                inner = [each for each in ("generate.py", "requirements.txt") if self._is_file(each, folder / name)]
            elif name == "language_model" and "alphabet.json" in names:  # of a CTC decoder
                inner = [each for each in self._file_names(folder / name) if not _looks_private(each)]
            elif "tokenizer" in name and not depth and self._is_file(TOKENIZER_CONFIG, folder / name):
                inner = list(self._known_in(folder / name, depth=1))  # a processor's second tokenizer
            yield from (f"{name}/{each}" for each in inner)

    def _take_part(self, path: str, folder: Location) -> None:
        """A folder that is loaded as a small model of its own, so with its weights."""
        if path.count("/") >= _DEEPEST or not self._is_folder(path, folder):
            return
        names = self._file_names(folder / path)
        own = (name for name in names if MODEL_FILES.fullmatch(name) or _IN_A_MODULE.fullmatch(name))
        for name in (*self._known_in(folder / path), *own):
            self._take(f"{path}/{name}", folder)
        self._follow_router(path, folder)

    def _follow_modules(self, folder: Location) -> None:
        modules = _settings(folder / _MODULES)
        for module in modules if isinstance(modules, list) else ():
            if isinstance(module, dict):
                self._take_module(module.get("path"), module.get("type"), folder)

    def _take_module(self, path: object, class_path: object, folder: Location) -> None:
        if isinstance(class_path, str) and (code := remote_code.module_of(class_path)):
            self._take_code(remote_code.Needs(possible_modules=[code]), folder, folder / _MODULES)
        if isinstance(path, str) and (path := posixpath.normpath(path)) != ".":
            self._take_part(path, folder)
        elif path == ".":
            for name in filter(_IN_A_MODULE.fullmatch, self._file_names(folder)):
                self._take(name, folder)
            self._follow_router("", folder)

    def _follow_router(self, path: str, folder: Location) -> None:
        """It keeps each of its routes' modules in a folder of that module's name."""
        for name in (posixpath.join(path, each) for each in ("router_config.json", CONFIG)):
            types = _section(folder / name).get("types") if self._is_file(name, folder) else None
            for inner, class_path in types.items() if isinstance(types, dict) else ():
                if re.fullmatch(r"\w[\w.-]*", str(inner)):
                    self._take_module(posixpath.join(path, str(inner)), class_path, folder)

    def _follow_settings(self, name: str, folder: Location) -> None:
        settings, home = _section(folder / name), posixpath.dirname(name)
        needs = remote_code.named_by(settings)
        needs.modules = [posixpath.join(home, each) for each in needs.modules]
        needs.possible_modules = [posixpath.join(home, each) for each in needs.possible_modules]
        self._take_code(needs, folder, folder / name)
        if name == CONFIG and not (needs.modules or _is_a_models(folder / name)):
            return  # no loader that is known reads it, and a trainer's settings name its data
        for key, text in _references(settings):
            path = posixpath.normpath(posixpath.join(home, text))
            self._take_data(path, folder)
            if _FOLDER_KEY.search(key) and not key.endswith("name_or_path") and not _looks_private(path):
                self._take_part(path, folder)

    def _take_data(self, name: str, folder: Location) -> None:
        """A plain word is no file's name. Nor does a mention make a key or a run's state a part of the model."""
        last = posixpath.basename(name)
        is_named = "." in last and any(self._is_file(name, each) for each in self._folders)
        # A known name was taken, or else gave way to another folder's family.
        is_private = is_trainers_own(last) or _ARGUMENTS.fullmatch(last) or _looks_private(name)
        if is_named and not (is_private or is_known(name) or _OF_TRAINING.search(words_of(name))):
            self._take_from_any(name, folder)

    def _take_code(self, needs: remote_code.Needs, folder: Location, named_by: Location) -> None:
        for module in needs.modules:
            if not any(self._take_from_any(name, folder) for name in (f"{module}.py", f"{module}/__init__.py")):
                self._files.missing_code.setdefault(f"{module}.py", named_by)
        # A script of the user's in another folder may have the name of an installed package.
        likely = (each for each in needs.possible_modules if each not in sys.stdlib_module_names)
        for module in (*needs.modules, *likely):
            parts = module.split("/")
            packages = ("/".join([*parts[:depth], "__init__.py"]) for depth in range(1, len(parts) + 1))
            for name in (f"{module}.py", *packages):
                if self._is_file(name, folder):
                    self._take(name, folder)
        for text in needs.texts:
            if not text.endswith((".py", ".md")) and self._is_file(name := posixpath.normpath(text), folder):
                self._take_data(name, folder)
