"""Asks a run's trainers for the losses, metrics and best save that they recorded."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt_cli.core.runs.save import Save
from ckpt_cli.core.trainers import registry
from ckpt_cli.core.trainers.metrics import Metrics


def metrics_of(saves: Sequence[Save]) -> Metrics:
    for trainer in registry.TRAINERS:
        closed = [save for save in saves if trainer in save.trainers and save.names.issuperset(trainer.closing_files)]
        if closed and (metrics := trainer.metrics({save.path: save.source for save in closed})):
            return metrics
    return Metrics()
