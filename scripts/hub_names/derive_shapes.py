"""Writes ckpt_cli/core/models/hub_names/shapes.json from the installed transformers. It takes some minutes.

    HF_HUB_OFFLINE=1 PYTHONPATH=scripts python -m hub_names.derive_shapes [PACKAGE...]

Each class is also built, and one whose tree says anything untrue of it is left out. With names of packages under
transformers.models, only their classes are tried, and nothing is written.
"""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import gc
import inspect
import json
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig

from ckpt_cli.core.models.hub_names.expected import expected_of
from hub_names.models import default_configs, model_classes, on_meta, quiet, with_few_layers
from hub_names.symbolic import Frame, built, formula_of

TABLE = Path(__file__).parents[2] / "ckpt_cli/core/models/hub_names/shapes.json"
_PLAIN = (type(None), bool, int, float, str, list, tuple, dict)


@functools.cache
def _tidy(formula: str) -> str:
    return ast.unparse(ast.parse(formula.strip(), mode="eval"))


class Nodes:
    """Numbers the nodes of all trees, so that each is stored once."""

    def __init__(self) -> None:
        self.listed: list[Any] = [["module", {}]]
        self._numbers = {json.dumps(self.listed[0]): 0}

    def number(self, value: Any) -> int:
        match value:
            case ("tensor" | "buffer" as kind, shape):
                node = [kind, _tidy(shape) if isinstance(shape, str) else list(map(_tidy, shape))]
            case ("module", children):
                node = ["module", {name: number for name, each in children if (number := self.number(each))}]
            case ("if", test, one, other):
                node = ["if", _tidy(test), self.number(one), self.number(other)]
                if node[2] == node[3]:
                    return node[2]
            case ("for", name, values, body):
                node = ["for", name, _tidy(values), self.number(body)]
            case ("list" | "each" as kind, *members):
                node = [kind, *map(self.number, members)]
            case ("model" | "auto" as kind, name, config):
                node = [kind, name, _tidy(config)]
            case ("open" | "unsaved" as kind,):
                node = [kind]
            case _:
                return 0
        number = self._numbers.setdefault(json.dumps(node), len(self.listed))
        if number == len(self.listed):
            self.listed.append(node)
        return number


def add_config(config_class: type[PreTrainedConfig], table: dict[str, Any]) -> None:
    if config_class.__name__ in table["configs"]:
        return
    defaults, scope = {}, {}
    for field in dataclasses.fields(config_class):
        is_made = field.default_factory is not dataclasses.MISSING
        defaults[field.name] = field.default_factory() if is_made else field.default
    for name in dir(config_class):
        member = inspect.getattr_static(config_class, name)
        if isinstance(member, property) and name not in dir(PreTrainedConfig):
            scope[f"self.{name}"] = Frame(config_class, member.fget, 0, 0, "c").run({}, [], {})
        elif not name.startswith("_") and isinstance(member, _PLAIN):
            defaults.setdefault(name, member)
    if ".models." in config_class.__post_init__.__module__:
        computed: dict[str, Any] = {}
        Frame(config_class, config_class.__post_init__, 0, 0, "raw").run(computed, [], {})
        scope |= computed
    formulas = {key[5:]: _tidy(formula_of(value)) for key, value in scope.items()}
    kinds = {key: each for key, each in config_class.sub_configs.items() if isinstance(each, type)}
    sections = {key: each for key, each in kinds.items() if issubclass(each, PreTrainedConfig) and each.model_type}
    table["configs"][config_class.__name__] = {
        "type": config_class.model_type,
        "aliases": dict(config_class.attribute_map),
        "sections": {key: sections[key].__name__ if key in sections else "" for key in config_class.sub_configs},
        "defaults": {
            key: json.loads(json.dumps(each, default=str)) for key, each in defaults.items() if isinstance(each, _PLAIN)
        },
        "computed": {key: each for key, each in formulas.items() if each != f"raw.{key}"},
    }
    if config_class.model_type in transformers.CONFIG_MAPPING:
        table["types"][config_class.model_type] = transformers.CONFIG_MAPPING[config_class.model_type].__name__
    for each in sections.values():
        add_config(each, table)


def untruths(model: transformers.PreTrainedModel, table: dict[str, Any] | None) -> tuple[list[str], bool]:
    """What the table says wrongly of a built model, and whether it gives all of its shapes."""
    expected = expected_of(type(model).__name__, json.loads(json.dumps(model.config.to_dict(), default=str)), table)
    shapes = {name: tuple(each.shape) for name, each in model.state_dict().items()}
    wrong = [f"no {name}" for name in expected.shapes if name not in shapes]
    wrong += [name for name, each in shapes.items() if not (expected.has_place_for(name) and expected.fits(name, each))]
    return wrong, expected.is_whole


def _without_unused_settings(table: dict[str, Any]) -> None:
    used = set(re.findall(r"\w+", json.dumps(table["nodes"])))
    for record in table["configs"].values():
        own = used | {name for alias, name in record["aliases"].items() if alias in used}
        for _ in range(3):
            own |= set(re.findall(r"\w+", " ".join(each for key, each in record["computed"].items() if key in own)))
        for kind in ("defaults", "computed"):
            record[kind] = {key: each for key, each in record[kind].items() if key in own}


def _text(table: dict[str, Any]) -> str:
    """One line an entry."""

    def section(value: Any) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(json.dumps(each, separators=(",", ":")) for each in value) + "\n]"
        lines = (f"{json.dumps(key)}:{json.dumps(value[key], separators=(',', ':'))}" for key in sorted(value))
        return "{\n" + ",\n".join(lines) + "\n}"

    return "{\n" + ",\n".join(f'"{key}":{section(value)}' for key, value in table.items()) + "\n}\n"


def main(packages: list[str]) -> None:
    quiet()
    gc.set_threshold(200_000)
    nodes, outcomes, classes = Nodes(), Counter(), []
    table: dict[str, Any] = {"classes": {}, "configs": {}, "types": {}, "nodes": nodes.listed}
    for model_class in (each for group in model_classes(packages) for each in group):
        try:
            add_config(model_class.config_class, table)
            root = nodes.number(built(model_class, ["c"], {}))
        except Exception as error:
            print(f"{model_class.__name__} was not followed: {error!r:.100}")
            outcomes["not followed"] += 1
            continue
        table["classes"][model_class.__name__] = [model_class.config_class.__name__, root]
        classes.append(model_class)
    _without_unused_settings(table)
    configs = functools.cache(lambda kind: [with_few_layers(copy.deepcopy(each), 2) for each in default_configs(kind)])
    # A model comes after those inside it, so that it is not left out for their faults.
    for model_class in sorted(
        classes, key=lambda each: (not each.__name__.endswith("Model"), len(each.config_class.sub_configs))
    ):
        model = next(filter(None, (on_meta(model_class, each) for each in configs(model_class.config_class))), None)
        wrong, is_whole = untruths(model, table) if model else (["it cannot be built"], False)
        outcomes["left out" if wrong else "whole" if is_whole else "in part"] += 1
        if wrong:
            print(f"{model_class.__name__} is left out: {wrong[:2]}", flush=True)
            del table["classes"][model_class.__name__]
        elif packages and not is_whole:
            print(f"{model_class.__name__} is known in part")
    print(dict(outcomes))
    if not packages:
        TABLE.write_text(_text(table))


if __name__ == "__main__":
    main(sys.argv[1:])
