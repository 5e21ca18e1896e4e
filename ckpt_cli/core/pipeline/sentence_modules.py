"""A running SentenceTransformer has all its modules in one state dict. Its folder gives each a file of its own."""

from __future__ import annotations

import posixpath
from dataclasses import replace

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.layouts.files import MODEL_FILES
from ckpt_cli.core.pipeline.draft import Draft
from ckpt_cli.core.table.checkpoint import amended
from ckpt_cli.core.table.keys import rekeyed
from ckpt_cli.core.table.select import without

_MODULES = "modules.json"
_INNER_MODELS = ("auto_model.", "model.")


def place_modules(draft: Draft) -> Draft:
    """The checkpoint's values replace a module's file beside it or in the base, which may be untrained."""
    files, table = draft.files.by_name, draft.table
    listed = read_settings(files[_MODULES]) if _MODULES in files and not draft.destination.writer.is_adapter else []
    modules = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    paths = {f"{each.get('name')}.": posixpath.normpath(str(each.get("path") or ".")) for each in modules}
    main = next((name for name, path in paths.items() if path == "."), None)
    prefixes = (f"{main}{inner}" for inner in _INNER_MODELS if main is not None)
    prefix = next((each for each in prefixes if any(name.startswith(each) for name in table.tensors)), None)
    if main is None or prefix is None:
        return draft.saying(warnings=_taken_from_base(draft))
    folders = {posixpath.dirname(name) for name in files} - {""}
    parts = {}
    for name, path in paths.items():
        own = {key.removeprefix(name): each for key, each in table.tensors.items() if key.startswith(name)}
        if own and path in folders:
            parts[f"{path}/model.safetensors"] = own
            table = without(table, {name + key for key in own})
            files = {
                file: source
                for file, source in files.items()
                if posixpath.dirname(file) != path or not MODEL_FILES.fullmatch(posixpath.basename(file))
            }
    table = amended(table, rekeyed(table.entries, lambda name: name.removeprefix(prefix)))
    return replace(draft, table=table, files=replace(draft.files, by_name=files), module_files=parts)


def _taken_from_base(draft: Draft) -> list[Problem]:
    """A run that trains all its weights changes those of every module. Under an adapter they are frozen."""
    files, own = draft.files.by_name, draft.table.model.folders
    if _MODULES not in files or files[_MODULES].parent in own or draft.merge or draft.destination.writer.is_adapter:
        return []
    names = [name for name in files if MODEL_FILES.fullmatch(posixpath.basename(name))]
    if not names:
        return []
    message = f"has no values for the module in {names[0]}, so the output would have the base's"
    hint = "Export the whole SentenceTransformer's checkpoint. If that module was frozen, add --allow-missing."
    return [Problem("missing-weights", message, draft.table.path, hint)]
