"""Runs of three saves by the savers of timm, torchtune, Composer and diffusers: `python make_saver_samples.py STORE`.

`expected-N.safetensors` has the weights that the trainer's own loader takes from the Nth save.
"""

import shutil
import sys
import tempfile
import traceback
import warnings
from argparse import Namespace
from pathlib import Path

warnings.simplefilter("ignore")
import forked
import torch
from accelerate import Accelerator
from managers.job import VOCABULARY, Tiny, llama
from safetensors.torch import save_file

SAVES = (1, 2, 3)
TOKENS = torch.arange(16).view(2, 8)


def step(model, optimizer):
    sum(each.square().sum() for each in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()


def record(folder, number, weights):
    save_file({name: each.clone() for name, each in weights.items()}, folder / f"expected-{number}.safetensors")


def diffusers(folder):
    """With the hook of its example scripts."""
    from diffusers import UNet2DModel
    from diffusers.training_utils import EMAModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
    unet = UNet2DModel(block_out_channels=[2], layers_per_block=1, norm_num_groups=1, **blocks)
    ema = EMAModel(unet.parameters(), model_cls=UNet2DModel, model_config=unet.config, min_decay=0.5)

    def save_models(models, weights, output):
        ema.save_pretrained(Path(output, "unet_ema"))
        for model in models:
            model.save_pretrained(Path(output, "unet"))
            weights.pop()

    accelerator = Accelerator(cpu=True)
    accelerator.register_save_state_pre_hook(save_models)
    unet, optimizer = accelerator.prepare(unet, torch.optim.SGD(unet.parameters(), 0.01, momentum=0.9))
    for number in SAVES:
        step(unet, optimizer)
        ema.step(unet.parameters())
        accelerator.save_state(folder / "run" / f"checkpoint-{number}")
        record(folder, number, unet.state_dict())


def timm(folder):
    """The second epoch is the best."""
    forked.stand_in_for("torchvision")
    from timm.models import load_state_dict
    from timm.utils import CheckpointSaver, ModelEmaV3

    model = Tiny()
    optimizer, ema = torch.optim.AdamW(model.parameters(), 0.01), ModelEmaV3(model, decay=0.5)
    saver = CheckpointSaver(model, optimizer, Namespace(model="tiny"), ema, checkpoint_dir=str(folder / "run"))
    for number, accuracy in zip(SAVES, (50.0, 70.0, 60.0), strict=True):
        step(model, optimizer)
        ema.update(model)
        saver.save_checkpoint(number - 1, accuracy)
        record(folder, number, load_state_dict(str(folder / "run" / "last.pth.tar")))


def torchtune(folder):
    """As in its recipes, the last epoch saves no state."""
    forked.stand_in_for("torchao", "datasets", "tiktoken", "sentencepiece", "kagglehub", "torchvision")
    from torchtune.training import FullModelHFCheckpointer

    with tempfile.TemporaryDirectory() as base:
        BASE.save_pretrained(base)
        checkpointer = FullModelHFCheckpointer(base, ["model.safetensors"], "LLAMA3", str(folder / "run"))
        weights = checkpointer.load_checkpoint()["model"]
        model = torch.nn.ParameterList(weights.values())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        for number in SAVES:
            step(model, optimizer)
            state = {"model": dict(zip(weights, (each.data for each in model), strict=True))}
            state |= {"optimizer": optimizer.state_dict(), "epochs_run": number, "seed": 0, "total_epochs": len(SAVES)}
            checkpointer.save_checkpoint(state, number - 1, intermediate_checkpoint=number < SAVES[-1])
            record(folder, number, type(BASE).from_pretrained(folder / "run" / f"epoch_{number - 1}").state_dict())


def composer(folder):
    forked.stand_in_for("torchvision", "torch_optimizer", "coolname", "mcli", "tabulate")
    from composer import ComposerModel, Trainer

    class Model(ComposerModel):
        def __init__(self):
            super().__init__()
            self.net = Tiny()

        def forward(self, batch):
            return self.net(batch)

        def loss(self, outputs, batch):
            return torch.nn.functional.cross_entropy(outputs.view(-1, VOCABULARY), batch.flatten())

    model = Model()
    trainer = Trainer(
        model=model,
        train_dataloader=torch.utils.data.DataLoader(TOKENS),
        optimizers=torch.optim.AdamW(model.parameters(), 0.01),
        save_folder=str(folder / "run"),
        run_name="tiny",
        progress_bar=False,
        device="cpu",
    )
    for number in SAVES:
        trainer.fit(duration="1ep")
        record(folder, number, model.state_dict())


BASE = llama()  # transformers looks for its optional packages before they have stand-ins

if __name__ == "__main__":
    savers = {each.__name__: each for each in (diffusers, torchtune, timm, composer)}
    for name in sys.argv[2:] or savers:
        place = Path(sys.argv[1]).resolve() / name
        shutil.rmtree(place, ignore_errors=True)
        (place / "run").mkdir(parents=True)
        try:
            savers[name](place)
        except Exception:
            traceback.print_exc(limit=-2)
