"""The settings of a run that decide what its weights compute, as a table's metadata holds them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_cli.core.containers.metadata import TRAINED_WITH
from ckpt_cli.core.errors import CkptError
from ckpt_cli.core.table.checkpoint import Checkpoint


def record_in(table: Checkpoint) -> dict[str, Any]:
    try:
        return dict(json.loads(table.metadata.get(TRAINED_WITH, "{}")))
    except (TypeError, ValueError, RecursionError):
        raise CkptError("bad-settings", f"its {TRAINED_WITH} is no JSON object", table.location) from None


def with_record(table: Checkpoint, record: Mapping[str, Any]) -> Checkpoint:
    return replace(table, metadata={**table.metadata, TRAINED_WITH: json.dumps(record)})


def differing_names(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """A setting that is off is the same as one that is absent."""
    return [name for name in {**own, **theirs} if (own.get(name) or None) != (theirs.get(name) or None)]
