"""Small JSON and YAML files, as people and their editors save them."""

from __future__ import annotations

import codecs
import json
from typing import Any

from ckpt_cli.core import limits
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.io.location import Location

_YAML_NBYTES = 1 << 20  # its parser is slow


def decoded(raw: bytes) -> str:
    """UTF-8, or what a byte order mark says; Windows-1252 where it is not UTF-8."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")


def read_settings(location: Location) -> Any:
    if not location.is_file():
        raise CkptError("not-found", "no such file", location)
    text = decoded(location.read_whole())
    values = text.count(",") + text.count("[") + text.count("{")
    limits.enforce(values, limits.JSON_VALUES, "its number of values", location)
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass

    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    limits.enforce(len(text), _YAML_NBYTES, "the size of a YAML file", location)
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError, KeyError, AssertionError, RecursionError) as error:
        reason = " ".join(str(error).split())[:300]
        raise CkptError("bad-settings", f"is neither JSON nor YAML: {reason}", location) from None
