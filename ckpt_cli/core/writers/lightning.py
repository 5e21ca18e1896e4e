"""A file that `LightningModule.load_from_checkpoint` opens."""

from __future__ import annotations

from typing import Any

from ckpt_cli.core.containers.nodes import Ordered
from ckpt_cli.core.trainers.lightning import VERSION_KEY
from ckpt_cli.core.writers.torch import TorchWriter
from ckpt_cli.core.writers.writer import Content


class LightningWriter(TorchWriter):
    name = "lightning"
    title = "a Lightning checkpoint"
    suffixes = ("ckpt",)
    writes_folders = False
    holds_client_state = True

    def around(self, state_dict: Ordered, content: Content) -> Any:
        saved = {**content.client_state, "state_dict": state_dict}
        # Its loader insists on a version. One from before any migration would have it rewrite the keys.
        saved.setdefault(VERSION_KEY, "2.1.0")
        return saved
