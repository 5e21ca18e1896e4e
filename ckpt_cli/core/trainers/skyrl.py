"""SkyRL saves as verl does, but calls its main model the policy, and has a tracker of another name."""

from __future__ import annotations

from ckpt_cli.core.table.checkpoint import Checkpoint
from ckpt_cli.core.trainers.trainer import Trainer
from ckpt_cli.core.trainers.verl import Verl

_POLICY = "policy"


class SkyRl(Verl):
    name = "skyrl"
    title = "SkyRL"
    main_models = (_POLICY,)
    pointer_file = "latest_ckpt_global_step.txt"

    resize_ranks = Trainer.resize_ranks  # its extra state records the rank and the world size

    def has_saved(self, table: Checkpoint) -> bool:
        folder = table.location
        return super().has_saved(table) and (folder.name == _POLICY or (folder.parent / _POLICY).is_folder())
