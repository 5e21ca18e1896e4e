"""However a run is disturbed, exit 0 means that the folder loads whole, and computes what the live model did."""

import json
import os
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

from support.cli import ckpt
from support.tiny_models import SETTINGS, assert_behaves_as, shaken, tiny

ROUNDS = int(os.environ.get("DISTURBED_ROUNDS", "6"))
PLANTED = {
    "adapter_config.json": {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["q_proj"]},
    "config.json": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 7},
    "generation_config.json": {"eos_token_id": 33},
    "chat_template.jinja": "older",
    "params.json": {"dim": 3},
    "README.md": "A card",
    "consolidated.safetensors": None,
}


class Run:
    """A model that was trained from `base`. A disturbance changes the model, its saved tensors or a folder."""

    def __init__(self, class_name, folder, rng):
        self.class_name, self.folder, self.rng = class_name, folder, rng
        self.live = tiny(class_name)
        self.live.save_pretrained(folder / "base")
        self.before = {name: each.clone() for name, each in self.live.state_dict().items()}
        shaken(self.live)

    def swap_head(self):
        family = type(self.live.config).__name__.removesuffix("Config")
        names = [f"{family}For{task}Classification" for task in ("Sequence", "Token", "Image")]
        name = self.rng.choice([each for each in names if hasattr(transformers, each)])
        self.live = tiny(name, self.class_name, num_labels=self.rng.choice([1, 3, 5]))

    def add_tokens(self):
        if hasattr(self.live.config, "vocab_size"):
            self.live.resize_token_embeddings(43, mean_resizing=False)

    def save(self, has_config):
        self.state = dict(self.live.state_dict())
        (self.folder / "run").mkdir()
        if has_config:
            self.live.config.architectures = [type(self.live).__name__]
            self.live.config.save_pretrained(self.folder / "run")

    def _any_name(self):
        return self.rng.choice(sorted(self.state))

    def drop(self):
        """It was frozen, so the base has its values."""
        alike = [name for name, each in self.state.items() if each.shape == self.before.get(name, each[:0]).shape]
        name = self.rng.choice(sorted(alike))
        self.state.pop(name).copy_(self.before[name])

    def add(self):
        name = self._any_name().rpartition(".")[0]
        self.state.setdefault(self.rng.choice([f"{name}.bias", f"{name}.gate.weight", "probe.weight"]), torch.rand(16))

    def resize(self):
        """More rows alone would be more labels or tokens."""
        name = self._any_name()
        self.state[name] = torch.cat([self.state[name]] * 2, -1)

    def rename(self):
        parts = (name := self._any_name()).split(".")
        parts[self.rng.randrange(len(parts))] += "1"
        self.state[".".join(parts)] = self.state.pop(name)

    def plant(self):
        name, folder = self.rng.choice(sorted(PLANTED)), self.folder / self.rng.choice(["run", "base", "out"])
        folder.mkdir(exist_ok=True)
        if PLANTED[name] is None:
            save_file({"tok_embeddings.weight": torch.rand(4, 4)}, folder / name)
        elif not (folder / name).exists():
            (folder / name).write_text(json.dumps(PLANTED[name]))

    def export(self, *flags):
        torch.save(self.state, self.folder / "run/pytorch_model.bin")
        return ckpt("export", self.folder / "run", self.folder / "out", "--no-fsync", "--json", *flags)


@pytest.mark.parametrize("class_name", SETTINGS)
def test_exit_0_means_the_live_model(class_name, tmp_path):
    for seed in range(ROUNDS):
        rng, folder = random.Random(f"{class_name} {seed}"), tmp_path / str(seed)
        torch.manual_seed(seed)
        run = Run(class_name, folder, rng)
        steps = [run.swap_head, run.add_tokens, run.drop, run.add, run.resize, run.rename, run.plant, run.plant]
        chosen = rng.sample(steps, rng.choice([1, 1, 2, 3])) if seed else []
        of_model = [step for step in steps[:2] if step in chosen]
        has_config = rng.random() < 0.5
        for step in of_model:
            step()
        run.save(has_config)
        for step in (step for step in chosen if step not in of_model):
            step()
        flags = ["--base", folder / "base"] if not has_config or rng.random() < 0.5 else []
        done = run.export(*flags, *rng.choice([[], ["--force"]]))
        print(seed, [step.__name__ for step in chosen], has_config, flags, done.code, done.out)
        if chosen == of_model and "architectures=" not in done.out:  # a healthy run, unless two classes fit it
            assert done.expect(0).json["warnings"] == []
        if done.code == 0:
            assert_behaves_as(folder / "out", run.live)
            assert not {"adapter_config.json", "consolidated.safetensors"} & set(os.listdir(folder / "out"))
        else:
            done.expect(2)
            assert not (folder / "out/model.safetensors").exists()
