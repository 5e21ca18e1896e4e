"""The refusal of a config that is probably not the run's, where no file says what the run's was."""

from __future__ import annotations

import json

from ckpt_cli.core import hints
from ckpt_cli.core.errors import Problem
from ckpt_cli.core.models.families.decoders import Decoder, Settings


def doubt(decoder: Decoder, message: str, case: str, changes: Settings) -> Problem:
    """`changes` make the config right in that `case`."""
    pairs = (f"{key}={json.dumps(each, separators=(',', ':'))}" for key, each in changes.items())
    flags = hints.arguments(*(word for pair in pairs for word in ("--set", pair)))
    return Problem("base-differs", message, str(decoder.config.location), f"{case}, an export needs {flags}.")
