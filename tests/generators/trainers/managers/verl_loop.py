"""The loop around verl's managers. Its SFT trainer's `CheckpointHandler` writes the data's place and the tracker."""

from types import SimpleNamespace

import forked
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

forked.stand_in_for("ray", "hydra", "tensordict", "pandas", "datasets", "transfer_queue", "pyarrow", "cachetools")
forked.stand_in_for("verl.workers.engine", "verl.single_controller")  # only for annotations
from verl.utils.checkpoint.checkpoint_handler import CheckpointHandler


def handler_of(job, manager, model_folder=""):
    """The PPO trainer gives the manager a `model_folder`, such as "actor", inside the step's."""
    engine = SimpleNamespace(
        save_checkpoint=lambda local_path, **more: manager.save_checkpoint(f"{local_path}/{model_folder}", **more),
        load_checkpoint=lambda path: manager.load_checkpoint(f"{path}/{model_folder}"),
        is_mp_src_rank_with_outputs=lambda: True,
        get_data_parallel_rank=dist.get_rank,
    )
    return CheckpointHandler(engine, StatefulDataLoader(range(8)), default_local_dir=str(job.run), max_ckpt_to_keep=5)
