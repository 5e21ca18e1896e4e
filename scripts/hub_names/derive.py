"""Writes ckpt_cli/core/models/hub_names/table.json from the installed transformers. It takes some minutes.

    HF_HUB_OFFLINE=1 PYTHONPATH=scripts python -m hub_names.derive [PACKAGE...]

With names of packages under transformers.models, only their classes are derived again. A few classes need scipy.
"""

from __future__ import annotations

import copy
import dis
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.conversion_mapping import _build_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.models.auto import modeling_auto

from hub_names.models import LAYER_FIELD, default_configs, model_classes, on_meta, quiet, sub_configs, with_few_layers
from hub_names.small import small_model

TABLE = Path(__file__).parents[2] / "ckpt_cli/core/models/hub_names/table.json"
_SIZE_FIELD = re.compile(r"vocab_size|(num|n|moe_num)_(local_|routed_)?experts")
_AUTO = ("", "FOR_CAUSAL_LM_", "FOR_BACKBONE_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_")
_AUTO += ("FOR_TEXT_ENCODING_", "FOR_MASKED_LM_", "FOR_DEPTH_ESTIMATION_", "FOR_KEYPOINT_DETECTION_")

Record = dict[str, Any]


def template(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "N", re.sub(r"\.(weight|bias)$", "", name))


def rule_of(transform: Any) -> Record:
    return {"kind": type(transform).__name__, "load": _way(transform), "save": _way(transform.reverse_transform())}


def _way(transform: Any) -> Record:
    regex = getattr(transform, "pattern", transform.compiled_sources).pattern
    way = {"regex": regex, "sources": transform.source_patterns, "targets": transform.target_patterns}
    operations = [{"name": type(each).__name__, **vars(each)} for each in getattr(transform, "operations", ())]
    return way | ({"operations": operations} if operations else {})


def _own_modules(model: torch.nn.Module, path: str = "") -> Iterator[tuple[str, torch.nn.Module]]:
    """Down to the models inside it, and not into them."""
    yield path, model
    if not path or not isinstance(model, PreTrainedModel):
        for name, child in model._modules.items():
            if child is not None:
                yield from _own_modules(child, f"{path}.{name}" if path else name)


def _attributes(model_class: type) -> set[str]:
    """What `__init__` can set, under any config."""
    own = model_class.__mro__[: model_class.__mro__.index(PreTrainedModel)]
    found: set[str] = set()
    for code in (each.__init__.__code__ for each in own if "__init__" in vars(each)):
        found |= {step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR"}
        if {"register_buffer", "register_parameter", "add_module"} & set(code.co_names):
            found |= {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    return found - {"config", "vocab_size", "padding_idx", "num_labels", "gradient_checkpointing"}


def _section(parent: Any, child: Any) -> tuple[list[str], bool]:
    """Where the child's config lies in the parent's, and whether it is unaltered."""

    def walk(config: Any, path: list[str]) -> Iterator[tuple[list[str], Any]]:
        yield path, config
        for key, each in sub_configs(config).items():
            yield from walk(each, [*path, key])

    sections = list(walk(parent, []))
    for path, config in sections:
        if config is child:
            return path, True
    alike = [(path, config) for path, config in sections if type(config) is type(child)]
    return next((path for path, config in alike if config == child), alike[0][0] if alike else []), False


def _layer_counts(config: Any) -> dict[str, int]:
    return {key: value for key, value in vars(config).items() if type(value) is int and LAYER_FIELD.fullmatch(key)}


def _slot(parent: Any, child: PreTrainedModel) -> Record:
    keys, is_unaltered = _section(parent, child.config)
    owner = functools.reduce(getattr, keys[:-1], parent)
    slot = {"class": type(child).__name__, "section": keys, "altered": not is_unaltered}
    section = functools.reduce(getattr, keys, parent)
    slot["recounted"] = _layer_counts(section) != _layer_counts(child.config)
    # A config may give a section of this kind any type.
    slot["auto"] = bool(keys) and owner.sub_configs.get(keys[-1]) is transformers.AutoConfig
    if child.config.model_type != (child.config_class or child.config).model_type:
        slot["type"] = child.config.model_type
    return {key: value for key, value in slot.items() if value}


def record(model: PreTrainedModel, classes: dict[str, Record], is_default: bool, is_part: bool = False) -> None:
    """Adds what this instance shows of its class, and of the classes inside it."""
    config, fields = model.config, vars(model.config)
    own = classes.setdefault(type(model).__name__, {})
    own.update(type=(model.config_class or config).model_type, prefix=model.base_model_prefix)
    own.pop("unbuilt", None)
    if "tied" not in own or not is_part:
        own["tied"] = bool(getattr(config, "tie_word_embeddings", False))
    names, parts = set(own.get("names", "").split()), own.setdefault("parts", {})
    stacks, sizes = own.setdefault("stacks", {}), own.setdefault("sizes", {})
    counts = {key: value for key, value in fields.items() if type(value) is int and value > 1}
    saved = config.to_dict()  # Dory saves twice the number of layers that it has
    layers = {key: saved.get(key) for key in counts if LAYER_FIELD.fullmatch(key)} if is_default else {}
    rows = {key: value for key, value in counts.items() if _SIZE_FIELD.fullmatch(key)}
    for path, module in _own_modules(model):
        if path and isinstance(module, PreTrainedModel):
            parts.setdefault(path, _slot(config, module))
            record(module, classes, is_default, is_part=True)
            continue
        is_stack = isinstance(module, torch.nn.ModuleList) and template(path) == path
        keys = [key for key, count in layers.items() if is_stack and count == len(module)]
        if keys and all(next(each.parameters(), None) is not None for each in module):
            stacks.setdefault(path, keys)
        for leaf, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and leaf not in module._non_persistent_buffers_set:
                name = template(f"{path}.{leaf}" if path else leaf)
                names.add(name)
                keys = [key for key, count in rows.items() if tensor.shape[:1] == (count,)]
                if keys := [key for key in keys if (key == "vocab_size") != (".experts." in name)]:
                    sizes.setdefault(name, keys)
    own["names"] = " ".join(sorted(names))
    roots = {name.partition(".")[0] for name in [*names, *parts]}
    own["optional"] = " ".join(sorted(_attributes(type(model)) - roots))
    own["ties"] = own.get("ties", {}) | dict(model._tied_weights_keys or {})
    for key, attribute in (
        ("fp32", "_keep_in_fp32_modules_strict"),
        ("fp32_in_fp16", "_keep_in_fp32_modules"),
        ("ignored", "_keys_to_ignore_on_load_unexpected"),
        ("waived", "_keys_to_ignore_on_load_missing"),
        ("unsaved", "_keys_to_ignore_on_save"),
    ):
        own[key] = sorted({*own.get(key, ()), *(getattr(model, attribute, None) or ())})


def _coincidences(model_class: type[PreTrainedModel], config: Any) -> set[tuple[str, str, str]]:
    """(class, kind, name) of the lists of layers and the tensors whose length does not follow a config's counts."""
    other = on_meta(model_class, _with_more_tokens(with_few_layers(copy.deepcopy(config), 2)))
    follows: dict[bool, set[tuple[str, str, str]]] = {False: set(), True: set()}
    for part in (each for each in (other.modules() if other else ()) if isinstance(each, PreTrainedModel)):
        fields, name = vars(part.config), type(part).__name__
        layers = [count for key, count in fields.items() if LAYER_FIELD.fullmatch(key)]
        rows = [(count,) for key, count in fields.items() if _SIZE_FIELD.fullmatch(key)]
        for path, module in _own_modules(part):
            if isinstance(module, torch.nn.ModuleList):
                follows[len(module) in layers].add((name, "stacks", path))
            for leaf, tensor in (module._parameters | module._buffers).items():
                if tensor is not None:
                    follows[tensor.shape[:1] in rows].add((name, "sizes", template(f"{path}.{leaf}".lstrip("."))))
    return follows[False] - follows[True]


def _hollow_stacks(model_class: type[PreTrainedModel]) -> set[tuple[str, str, str]]:
    """Lists in which a layer has no weights at some widths, so that a file does not show their length."""
    small = small_model(model_class)
    return {
        (type(part).__name__, "stacks", path)
        for part in (small.modules() if small else ())
        if isinstance(part, PreTrainedModel)
        for path, module in _own_modules(part)
        if isinstance(module, torch.nn.ModuleList) and any(next(each.parameters(), None) is None for each in module)
    }


def _other_ties(model: PreTrainedModel) -> list[list[Any]]:
    """[setting, value, ties] for each switch that gives the class other ties, as separate vocabularies do in Marian."""
    found = []
    for key, value in vars(model.config).items():
        if type(value) is bool and key.startswith("share"):
            config = with_few_layers(copy.deepcopy(model.config), 1)
            setattr(config, key, not value)
            other = on_meta(type(model), config)
            if other is not None and (other._tied_weights_keys or {}) != (model._tied_weights_keys or {}):
                found.append([key, not value, dict(other._tied_weights_keys or {})])
    return found


def _with_more_tokens(config: Any) -> Any:
    if type(vars(config).get("vocab_size")) is int:
        config.vocab_size += 7
    for each in sub_configs(config).values():
        _with_more_tokens(each)
    return config


def _hidden_axes(model: PreTrainedModel) -> dict[str, int]:
    """For weights that are transposed only if their shape is not the model's: the axis that has the hidden size."""
    axes = {}
    for transform in get_model_conversion_mapping(model, add_legacy=False):
        if any(getattr(each, "check_dims", False) for each in getattr(transform, "operations", ())):
            for name, parameter in model.named_parameters():
                width = model.config.get_text_config().hidden_size
                if name.endswith(transform.target_patterns[0]) and parameter.shape.count(width) == 1:
                    axes[transform.target_patterns[0]] = parameter.shape.index(width)
    return axes


def derive(packages: list[str], table: Record) -> None:
    classes: dict[str, Record] = {}
    coincidences = set()
    for group in model_classes(packages):
        configs = {each: list(default_configs(each)) for each in {each.config_class for each in group}}
        seen = set()
        for model_class in group:
            # One class of each config is built whole. The others differ from it in their heads.
            whole = [(each, True) for each in configs[model_class.config_class]]
            is_seen = model_class.config_class in seen
            few = [(with_few_layers(copy.deepcopy(each), 1 if is_seen else 2), False) for each, _ in whole]
            for config, is_default in few + whole if is_seen else whole + few:
                if (model := on_meta(model_class, config)) is not None:
                    record(model, classes, is_default)
                    seen.add(model_class.config_class)
                    coincidences |= _coincidences(model_class, config) if is_default else set()
                    classes[model_class.__name__]["other_ties"] = _other_ties(model)
                    if classes[model_class.__name__]["stacks"]:
                        coincidences |= _hollow_stacks(model_class)
                    if 'check_dims": true' in json.dumps(table["rules"].get(config.model_type, "")):
                        _record_axes(model, table["hidden_axes"])
                    break
            else:
                unbuilt = {"type": model_class.config_class.model_type, "prefix": model_class.base_model_prefix}
                classes.setdefault(model_class.__name__, unbuilt | {"unbuilt": True})
        print(len(classes), end="\r", file=sys.stderr)
    for name, kind, key in coincidences:
        classes.get(name, {}).get(kind, {}).pop(key, None)
    own = {each.__name__ for group in model_classes(packages) for each in group}
    for name, found in classes.items():
        if name in own or name not in table["classes"] or table["classes"][name].get("unbuilt"):
            table["classes"][name] = {key: value for key, value in found.items() if value}


def _record_axes(model: PreTrainedModel, axes: dict[str, int]) -> None:
    config = with_few_layers(copy.deepcopy(model.config), 1)
    config.get_text_config().hidden_size *= 3  # so that no other axis has that size
    axes.update(_hidden_axes(on_meta(type(model), config) or model))


def _text(table: Record) -> str:
    """One line an entry, so that a new release gives a diff that can be read."""

    def section(value: Any) -> str:
        if not isinstance(value, dict):
            return json.dumps(value)
        lines = (f"{json.dumps(key)}:{json.dumps(value[key], separators=(',', ':'))}" for key in sorted(value))
        return "{\n" + ",\n".join(lines) + "\n}"

    return "{\n" + ",\n".join(f'"{key}":{section(value)}' for key, value in table.items()) + "\n}\n"


def main(packages: list[str]) -> None:
    quiet()
    earlier = json.loads(TABLE.read_text()) if packages else {}
    rules = _build_checkpoint_conversion_mapping()
    table = {
        "transformers": transformers.__version__,
        "rules": {key: [rule_of(each) for each in transforms] for key, transforms in rules.items()},
        "auto": {
            f"{kind}MAPPING": {
                key: each if isinstance(each, str) else each[0]
                for key, each in getattr(modeling_auto, f"MODEL_{kind}MAPPING_NAMES").items()
            }
            for kind in _AUTO
        },
        "hidden_axes": earlier.get("hidden_axes", {}),
        "classes": earlier.get("classes", {}),
    }
    derive(packages, table)
    TABLE.write_text(_text(table))
    unbuilt = [name for name, each in table["classes"].items() if each.get("unbuilt")]
    print(f"{len(table['classes'])} classes. {len(unbuilt)} could not be built:", *unbuilt)


if __name__ == "__main__":
    main(sys.argv[1:])
