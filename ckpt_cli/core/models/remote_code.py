"""The modules and data files that a model's own code needs. The code is parsed, and never run."""

from __future__ import annotations

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

# transformers finds imports by this pattern, so it wants such a module even if only a docstring names it.
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from\s+\.(\w[\w.]*)\s+import\b", re.MULTILINE)
_DOTTED = re.compile(r"\w[\w-]*(\.\w[\w-]*)*")


@dataclass
class Needs:
    """Modules are given as paths from the model's folder, without `.py`."""

    modules: list[str] = field(default_factory=list)
    possible_modules: list[str] = field(default_factory=list)
    """These may as well be installed packages, or names inside a module."""
    texts: list[str] = field(default_factory=list)
    """Its string literals, some of which name files that it opens."""


def named_by(settings: Mapping[str, Any]) -> Needs:
    """The modules of the classes that a config, a tokenizer's or a processor's config, or a pipeline is to load."""
    needs = Needs()
    pipelines = settings.get("custom_pipelines")
    classes = list(_texts(settings.get("auto_map")))
    for pipeline in pipelines.values() if isinstance(pipelines, dict) else ():
        classes += _texts(pipeline.get("impl") if isinstance(pipeline, dict) else None)
    for name in classes:
        repository, _, local = name.rpartition("--")
        if module := module_of(local):
            (needs.possible_modules if repository else needs.modules).append(module)
    # A part of a model or of a processor may have code of its own, which the outer one need not use.
    for section in settings.values():
        if isinstance(section, dict):
            inner = named_by(section)
            needs.possible_modules += [*inner.modules, *inner.possible_modules]
    return needs


def module_of(class_path: str) -> str | None:
    """`ops.fused.Norm` is in `ops/fused`."""
    module = class_path.rpartition(".")[0]
    return module.replace(".", "/") if _DOTTED.fullmatch(module) else None


def _texts(value: Any) -> Iterator[str]:
    """A tokenizer's entry is a pair of a slow and a fast class, either of which may be null."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)


def imported_by(name: str, source: bytes) -> Needs:
    """`name` is the module's own file, from the model's folder."""
    package = posixpath.dirname(name)
    found = _RELATIVE_IMPORT.findall(source.decode(errors="replace"))
    needs = Needs([posixpath.join(package, each.replace(".", "/")) for each in found])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes in another's code
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # it may be for a newer Python than this one
        return needs
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            needs.possible_modules += (alias.name.replace(".", "/") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = [package, *[".."] * (node.level - 1)] if node.level else []
            path = posixpath.join("", *start, (node.module or "").replace(".", "/"))
            inside = (posixpath.join(path, alias.name) for alias in node.names)
            needs.possible_modules += map(posixpath.normpath, (path, *inside))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            needs.texts.append(node.value)
    return needs
