"""What MODEL may be: weights, a `config.json`, or a function of the user's that builds a module."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckpt_cli.core.containers.settings import read_settings
from ckpt_cli.core.errors import CkptError, missing_extra
from ckpt_cli.core.io.hub import input_location
from ckpt_cli.core.io.location import Location
from ckpt_cli.core.layouts.options import ReadOptions
from ckpt_cli.core.models.config import CONFIG, ModelConfig
from ckpt_cli.core.models.folders import Surroundings
from ckpt_cli.core.models.hub_names.described import described_by
from ckpt_cli.core.models.model import Model
from ckpt_cli.core.runs.opening import open_checkpoint
from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.live.tables import IN_MEMORY, table_of_module
from ckpt_cli.live.tensors import import_torch

_FUNCTION = re.compile(r"(?P<home>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d][\w.]*)")
_OWN_CODE = "Write a function that builds the model, and give it as file.py:function."


def open_model(spec: str, options: ReadOptions | None = None) -> Checkpoint:
    """Weights are read from their headers. A config or a factory is built on the meta device, and has no values."""
    model = _opened(spec, options)
    if model.model.built is not None and options is not None and (options.tag or options.key):
        flag = "--model-tag" if options.tag else "--model-key"
        raise CkptError("usage", f"holds no saves or sets of weights for {flag} to choose from", spec, "Leave it out.")
    return model


def _opened(spec: str, options: ReadOptions | None) -> Checkpoint:
    if _FUNCTION.fullmatch(spec) and not os.path.exists(spec):
        return _from_factory(spec)
    location = input_location(spec)
    try:
        return open_checkpoint(location, options)
    except CkptError as error:
        if error.kind == "no-checkpoint" and (location / CONFIG).is_file():
            return _from_config(location / CONFIG)
        if error.kind == "not-a-checkpoint" and location.name.endswith(".py"):
            raise CkptError("usage", "names a file, but no function in it", location, _OWN_CODE) from None
        if error.kind == "not-a-checkpoint" and location.name.endswith(".json"):
            return _from_config(location)
        raise


@contextlib.contextmanager
def users_code(spec: str) -> Iterator[None]:
    """What it prints goes to stderr, so that stdout stays ours, and what it raises is reported as its own."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except CkptError:
        raise
    except (Exception, SystemExit) as error:
        message = f"raised {type(error).__name__}: {str(error)[:500]}"
        raise CkptError("user-code", message, spec, "--debug shows the traceback.") from error


def function_named(spec: str) -> Any:
    """`package.module:name` or `file.py:name`. The module is imported, and so it runs."""
    match = _FUNCTION.fullmatch(spec)
    if match is None:
        raise CkptError("usage", f"{spec} is not package.module:function or file.py:function")
    home = match["home"]
    if home.endswith(".py") and not os.path.isfile(home):
        raise CkptError("not-found", "no such file", home)
    # As `python file.py` and `python -m` do, so that the user's own imports work.
    folders = [os.getcwd(), *([os.path.dirname(os.path.abspath(home))] if home.endswith(".py") else [])]
    sys.path[:0] = [folder for folder in reversed(folders) if folder not in sys.path]
    with users_code(spec):
        found: Any = _run_file(home) if home.endswith(".py") else importlib.import_module(home)
    for part in match["name"].split("."):
        if not hasattr(found, part):
            raise CkptError("not-found", f"has nothing named {match['name']}", home)
        found = getattr(found, part)
    return found


def _run_file(path: str) -> Any:
    name = f"_ckpt_user_{os.path.basename(path).removesuffix('.py')}"
    found = importlib.util.spec_from_file_location(name, path)
    assert found is not None
    assert found.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return module


def _from_factory(spec: str) -> Checkpoint:
    torch = import_torch("Building a model")
    factory = function_named(spec)
    with users_code(spec):
        with torch.device("meta"):
            module = factory if isinstance(factory, torch.nn.Module) else factory()
        if not isinstance(module, torch.nn.Module):
            raise CkptError("user-code", f"returned a {type(module).__name__}, not a torch.nn.Module", spec)
        return table_of_module(module, spec)


def _from_config(location: Location) -> Checkpoint:
    settings = read_settings(location)
    model_type = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(model_type, str):
        raise CkptError("bad-config", "has no `model_type`, so it is not a transformers config", location, _OWN_CODE)
    if table := described_by(ModelConfig(location, settings), IN_MEMORY):
        return table
    torch = import_torch("Building a model from its config")
    try:
        import transformers
    except ImportError:
        raise missing_extra("transformers", "Building a model from its config") from None

    # Only transformers' own classes are looked up, so neither `auto_map` nor a kernel from the hub is followed.
    if model_type not in transformers.CONFIG_MAPPING:
        message = (
            f"transformers {transformers.__version__} has no model type '{model_type}', and remote code is not run"
        )
        raise CkptError("unknown-model", message, location, _OWN_CODE)
    dropped = ("model_type", "auto_map", "attn_implementation", "_attn_implementation")
    arguments = {key: value for key, value in settings.items() if key not in dropped}
    try:
        with contextlib.redirect_stdout(sys.stderr), torch.device("meta"):
            config = transformers.CONFIG_MAPPING[model_type].from_dict(arguments)
            model_class, notes = _model_class(transformers, config, location)
            module = model_class._from_config(config, attn_implementation="eager")
            module.tie_weights()
    except CkptError:
        raise
    except Exception as error:
        message = f"transformers cannot build a model from it ({type(error).__name__}: {str(error)[:300]})"
        raise CkptError("bad-config", message, location, _OWN_CODE) from error
    table = table_of_module(module, str(location))
    built_by = ModelConfig(location, {**settings, "architectures": [type(module).__name__]})
    model = Model(Surroundings(lambda: [location.parent]), built_by, table.model.built)
    return replace(table, save_folder=location.parent, model=model, notes=notes)


def _model_class(transformers: Any, config: Any, location: Location) -> tuple[Any, list[str]]:
    if not config.architectures:
        found = transformers.MODEL_MAPPING[type(config)]
        found = found[0] if isinstance(found, tuple | list) else found
        return found, [f"The config has no `architectures`, so the bare {found.__name__} was built."]
    name = str(config.architectures[0])
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        message = f"transformers {transformers.__version__} has no model class {name}, and remote code is not run"
        raise CkptError("unknown-model", message, location, _OWN_CODE)
    return found, [f"Built {name} on the meta device."]
