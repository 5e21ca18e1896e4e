"""Our outputs, opened by real Lightning."""

import dataclasses
import pickle
import sys

import lightning.pytorch as pl
import pytest
import torch
from framework.tiny_net import TinyNet

from support import corpus
from support.cli import ckpt

pytestmark = pytest.mark.filterwarnings("ignore:.*upgraded your loaded checkpoint")
TOKENS = torch.tensor([[3, 9, 27, 5, 14]])


@dataclasses.dataclass
class DataSettings:
    folder: object
    length: int


class Calibrator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.state = torch.nn.Parameter(torch.zeros(3)), None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = pickle.loads(bytes(state.tolist())) if torch.is_tensor(state) else state


class Task(pl.LightningModule):
    def __init__(self, lr, sizes, options, data, calibrators):
        super().__init__()
        self.save_hyperparameters()
        self.model = TinyNet(**sizes)
        self.calibrators = torch.nn.ModuleList(Calibrator() for _ in range(calibrators))


@pytest.mark.parametrize("case", corpus.cases("lightning-*"))
def test_load_from_checkpoint(case, tmp_path, monkeypatch):
    ckpt("convert-zero", corpus.source(case), tmp_path / "out.ckpt", "--strict").expect(0)
    monkeypatch.setattr(sys.modules["__main__"], "DataSettings", DataSettings, raising=False)
    truth = corpus.expected(case)
    calibrators = sum(name.endswith(".gain") for name in truth)
    task = Task.load_from_checkpoint(tmp_path / "out.ckpt", strict=True, weights_only=False, calibrators=calibrators)

    truth = {name: each for name, each in truth.items() if "_extra_state" not in name}
    corpus.assert_same_bits(
        {name: each for name, each in task.state_dict().items() if "_extra_state" not in name}, truth
    )
    assert [each.state["labels"] for each in task.calibrators] == [["cat", "dog"]] * calibrators
    assert (task.hparams.lr, task.hparams.options.name) == (0.01, "tiny")
    assert str(getattr(task.hparams.data, "folder", task.hparams.data)) == "data/train"
    twin = TinyNet(**task.hparams.sizes)
    twin.load_state_dict(
        {name.removeprefix("model."): each for name, each in truth.items() if name.startswith("model.")}
    )
    assert torch.equal(task.model(TOKENS), twin(TOKENS))
    saved = torch.load(tmp_path / "out.ckpt", weights_only=False)
    assert {"epoch", "global_step", "loops", "callbacks", "lr_schedulers"} <= saved.keys()
    assert not {"module", "param_shapes", "ds_config", "frozen_param_fragments", "global_steps"} & saved.keys()


@pytest.mark.parametrize(("version", "kept"), [("2.6.6", "module."), ("1.9.5", "module."), ("1.7.7", "")])
def test_a_submodule_may_be_called_module(version, kept, tmp_path):
    run = corpus.copy_of("lightning-1.6-z2", tmp_path)
    path = corpus.only(run, "mp_rank*")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["__main__"], "DataSettings", DataSettings, raising=False)
        corpus.edit(path, lambda saved: saved.update({"pytorch-lightning_version": version}))
    names = {each["name"] for each in ckpt("inspect", run, "--json").expect(0).json["tensors"]}
    assert names == {kept + name for name in corpus.expected("lightning-1.6-z2")}


def test_client_state_is_that_of_the_tag_asked_for(tmp_path):
    run = corpus.copy_of("z2-bf16-w2-three-tags", tmp_path)
    for path in run.rglob("mp_rank*"):
        corpus.edit(path, lambda saved: saved.update(epoch=saved["global_steps"]))
    ckpt("convert-zero", run, tmp_path / "out.ckpt", "--tag", "global_step9").expect(0)
    assert torch.load(tmp_path / "out.ckpt", weights_only=True)["epoch"] == 9
